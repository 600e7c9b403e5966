"""A detached sweep rides out a minute of empty listings, one with its journal locked, and one with its job store too.

It runs the real command with its real time constants, takes about 4 minutes, and needs root.
"""

import argparse
import contextlib
import sys
import time
from typing import NamedTuple

from tests.chaos.faults import listing, locked
from tests.chaos.mutants import MUTANTS, without
from tests.chaos.site import Site, temporary_lab
from tests.driver import job_of
from tests.lab import until

TASKS_A_MINUTE = 12
SPARE_TASKS = 8


class Minute(NamedTuple):
    listings: int
    starts: int


def _minute(site, name, fault):
    """Hold a fault for a minute, and let a task end every 5 s."""
    sweep = site.sweep
    with fault:
        listings, starts, outputs = len(site.provider.requests), len(sweep.starts()), len(sweep.outputs())
        for _ in range(TASKS_A_MINUTE):
            sweep.open_gates(sweep.gates + 1)
            time.sleep(60 / TASKS_A_MINUTE)
        listings = len(site.provider.requests) - listings
        starts, outputs = len(sweep.starts()) - starts, len(sweep.outputs()) - outputs
    print(f"a minute {name}: {listings} listings read, {starts} tasks started, {outputs} ended", flush=True)
    return Minute(listings, starts)


def ride_out(site, env):
    """Returns what went wrong. Between `run --detach` and the job's last notification, no command is given."""
    sweep = site.sweep
    driver = site.controller("laptop", r"nc-\d+", env, jobs={"j": sweep.job}, notify={"command": "cat >>alerts"})
    alerts = driver.folder / "alerts"
    alerts.touch()
    driver("events")  # This creates the journal.
    site.callback(driver, "cancel", "j", status=None)
    driver("run", "j", "--detach")
    until(lambda: len(sweep.starts()) == 4, 60)
    # The command itself starts the first tasks. The next one shows that the scheduler has listed and reached the hosts.
    sweep.open_gates(1)
    until(lambda: len(sweep.starts()) == 5, 60)
    unlisted = _minute(site, "of empty listings", listing(site, []))
    with locked(driver, "journal.sqlite", wait_s=30):
        no_journal = _minute(site, "with the journal locked", contextlib.nullcontext())
        no_store = _minute(site, "with the job store locked too", locked(driver, "jobs.sqlite", wait_s=30))
    sweep.open_gates(sweep.tasks)
    deadline = time.monotonic() + 120
    while "has ended" not in alerts.read_text() and time.monotonic() < deadline:
        time.sleep(0.2)
    told, state = alerts.read_text(), job_of(driver.json("jobs", status=None))["state"]
    print(f"notified:\n{told}\nthe job is {state}, after {len(sweep.starts())} starts of {sweep.tasks} tasks")
    wrong = [f"{count}: {sorted(tasks)}" for count, tasks in sweep.audit(excused={}).items() if tasks]
    checks = {
        "the controller read no empty listing": unlisted.listings,
        "the empty listings held up the tasks": unlisted.starts >= TASKS_A_MINUTE - 2,
        "the locked journal held up the tasks": no_journal.starts >= TASKS_A_MINUTE - 2,
        # One start may have been stored just before the lock was taken.
        "tasks started that could not be stored": no_store.starts <= 1,
        "the job is not done": state == "done",
        "nobody was told of the locked job store": "no task of j can start" in told,
        "nobody was told of the job's end": "has ended, done" in told,
    }
    return wrong + [words for words, passed in checks.items() if not passed]


def main():
    parser = argparse.ArgumentParser(prog="scripts/ride-out", description=__doc__)
    parser.add_argument("--without", choices=MUTANTS, help="take a safeguard out of the product")
    options = parser.parse_args()
    with temporary_lab() as (lab, folder), Site(lab, folder, 3 * TASKS_A_MINUTE + SPARE_TASKS) as site:
        wrong = ride_out(site, without(options.without, folder) if options.without else {})
    print("\n".join(wrong) or "passed: the sweep finished unattended, and each task ran once")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
