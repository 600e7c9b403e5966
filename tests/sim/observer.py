"""The promises, checked against what happens in the modelled kernel, at the moment that it happens."""

import collections
import itertools
import json
from signal import SIGURG, SIGUSR2
from typing import NamedTuple

from fleetctl import FleetError, Report
from tests.sim.job_checks import JobChecks
from tests.sim.kernel import UID
from tests.sim.outage_checks import OutageChecks
from tests.sim.rollout_checks import ROLLOUTS, RolloutChecks

SECRET = "FAKE-SECRET-of-the-simulation"


class Launch(NamedTuple):
    """What a keeper inherits from the agent that forks it."""

    number: int
    order: object
    asked: float
    """The moment at which the controller sent the command."""
    reading: list
    """Which cards were well when that agent last read them."""
    drained: bool


def target_on(pool, card):
    return pool["per_gpu"][card.model]


def _are_a_team(run, other):
    return run.team is not None and run.team is other.team


def _is_stopping_a_worker(keeper):
    files = (file for path, file in keeper.machine.files.items() if "/workers/" in path and path.endswith(".json"))
    records = (json.loads(file.data) for file in files)
    return any(record["state"] == "stopping" and record["keeper"][0] == keeper.pid for record in records)


class Observer:
    def __init__(self, world):
        self.world = world
        self.broken = []
        """Each a promise, and how it was broken."""
        self.seen = collections.Counter()
        self.finished = collections.Counter()
        """By task: runs that did its work."""
        self.excused = collections.Counter()
        """By task: reasons for which it may run once more."""
        self.copies_allowed = False
        self._lasted = collections.defaultdict(set)
        """By host and pool: the versions of which a worker has ended there after a fair run."""
        self._most = collections.Counter()
        """By host and pool: the highest limit for the whole host under which a worker has started there."""
        self._gave_way, self._standing = {}, {}
        self._numbers, self._moments = itertools.count(), itertools.count()
        self._jobs, self._rollouts = JobChecks(self, world), RolloutChecks(self, world)
        self.outages = OutageChecks(self, world)

    def moment(self):
        """The time, made a little later at each call, so that no two moments are equal."""
        return self.world.loop.now + next(self._moments) * 1e-9

    def check(self, promise, holds, how):
        if not holds:
            self.broken.append((promise, str(how)))
            self.world.note(f"BROKEN {promise}: {how}")

    def ordered(self, order):
        for name in order.options.get("tasks", ()):
            self.excused.update([name, f"{order.arguments[0]}.then"])
        self._jobs.ordered(order)
        self._rollouts.ordered(order)

    def listed(self, fault):
        self.world.note(f"a listing is asked for: {fault or 'good'}")
        self.outages.listed(fault)

    def notified(self, text):
        self.world.note(f"a notification arrives: {text!r}")
        self.check("secrets stay secret", SECRET not in text, text)
        self.outages.notified(text)

    def read_gpus(self, agent):
        """Only seeds with rentals need to know this, and the next."""

    def read_file(self, process, path):
        pass

    def crashed(self, process, trace):
        self.check("no crash", False, f"{process}\n{trace}")

    def forked(self, parent, child, purpose):
        child.role = {"become_keeper": "keeper", "report": "probe", "match": "probe", "run": "runner"}.get(
            purpose, "fork"
        )
        if child.role == "keeper":
            self.world.note(f"{parent.order.command} forks {child}")
            self.check("looking changes nothing", not parent.order.only_looks, child)
            drained = any(path.endswith("/drained") for path in child.machine.files)
            child.order = Launch(next(self._numbers), parent.order, parent.asked, parent.reading, drained)

    def started(self, process):
        host, run, launch = process.machine, process.run, process.order
        self.world.note(f"{process} starts on {run.cards}, as {tuple(run.version)}")
        self.seen[f"{process.role} started"] += 1
        if process.role == "adopted":
            return
        self.check("secrets stay secret", SECRET not in " ".join(process.argv), process)
        if process.parent:
            process.parent.run = run
        self.check("secrets arrive", process.env.get("TOKEN") == SECRET, process)
        self.check("drained", not launch.drained, process)
        self.check("unknown is not zero", all(launch.reading[index] for index in run.cards), process)
        hosts = self.world.hosts.values() if process.role == "task" else [host]
        others = [p for h in hosts for p in h.living("worker", "task", "adopted", "child") if p is not process]
        twins = [other for other in others if other.run.name == run.name and not _are_a_team(run, other.run)]
        self.check("one name once", not twins or (process.role == "task" and self.copies_allowed), [process, *twins])
        if process.role == "task":
            self._task_started(process)
            self._jobs.started(process)
        else:
            self._worker_started(process)
            self._rollouts.started(process)

    def _worker_started(self, process):
        """The latest launch among the living counted all the others, so its inventory's targets hold."""
        host, run = process.machine, process.run
        fellows = [other for other in host.living("worker", "adopted") if other.run.program == run.program]

        # One that replaces a resting worker adds none, so it stands where that one stood.
        asker, replaced = self._gave_way.pop((host, run.name), (None, None))
        if asker is process.order.order:
            self._standing[process.order.number] = self._standing_of(replaced)

        pool = process.order.order.pools[run.program]
        most = max(self._most[host, run.program], pool.get("per_host", pool.get("max_per_host")))
        self._most[host, run.program] = most
        self.check("never too many", len(fellows) <= most, fellows)
        for index in run.cards:
            here = [other for other in fellows if index in other.run.cards]
            latest = max(self._standing_of(other.order) for other in here if other.order)
            self.check(
                "never too many", len(here) <= target_on(latest.order.pools[run.program], host.cards[index]), here
            )

    def _standing_of(self, launch):
        return self._standing.get(launch.number, launch)

    def _task_started(self, process):
        run, job = process.run, self.world.project.jobs[process.run.program]
        fellows = (other for other in process.machine.living("task") if other.run.program == run.program)
        here = [other for other in fellows if set(other.run.cards) & set(run.cards)]
        self.check("never too many", len(here) <= job["per_gpu"], here)
        repeated = self.finished[run.name] > self.excused[run.name] and not self.copies_allowed
        self.outages.started(process, repeated)
        self.check("a task once", not repeated, process)
        if run.name == "j.then":
            self.check("then comes last", all(self.finished[f"j.{n}"] for n in range(job["shards"])), self.finished)

    def allocated(self, process):
        host = process.machine
        for index in process.run.cards:
            self.check("memory is counted", host.used_mib(index) <= host.cards[index].total_mib, process)

    def has_run(self, host, pool):
        """Whether a worker of an earlier version runs on the host, or has run there for long enough to settle."""
        living = self.world.hosts[host].living("worker") if host in self.world.hosts else ()
        versions = self._lasted[host, pool] | {process.run.version for process in living if process.run.program == pool}
        return bool(versions - {self.world.project.version(pool)})

    def ended(self, process):
        if process.role == "worker" and self.world.loop.now - process.run.began > 2:
            self._lasted[process.machine.name, process.run.program].add(process.run.version)
        if process.role in ("worker", "task", "keeper", "adopted", "setup"):
            self.world.note(f"{process} ends, status {process.status}")
        if process.role == "task" and process.run.worked:
            self.finished[process.run.name] += 1
            self._jobs.succeeded(process)
            self.outages.succeeded(process)
        # With its keeper goes the only word of how a task ended.
        if process.role == "keeper" and process.status and process.run:
            self.excused[process.run.name] += 1

    def signalled(self, sender, target, number):
        if target.role in ("probe", "runner"):
            return
        self.world.note(f"{sender} sends {number} to {target}")
        self.seen["signals"] += 1
        order = sender.order if sender.role == "agent" else sender.order.order
        how = f"{sender}, for {order.command}, sent {number} to {target}"
        self.check("others are safe", target.role != "bystander" and target.uid == UID, how)
        self.check("looking changes nothing", not order.only_looks, how)
        # A keeper ends what a finished task has left behind, and a fork that it has not let become the command.
        if target.role != "fork" and not (target.role == "child" and target.run.worked):
            self.outages.signalled(order, how, retires=sender.role == "agent" and number == SIGUSR2)
        if target.role == "adopted":
            meant = target.run.name in order.arguments or order.options.get("adopted")
            self.check("others are safe", order.command in ("stop", *ROLLOUTS) and meant, how)
        if sender.role == "agent":
            self.check("others are safe", target.role == "keeper", how)
            harmless = order.command != "top_up" or number == SIGURG or _is_stopping_a_worker(target)
            self.check("top-up stops nothing", harmless, how)
            if number == SIGURG and target.run:
                self._gave_way[target.machine, target.run.name] = order, target.order
            # A task that exits with 0 after it was told to stop may only have stopped.
            self.excused.update([target.run.name] if target.run else [])
            cards = [index for child in target.children() if child.run for index in child.run.cards]
            known = order.command != "rebalance" or all(sender.reading[index] for index in cards)
            self.check("unknown is not zero", known, how)

    def wrote(self, process, data):
        self.check("secrets stay secret", SECRET.encode() not in data, data)
        if process.role == "agent":
            self.check("looking changes nothing", not process.order.only_looks, data)

    def rebooted(self, machine):
        self._rollouts.rebooted(machine)

    def replaced(self, process, path, old, new):
        if old and "/workers/" in path and process.role == "agent" and process.order.command == "top_up":
            self._rollouts.rewritten_by_top_up(process.machine, json.loads(old.data), json.loads(new.data))
        if old and "/workers/" in path and process.role == "agent" and process.order.command == "rebalance":
            before, after = json.loads(old.data), json.loads(new.data)
            targets_moved = self.seen["edit"] or self.seen["sicken_or_heal"] or self.seen["adopted started"]
            undone = after["state"] == "starting" or (after.get("intent") == "retire" and not targets_moved)
            self.check("a person's stop stands", before["state"] != "stopped" or not undone, before)

    def reported(self, order, result):
        self.check_the_report(order, result)
        self._jobs.reported(order, result)
        self._rollouts.reported(order, result)

    def check_the_report(self, order, result):
        problems = [result.problem()] if isinstance(result, FleetError) else result.errors
        self.world.note(f"{order.command} says {[(p.host, p.code, p.worker) for p in problems]}")
        self.seen.update(f"reported {problem.code}" for problem in problems)
        self.check("no crash", all(problem.code not in ("agent", "internal") for problem in problems), problems)
        self.check("secrets stay secret", SECRET not in repr(result), result)
        for host in result.hosts if isinstance(result, Report) else ():
            self.check("unknown is not zero", (host.workers is None) == (host.state != "up"), host)
            self.check("every decision has a reason", all(step.reason for step in host.steps), host)
