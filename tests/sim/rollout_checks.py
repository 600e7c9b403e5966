"""No false success, for pools: what a rollout reports and leaves behind, against the workers in the kernel.

A fault or another command may cost workers too, so workers are counted only for a rollout that had the fleet to itself.
"""

import collections

from fleetctl import FleetError
from tests.sim.versions import GOOD, QUITS

ROLLOUTS = ("restart", "rollback")


class RolloutChecks:
    def __init__(self, observer, world):
        self._check, self._seen, self._world = observer.check, observer.seen, world
        self._found = {}
        """By rollout: the healthy workers when it began."""
        self._started = collections.defaultdict(list)
        """By command: the workers that it has started."""
        self._rejected = set()
        """Each a pool and a version."""
        self._stopped = {}
        """By host and worker: the `stop` that ended it."""
        self._revived = {}
        """By host and worker: when a `top-up` last took it out of the state `stopped`."""
        self._meanings = {}
        """By pool and revision: its version."""

    def _healthy(self):
        workers = (process for host in self._world.hosts.values() for process in host.living("worker"))
        return [process for process in workers if process.run.version.behaviour == GOOD]

    def _had_peace(self, order):
        others = (c.order for c in self._world.controllers if c.order is not order)
        return order.calm and all(other.ended < order.began for other in others)

    def ordered(self, order):
        if order.command in ROLLOUTS:
            self._found[order] = self._healthy()
            self._rejected.clear()

    def rebooted(self, machine):
        """A stop that a read-only disk has kept out of the record is lost with the keeper that holds it."""
        if machine.read_only:
            self._stopped = {key: stop for key, stop in self._stopped.items() if key[0] != machine.name}

    def rewritten_by_top_up(self, machine, before, after):
        """That ends a stop, even if the new worker is replaced while it waits for its turn to start."""
        if (before["state"], after["state"]) == ("stopped", "starting"):
            self._revived[machine.name, after["name"]] = self._world.loop.now

    def started(self, process):
        run, launch = process.run, process.order
        order, again = launch.order, any(other.order is launch for other in self._started[launch.order])
        how = f"{process} runs {run.version}, for {order.command}"
        self._check("a rejected revision stays out", (run.program, run.version) not in self._rejected, how)
        if again:
            return  # Its keeper has restarted it, with whatever files are there now.
        self._started[order].append(process)
        if self._had_peace(order):
            self._check("the setup comes first", run.set_up, how)
        stop = self._stopped.pop((process.machine.name, run.name), None)
        stands = stop and self._revived.get((process.machine.name, run.name), -1) < stop.began
        if stands and order.command in ROLLOUTS and run.name not in order.arguments:
            self._check("a person's stop stands", launch.asked < stop.ended, how)

    def reported(self, order, result):
        if isinstance(result, FleetError):
            return
        if order.command == "stop":
            self._note_stops(order, result)
        if order.command in ROLLOUTS and self._had_peace(order):
            self._check_rollout(order, result)
        if order.command in (*ROLLOUTS, "rebalance") and self._had_peace(order):
            self._check_revisions(order, result)

    def _note_stops(self, order, report):
        for host in report.hosts:
            for step in host.steps:
                # It may have been started again, by a `top-up`, before the report arrived.
                since = (p for started in self._started.values() for p in started if p.run.began > order.began)
                if step.action == "stop" and step.ok and all(p.run.name != step.worker for p in since):
                    self._stopped[host.address, step.worker] = order

    def _check_rollout(self, order, report):
        started, healthy = self._started[order], self._healthy()
        bad = [process for process in started if process.run.version.behaviour != GOOD]
        self._seen["bad rollouts checked" if bad else "good rollouts checked"] += bool(started)
        # Where no worker was running, one that exits with 0 on the earlier revision may simply have no work.
        ran = {process.run.name for process in self._found[order]}
        idle = [
            p for p in bad if order.command == "rollback" and p.run.version.behaviour == QUITS and p.run.name not in ran
        ]
        self._check("restarted means restarted", bad == idle or not report.ok, f"it succeeded, and started {bad}")
        for name in self._world.pools:
            found, left = ([p for p in some if p.run.program == name] for some in (self._found[order], healthy))
            new = [process for process in started if process.run.program == name]
            self._check("a rollout costs no worker", len(left) >= len(found), f"it found {found}, and left {left}")
            present = self._world.project.version(name)
            if order.command == "restart" and report.ok:
                stale = [process for process in left if process.run.version != present and process in new]
                self._check("restarted means restarted", not stale, f"{stale} do not run {present}")
            failed = {process.run.version for process in new if process in bad}
            if order.command == "restart" and found and present in failed and present.behaviour != QUITS:
                self._rejected.add((name, present))
            if order.command == "rollback" and report.ok and new:
                self._check_rollback(name, found, new)

    def _check_rollback(self, name, found, new):
        self._seen["rollbacks checked"] += 1
        undone = {process.run.version for process in found if not process.alive}
        restored = {process.run.version for process in new}
        if len(undone) == 1:
            self._rejected.update((name, version) for version in undone - restored)

    def _check_revisions(self, order, report):
        """A worker that this command has just started runs what its revision stands for."""
        started = {(process.machine.name, process.pid): process for process in self._started[order] if process.alive}
        for host in report.hosts:
            for worker in host.workers or ():
                if process := started.get((host.address, worker.pid)):
                    meant = self._meanings.setdefault((worker.pool, worker.revision), process.run.version)
                    how = f"{worker} runs {process.run.version}, and that revision is {meant}"
                    self._check("the revision is the one shown", meant == process.run.version, how)
