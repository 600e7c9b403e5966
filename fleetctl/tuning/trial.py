"""One host's part in a trial: hold its lease, set the count of workers, and measure a window."""

import asyncio
import math
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.errors import FleetError
from fleetctl.model import ObservedWorker, Snapshot
from fleetctl.plan import reasons
from fleetctl.plan.groups import Group, Member, why_unfit
from fleetctl.plan.pools import Goal, Move, Tuning
from fleetctl.pools.apply import apply_stops
from fleetctl.pools.host import HostPools
from fleetctl.pools.reconcile import reconcile
from fleetctl.remote.client import AgentClient
from fleetctl.report import Problem
from fleetctl.tuning.meter import Meter

_LONGEST_WINDOWS = 10
"""The longest wait for counters to move, and the longest that a window may grow, in windows."""
_LEAST_PATIENCE_S = 20.0
_USABLE_MEMORY = 0.9
_FAILURES_OF_A_COUNT = ("start_failed", "crash_loop", "no_room")


class Abandoned(FleetError):
    """The trial cannot go on here. The counts can still be restored."""


class Measured(Struct, frozen=True):
    per_hour: float
    """On one GPU, or one group of GPUs."""
    new_share: float
    memory_allows: float
    """The highest count that the host's RAM has room for."""


class Crashed(Struct, frozen=True):
    """A worker exited or stalled at this count."""


class NoRoom(Struct, frozen=True):
    """The count was not tried, because the workers would not fit."""

    fits: int


Result = Measured | Crashed | NoRoom


class HostTrial:
    def __init__(
        self, host: HostPools, agent: AgentClient, group: Group, member: Member, token: str, window_s: float
    ) -> None:
        self._host = host
        self._agent = agent
        self._pool = group.pool
        self._slots = [slot.gpus for slot in member.slots]
        self._token = token
        self._window_s = window_s
        self._clock = host.session.clock
        self._original: dict[tuple[int, ...], int] = {}
        self._kept: frozenset[str] = frozenset()
        """The workers that ran before the trial."""
        self._left_alone: set[str] = set()
        self._working: dict[str, int | None] = {}
        """The workers whose counters have moved, each with its pid."""

    def _goal(self) -> Goal:
        return self._host.refine(self._host.session.goal(self._host.visit.host, rebalance=True))

    def _ours(self, snapshot: Snapshot) -> list[ObservedWorker]:
        return [
            worker
            for worker in snapshot.workers
            if worker.pool == self._pool.name and worker.name not in self._left_alone
            if worker.gpus in self._slots or self._slots == [()]
            if worker.state != "lost" or worker.name not in self._kept or worker.leftovers
        ]

    def _counts_of(self, workers: list[ObservedWorker]) -> dict[tuple[int, ...], int]:
        return {gpus: sum(not gpus or worker.gpus == gpus for worker in workers) for gpus in self._slots}

    async def begin(self) -> None:
        """The host is checked again under the lock, since the user may have taken a while to answer."""
        async with self._agent.lock() as lock:
            snapshot = lock.snapshot
            if why := why_unfit(self._pool, self._host.visit.host, snapshot, self._goal()):
                raise FleetError("tune_unfit", f"the host cannot be used for a trial: {why.value}", "run `tune` again")
            await lock.set_tuning(self._token, True)
        self._left_alone = {w.name for w in snapshot.workers if w.state in ("stopped", "finished", "failed")}
        running = [worker for worker in self._ours(snapshot) if worker.running]
        self._kept = frozenset(worker.name for worker in running)
        self._original = self._counts_of(running)

    async def end(self) -> None:
        """Restore the counts, less the workers that were stopped or have finished meanwhile, and give up the lease."""
        snapshot, counts = await self._observe(), dict(self._original)
        for worker in self._ours(snapshot):
            if worker.state in ("stopped", "finished"):
                self._left_alone.add(worker.name)
                slot = worker.gpus if worker.gpus in counts else ()
                counts[slot] = max(0, counts[slot] - 1)
        await self._retire_crashed()
        await self._set(counts, kept=frozenset())
        async with self._agent.lock() as lock:
            await lock.set_tuning(self._token, False)

    async def _observe(self) -> Snapshot:
        """Count the workers and read their counters. The GPUs are left out, because reading them is slow."""
        await self._agent.observe(gpus=False)
        await self._agent.read_progress()
        snapshot = self._last()
        if snapshot.tuning != self._token:
            fix = "its trial is discarded, and the next `rebalance` restores its counts"
            raise FleetError("lease_lapsed", "the lease of `tune` has lapsed", fix)
        return snapshot

    async def _set(self, counts: Mapping[tuple[int, ...], int], kept: frozenset[str]) -> None:
        goal = self._host.session.goal(self._host.visit.host, rebalance=True)
        tuning = Tuning(self._token, counts, frozenset(self._left_alone), kept)
        goal = replace(goal, pools=(self._pool.name,), tuning=tuning, may_stop=True, budgeted=frozenset(self._working))
        await reconcile(self._host, self._agent, goal)

    async def _retire_crashed(self) -> None:
        async with self._agent.lock() as lock:
            crashed = [w for w in self._ours(lock.snapshot) if w.state in ("backoff", "failed", "lost")]
            holds = (Move.hold(worker, reasons.SimpleReason.CRASHED_IN_TRIAL) for worker in crashed)
            moves = [
                replace(hold, action="stop", intent="vacate" if hold.worker in self._kept else "retire")
                for hold in holds
            ]
            if lock.snapshot.tuning == self._token:
                await apply_stops(self._host.session, self._host.visit, lock, moves)

    async def measure(self, count: int, stopping: Callable[[], bool]) -> Result:
        """Bring each GPU to `count` workers, and measure one window. `stopping` says when to leave early."""
        visit, expected = self._host.visit, count * len(self._slots)
        snapshot = await self._observe()
        before = {worker.name: worker.restarts for worker in self._ours(snapshot)}
        self._check_left_alone(snapshot)
        if len(before) != expected or not all(worker.running for worker in self._ours(snapshot)):
            await self._retire_crashed()
            known = len(visit.problems)
            await self._set(dict.fromkeys(self._slots, count), self._kept)
            problems = visit.problems[known:]
            del visit.problems[known:]
            if other := next((p for p in problems if p.code not in _FAILURES_OF_A_COUNT), None):
                raise Abandoned(other.code, other.message, other.fix)
            if failure := next((p for p in problems if p.code != "no_room"), None):
                return self._crashed(count, failure)
            snapshot = await self._observe()
        workers = self._ours(snapshot)
        self._check_left_alone(snapshot)
        if len(workers) != expected:
            return NoRoom(min(count - 1, *self._counts_of(workers).values()))
        new = sum(self._working.get(w.name, 0) != w.pid for w in workers)
        new_share = sum(worker.name not in before for worker in workers) / expected
        patience_s = max(_LEAST_PATIENCE_S, _LONGEST_WINDOWS * self._window_s)
        if new and not await self._watch(workers, 0, patience_s, stopping, lambda meter: meter.all_have_moved):
            return self._crashed(count, None)
        self._working = {worker.name: worker.pid for worker in self._ours(self._last())}
        workers, slots = self._ours(self._last()), len(self._slots)
        meter = await self._watch(workers, self._window_s, patience_s, stopping, lambda m: m.has_enough(slots))
        if meter is None:
            return self._crashed(count, None)
        return Measured(meter.per_hour(self._last().clock_s) / slots, new_share, self._memory_allows(count))

    def _last(self) -> Snapshot:
        assert self._host.visit.snapshot
        return self._host.visit.snapshot

    def _crashed(self, count: int, problem: Problem | None) -> Crashed:
        """A single worker that crashes says nothing about counts, and is the user's to see."""
        if count == 1:
            if problem:
                self._host.visit.add_problem(problem)
            raise Abandoned("tune_crash", "even one worker crashes or stalls", "read `fleetctl logs`, and correct it")
        return Crashed()

    def _check_left_alone(self, snapshot: Snapshot) -> None:
        states = {worker.state for worker in self._ours(snapshot)}
        if snapshot.drained or "stopped" in states:
            raise Abandoned("tune_disturbed", "the host was drained, or a worker was stopped, during the trial")
        if "finished" in states:
            fix = "tune while the workers have enough to do"
            raise Abandoned("tune_disturbed", "a worker ran out of work during the trial", fix)

    async def _watch(
        self,
        workers: list[ObservedWorker],
        least_s: float,
        most_s: float,
        stopping: Callable[[], bool],
        enough: Callable[[Meter], bool],
    ) -> Meter | None:
        """Read the counters until there is `enough`. Returns None if a worker has crashed or stalled."""
        meter, began = Meter(workers), self._clock.monotonic()
        restarts = {worker.name: worker.restarts for worker in workers}
        while not stopping():
            await asyncio.sleep(min(2.0, max(0.1, self._window_s / 30)))
            snapshot = await self._observe()
            self._check_left_alone(snapshot)
            now, waited_s = self._ours(snapshot), self._clock.monotonic() - began
            if {w.name: w.restarts for w in now if w.running} != restarts:
                return None
            if problem := next(filter(None, (worker.progress_problem for worker in now)), None):
                raise Abandoned(problem.code, problem.message, problem.fix)
            meter.read(now, snapshot.clock_s)
            if (waited_s >= least_s and enough(meter)) or (waited_s >= most_s and meter.all_have_moved):
                return meter
            if waited_s >= most_s:
                self._check_counter_works(now, waited_s)
                return None
        raise Abandoned("interrupted", "the trial was interrupted")

    def _check_counter_works(self, workers: list[ObservedWorker], waited_s: float) -> None:
        """Once the counters have moved at some count, a stall is the fault of this count."""
        if not self._working:
            seen = any(worker.count is not None for worker in workers)
            what = "did not move" if seen else "matched nothing in the logs"
            fix = "have the worker print a rising count of its work, and set `progress` to a pattern for it"
            raise Abandoned(
                "no_progress",
                f"the `progress` counter of the pool {self._pool.name} {what} in {waited_s:.0f} s",
                f"{fix}; if it only counts rarely or loads slowly, give a longer --window",
            )

    def _memory_allows(self, count: int) -> float:
        snapshot = self._last()
        each_mib = max((worker.rss_mib or 0 for worker in self._ours(snapshot)), default=0)
        if not each_mib or snapshot.free_memory_mib is None:
            return math.inf
        return count + _USABLE_MEMORY * snapshot.free_memory_mib // (each_mib * len(self._slots))
