"""One chaos run: a pool and a job, faults at random, and then time to settle."""

import collections
import random
import time
from typing import NamedTuple

from tests.chaos.controllers import Controllers
from tests.chaos.faults import Faults
from tests.chaos.observer import Observer
from tests.chaos.site import Site
from tests.lab import until


class Result(NamedTuple):
    made: collections.Counter
    counts: dict
    found: dict
    gave_up: collections.Counter
    trace: list
    """The faults and the tasks' starts, as times and words."""


def run(lab, folder, seed, faults, env=None):
    """The job has a task for each fault."""
    chance, made = random.Random(seed), collections.Counter()
    with Site(lab, folder, tasks=faults) as site:
        site.sweep.make_forgetful(range(5, faults, 20))
        observer = Observer(site)
        controllers = Controllers(site, observer, env or {})
        source = Faults(site, controllers, observer, chance)
        with observer.watching():
            controllers.keep_running()
            # Once a task has started, the job's files have been frozen.
            until(lambda: site.sweep.starts() and all(host.workers() for host in site.hosts), 60)
            try:
                while made.total() < faults:
                    if name := source.strike():
                        made[name] += 1
                        site.sweep.open_gates(made.total())
                        time.sleep(chance.uniform(0, 0.4))
                    source.end_lasting()
                    controllers.keep_running()
            finally:
                source.end_lasting(everything=True)
            _settle(site, controllers, observer)
        counts = observer.count_at_the_end(driver.disk for driver in controllers.drivers)
    starts = [(start.time, f"j.{start.task} starts on {start.host}") for start in site.sweep.starts()]
    found = {name: cases for name, cases in observer.found.items() if cases}
    return Result(made, counts, found, controllers.gave_up, sorted(source.log + starts))


def _settle(site, controllers, observer):
    """Once the faults end, the job finishes and the pool fills by itself."""
    deadline = time.monotonic() + 60 + site.sweep.tasks / 2
    while not (controllers.job_is_done() and (observer.pool_is_full() or any(observer.found.values()))):
        if time.monotonic() > deadline:
            said = (process.output()[-1500:] for process in controllers.processes.values())
            observer.found["never settled"].add("\n".join(said))
            break
        controllers.keep_running()
        time.sleep(0.2)
    controllers.kill_all()
    until(lambda: not any(host.agents() for host in site.hosts))
    controllers.drivers[0]("stop", "--all", status=None)
