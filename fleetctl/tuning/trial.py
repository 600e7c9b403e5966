"""One host's part in a trial: hold its lease, set the count of workers, and measure a window."""

import asyncio
import math
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.errors import FleetError
from fleetctl.model import ObservedWorker, Snapshot
from fleetctl.plan import reasons
from fleetctl.plan.groups import Group, Member, has_faulty_gpu, is_at_work, why_unfit
from fleetctl.plan.pools import Goal, Move, Tuning, start_blocker
from fleetctl.pools.apply import READY_TIMEOUT_S, apply_stops
from fleetctl.pools.host import HostPools
from fleetctl.pools.reconcile import reconcile
from fleetctl.remote.client import AgentClient
from fleetctl.remote.prepare import WHOLE_SETUP_S
from fleetctl.report import Problem
from fleetctl.tuning.meter import Meter

_LONGEST_WINDOWS = 10
"""The longest wait for counters to move, and the longest that a window may grow, in windows."""
_LEAST_PATIENCE_S = 20.0
_USABLE_MEMORY = 0.9
_FAILURES_OF_A_COUNT = ("start_failed", "no_room")


class Abandoned(FleetError):
    """The trial cannot go on here. The counts can still be restored."""


class Measured(Struct, frozen=True):
    per_hour: float
    """On one GPU, or one group of GPUs."""
    new_share: float
    memory_allows: float
    """The highest count that the host's RAM has room for."""


class Crashed(Struct, frozen=True):
    """A worker failed at this count."""

    stalled: bool = False
    """It kept running, but its counter stood still."""


class NoRoom(Struct, frozen=True):
    """The count was not tried, because the workers would not fit."""

    fits: int


Result = Measured | Crashed | NoRoom


def _is_down(worker: ObservedWorker) -> bool:
    return worker.state in ("backoff", "failed", "lost") and not is_at_work(worker)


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
        self._working: dict[str, float | None] = {}
        """The workers whose counters have moved, each with the time of its launch."""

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
        await self._host.choose_revisions(self._agent)
        async with self._agent.lock() as lock:
            snapshot = lock.snapshot
            if why := why_unfit(self._pool, self._host.visit.host, snapshot, self._goal()):
                raise FleetError("tune_unfit", f"the host cannot be used for a trial: {why.value}", "run `tune` again")
            await lock.set_tuning(self._token, True)
        self._left_alone = {w.name for w in snapshot.workers if w.state in ("stopped", "finished", "failed")}
        running = list(filter(is_at_work, self._ours(snapshot)))
        self._kept = frozenset(worker.name for worker in running)
        self._original = self._counts_of(running)
        if problem := await self._why_none_could_start(snapshot):
            raise FleetError(problem.code, problem.message, problem.fix)

    async def _why_none_could_start(self, snapshot: Snapshot) -> Problem | None:
        """A trial must stop no worker that it could not start again."""
        host, name = self._host, self._pool.name
        pool = next(pool for pool in host.pools() if pool.name == name)
        return (
            start_blocker(pool, host.pools(), snapshot, self._goal())
            or (await host.missing_secrets([pool])).get(name)
            or await host.prepare(self._agent, name, WHOLE_SETUP_S)
        )

    async def end(self) -> None:
        """Restore the counts, less the workers that were stopped or have finished meanwhile, and give up the lease."""
        snapshot, counts = await self._observe(), dict(self._original)
        for worker in self._ours(snapshot):
            if worker.state in ("stopped", "finished"):
                self._left_alone.add(worker.name)
                slot = worker.gpus if worker.gpus in counts else ()
                counts[slot] = max(0, counts[slot] - 1)
        # The trial's own workers go first, or one of them could take the place and the name of one that crashed.
        await self._stop(lambda worker: worker.name not in self._kept, reasons.SimpleReason.TRIAL_IS_OVER)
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
        # A trial watches for crashes itself, and tells them from a wait between two good runs.
        self._host.visit.problems[:] = (p for p in self._host.visit.problems if p.code != "crash_loop")

    async def _retire_crashed(self) -> None:
        await self._stop(_is_down, reasons.SimpleReason.CRASHED_IN_TRIAL)

    async def _stop(self, chosen: Callable[[ObservedWorker], bool], reason: reasons.Reason) -> None:
        async with self._agent.lock() as lock:
            # A worker that a person has stopped, or that has finished, keeps the record that says so.
            ours = (worker for worker in self._ours(lock.snapshot) if worker.state not in ("stopped", "finished"))
            holds = (Move.hold(worker, reason) for worker in ours if chosen(worker))
            moves = [
                replace(hold, action="stop", intent="vacate" if hold.worker in self._kept else "retire")
                for hold in holds
            ]
            if lock.snapshot.tuning == self._token:
                await apply_stops(self._host.session, self._host.visit, lock, moves)

    async def measure(self, count: int, stopping: Callable[[], bool]) -> Result:
        """Bring each GPU to `count` workers, and measure one window. `stopping` says when to leave early."""
        result = await self._measure(count, stopping)
        if not isinstance(result, Measured):
            # What is wrong with this host must not become a limit for its whole group.
            await self._agent.observe()
            if has_faulty_gpu(self._pool, self._host.visit.host, self._last()):
                raise Abandoned("gpu_fault", "a GPU became faulty during the trial", "see `fleetctl gpus`")
            if result == NoRoom(0):
                fix = "see what holds it with `fleetctl gpus`"
                raise Abandoned("no_room", "a GPU has no room for even one worker", fix)
        return result

    def _most_allowed(self, snapshot: Snapshot) -> int:
        """The highest count that `max_per_host` allows on all of these GPUs at once."""
        ours = self._ours(snapshot)
        others = sum(w.present and w.pool == self._pool.name and w not in ours for w in snapshot.workers)
        return max(0, self._pool.on(self._host.visit.host).max_per_host - others) // len(self._slots)

    async def _measure(self, count: int, stopping: Callable[[], bool]) -> Result:
        visit, wanted = self._host.visit, dict.fromkeys(self._slots, count)
        snapshot = await self._observe()
        workers = self._ours(snapshot)
        before = {worker.name for worker in workers}
        self._check_left_alone(snapshot)
        if count > (most := self._most_allowed(snapshot)):
            return NoRoom(most)
        if self._counts_of(workers) != wanted or not all(map(is_at_work, workers)):
            await self._retire_crashed()
            known = len(visit.problems)
            await self._set(wanted, self._kept)
            problems = visit.problems[known:]
            del visit.problems[known:]
            if other := next((p for p in problems if p.code not in _FAILURES_OF_A_COUNT), None):
                raise Abandoned(other.code, other.message, other.fix)
            if failure := next((p for p in problems if p.code == "start_failed"), None):
                return self._crashed(count, failure, Crashed())
            snapshot = await self._observe()
        workers = self._ours(snapshot)
        self._check_left_alone(snapshot)
        if self._counts_of(workers) != wanted:
            return NoRoom(min(count - 1, *self._counts_of(workers).values()))
        new = sum(self._working.get(w.name, 0) != w.launched_at for w in workers)
        new_share = sum(worker.name not in before for worker in workers) / len(workers)
        patience_s = max(_LEAST_PATIENCE_S, _LONGEST_WINDOWS * self._window_s)
        # Once the counter is known to work, a worker that is silent is probably loading, and that can take minutes.
        loading_s = max(patience_s, READY_TIMEOUT_S) if self._working else patience_s
        if new:
            loaded = await self._watch(workers, 0, loading_s, stopping, lambda meter: meter.all_have_moved)
            if isinstance(loaded, Crashed):
                return self._crashed(count, None, loaded)
        self._working = {worker.name: worker.launched_at for worker in self._ours(self._last())}
        workers, slots = self._ours(self._last()), len(self._slots)
        meter = await self._watch(workers, self._window_s, patience_s, stopping, lambda m: m.has_enough(slots))
        if isinstance(meter, Crashed):
            return self._crashed(count, None, meter)
        return Measured(meter.per_hour(self._last().clock_s) / slots, new_share, self._memory_allows(count))

    def _last(self) -> Snapshot:
        assert self._host.visit.snapshot
        return self._host.visit.snapshot

    def _crashed(self, count: int, problem: Problem | None, how: Crashed) -> Crashed:
        """A single worker that crashes says nothing about counts, and is the user's to see."""
        if count == 1:
            if problem:
                self._host.visit.add_problem(problem)
            raise Abandoned("tune_crash", "even one worker crashes or stalls", "read `fleetctl logs`, and correct it")
        return how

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
    ) -> Meter | Crashed:
        """Read the counters until there is `enough`, or a worker has crashed or stalled."""
        meter, began = Meter(workers), self._clock.monotonic()
        restarts = {worker.name: worker.restarts for worker in workers}
        while not stopping():
            await asyncio.sleep(min(2.0, max(0.2, self._window_s / 30)))
            snapshot = await self._observe()
            self._check_left_alone(snapshot)
            now, waited_s = self._ours(snapshot), self._clock.monotonic() - began
            # A worker that ends well and is run again has not crashed.
            sound = {w.name for w in now if not _is_down(w) and (w.restarts == restarts.get(w.name) or not w.failures)}
            if sound != restarts.keys() or len(now) != len(sound):
                return Crashed()
            if problem := next(filter(None, (worker.progress_problem for worker in now)), None):
                raise Abandoned(problem.code, problem.message, problem.fix)
            meter.read(now, snapshot.clock_s)
            if (waited_s >= least_s and enough(meter)) or (waited_s >= most_s and meter.all_have_moved):
                return meter
            if waited_s >= most_s:
                self._check_counter_works(now, waited_s)
                return Crashed(stalled=True)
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
