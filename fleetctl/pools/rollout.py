"""A rollout: a canary for each pool, then batches, while all the workers replaced so far are watched.

It ends at the first failure, and leaves the decision about putting things back to its caller.
"""

import asyncio
import collections
import contextlib
from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.model import ObservedWorker, Snapshot
from fleetctl.plan import reasons, rollout, subjects
from fleetctl.plan.pools import Move
from fleetctl.plan.revisions import fallbacks, history_of
from fleetctl.plan.stops import protected
from fleetctl.pools.apply import report_moves
from fleetctl.pools.catalog import Catalog
from fleetctl.pools.host import HostPools
from fleetctl.pools.replace import Replacer
from fleetctl.remote.client import AgentClient
from fleetctl.report import Problem
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.transport.channel import Refused

_RECOUNTS_PER_BATCH = 64
"""After each batch, at most this many other hosts are counted again, in turn. At the end, all of them are."""


class Failure(Struct, frozen=True):
    pool: str
    revision: str
    subject: str
    """What a verdict on this failure would be about."""
    changed: bool
    """The revision was new to the worker."""
    rejects: bool
    """The revision is to blame, as opposed to the host, the connection or a lack of work."""


class HostRollout:
    """One host's part in a rollout."""

    def __init__(self, host: HostPools, before: Snapshot, replacer: Replacer) -> None:
        self.host = host
        self.visit = host.visit
        self.before = before
        self.replacer = replacer
        self.queue: list[ObservedWorker] = []
        self.tried: list[ObservedWorker] = []
        self.watched: dict[str, float | None] = {}
        """The launch times of the new workers that have been healthy, by name."""
        self.predecessors: dict[str, ObservedWorker] = {}

    def wanted(self, worker: ObservedWorker) -> str | None:
        revision = self.host.revision(worker.pool or "")
        return revision.name if revision else None

    def is_untested(self, worker: ObservedWorker) -> bool:
        return rollout.is_untested(worker, history_of(self.before, worker.pool or ""))

    def is_change(self, worker: ObservedWorker) -> bool:
        """Whether replacing it tries a revision that it has not yet run well."""
        return worker.revision != self.wanted(worker) or self.is_untested(worker)

    def subject(self, worker: ObservedWorker) -> str:
        """What replacing it puts to the test: the shared revision, or only this host's variables."""
        wanted = self.wanted(worker) or ""
        earlier = fallbacks(self.before, worker.pool or "", (), {wanted, *self.host.avoided(worker.pool or "")})
        return subjects.of_change(earlier[0] if earlier else worker.revision, wanted)

    def failure(self, worker: ObservedWorker, rejects: bool) -> Failure:
        return Failure(
            worker.pool or "", self.wanted(worker) or "", self.subject(worker), self.is_change(worker), rejects
        )


class Rollout:
    def __init__(self, session: Session, catalog: Catalog, adopted: bool, trial: bool) -> None:
        """The hosts must have been counted. With `trial`, a new worker that exits with status 0 is not healthy."""
        self.session = session
        self.catalog = catalog
        self.parts: list[HostRollout] = []
        self.failures: list[Failure] = []
        self.passed: set[str] = set()
        """The pools whose canary was healthy."""
        self._adopted = adopted
        self._recounts = collections.deque[HostRollout]()
        for visit in session.visits:
            if snapshot := visit.snapshot:
                stopped = (worker.name for worker in snapshot.workers if worker.state == "stopped")
                revived = frozenset(session.selection.selectors).intersection(stopped)
                goal = replace(session.goal(visit.host), rollout=True, trial=trial, revived=revived)
                host = HostPools(session, catalog, visit)
                self.parts.append(HostRollout(host, snapshot, Replacer(host, goal, adopted)))

    @property
    def left(self) -> int:
        """How many of the chosen workers it has not reached."""
        return sum(len(part.queue) for part in self.parts)

    def choose(self, wanted: Callable[[HostRollout, ObservedWorker], bool]) -> set[str]:
        """Choose among the selected workers, and return the pools of those that were chosen."""
        session, named = self.session, self.session.selection.selectors
        for part in self.parts:
            for worker in session.selection.workers(part.visit.host, part.before):
                if not wanted(part, worker):
                    continue
                hold = protected(worker, named, self._adopted)
                if worker.pool not in session.pools:
                    hold = Move.hold(worker, reasons.UNKNOWN_POOL)
                if hold:
                    report_moves(session, part.visit, [hold])
                else:
                    part.queue.append(worker)
        return {worker.pool or "" for part in self.parts for worker in part.queue}

    async def run(self, batch_size: int | None) -> None:
        for part in self.parts:
            await self._leave_out_held(part)
        total, chosen = self.left, {part: list(part.queue) for part in self.parts}
        for pool in self.session.pools:
            for entry in self._canaries(pool):
                if pool in self.passed or self.failures:
                    break
                self.session.controller.on_progress(total - self.left, total)
                await self._run_batch([entry])
        queues = [[(part, w) if w in part.queue else None for w in workers] for part, workers in chosen.items()]
        for batch in rollout.batches(queues, batch_size):
            if self.failures:
                return
            self.session.controller.on_progress(total - self.left, total)
            await self._run_batch(batch)
        if not self.failures and len(self._recounts) > _RECOUNTS_PER_BATCH:
            await self._watch(list(self._recounts))

    async def _leave_out_held(self, part: HostRollout) -> None:
        """Find room for all of a host's replacements together, and report the workers that cannot be replaced."""
        replaceable, holds = await part.replacer.budget(part.before, {worker.name for worker in part.queue})
        report_moves(self.session, part.visit, holds)
        part.queue = rollout.in_order((w for w in part.queue if w.name in replaceable), part.wanted)

    def _canaries(self, pool: str) -> list[tuple[HostRollout, ObservedWorker]]:
        """The pool's workers, in the order in which they get the canary's turn until one really is replaced."""
        entries = [(part, worker) for part in self.parts for worker in part.queue if worker.pool == pool]
        return sorted(entries, key=lambda entry: rollout.order(entry[1], entry[0].wanted(entry[1])))

    async def _run_batch(self, batch: Iterable[tuple[HostRollout, ObservedWorker]]) -> None:
        by_host = collections.defaultdict[HostRollout, list[ObservedWorker]](list)
        for part, worker in batch:
            part.queue.remove(worker)
            if part.visit.snapshot:
                by_host[part].append(worker)
                part.tried.append(worker)
        await asyncio.gather(*(part.replacer.replace([w.name for w in workers]) for part, workers in by_host.items()))
        for part, workers in by_host.items():
            for worker in workers:
                self._judge(part, worker)
        if not self.failures:
            others = [part for part in self._recounts if part not in by_host]
            await self._watch(others[:_RECOUNTS_PER_BATCH], counted=by_host)

    def _judge(self, part: HostRollout, worker: ObservedWorker) -> None:
        """Take in how a replacement went. A worker that was held, with nothing sent or stopped, is no failure."""
        pool, snapshot = worker.pool or "", part.visit.snapshot
        begun, now = worker.name in part.replacer.begun, {w.name: w for w in snapshot.workers} if snapshot else {}
        name, outcome = part.host.started.get(worker.name, (worker.name, None))
        unprepared = part.host.preparing_problem(pool)
        if self.session.dry_run:
            self.passed.update([pool] if begun else [])
        elif outcome and not outcome.ok:
            rejects = outcome.problem is None and (outcome.not_ready or outcome.exit_code not in (0, None))
            self.failures.append(part.failure(worker, rejects))
        elif outcome and outcome.exit_code == 0 and worker.running and not outcome.interrupted:
            # Only `rollback` gets here. The worker before this one had work, so the earlier revision does none.
            message = f"a worker of the pool {pool} exited with status 0 as soon as it started on the earlier revision"
            fix = "correct the present revision instead, then run `fleetctl restart --outdated`"
            part.visit.add_problem(Problem("start_failed", message, fix=fix, worker=name))
            self.failures.append(part.failure(worker, rejects=False))
        elif outcome and not outcome.interrupted:
            self.passed.add(pool)
            if name in now:
                self._recounts.extend([] if part.watched else [part])
                part.watched[name], part.predecessors[name] = now[name].launched_at, worker
        elif unprepared and unprepared.code != "no_good_revision":
            self.failures.append(part.failure(worker, rejects=unprepared.code == "setup_failed"))
        elif snapshot is None:
            self.failures += [part.failure(worker, rejects=False)] if begun or pool in part.host.sent else []
        elif begun and not outcome and name in now and now[name].state == "lost":
            self.failures.append(part.failure(worker, rejects=False))

    async def _watch(self, parts: list[HostRollout], counted: Iterable[HostRollout] = ()) -> None:
        """Count these hosts again, and look for new workers that have died on them, or on those just `counted`."""
        await asyncio.gather(*(fanout.on_host(self.session, part.visit, fanout.observe) for part in parts))
        fresh = dict.fromkeys(part for part in (*parts, *counted) if part.watched)
        self._recounts = collections.deque([*(part for part in self._recounts if part not in fresh), *fresh])
        for part in fresh:
            for worker in rollout.deaths(part.visit.snapshot, part.watched) if part.visit.snapshot else ():
                if worker.failures or part.replacer.goal.trial:
                    self.failures.append(part.failure(part.predecessors[worker.name], rejects=worker.failures > 0))
                    await _report_death(self.session, part.visit, worker)

    async def record_success(self) -> None:
        """Make the new revisions the last good ones, on the hosts where they run and on the controller."""
        proven = set[tuple[str, str]]()

        async def tell(part: HostRollout) -> None:
            pools = {worker.pool or "" for worker in part.predecessors.values()}
            revisions = [revision for pool in sorted(pools) if (revision := part.host.revision(pool))]
            proven.update((revision.pool.name, subjects.shared_part(revision.name)) for revision in revisions)

            async def work(_: Visit, agent: AgentClient) -> None:
                await agent.ping()
                # If the host cannot store this, the next rollout still finds that its workers are sound.
                with contextlib.suppress(Refused):
                    await agent.note_pools([self.catalog.note(r.pool.name, r, good=True) for r in revisions])

            await fanout.on_host(self.session, part.visit, work)

        await asyncio.gather(*(tell(part) for part in self.parts if part.watched))
        for pool, current in self.catalog.current.items():
            going_back = pool in self.catalog.withdrawn or self.catalog.rejects(pool, current.name)
            if (pool, current.name) in proven and not going_back:
                self.catalog.remember_good(pool)


async def _report_death(session: Session, visit: Visit, worker: ObservedWorker) -> None:
    log: list[str] = []

    async def read_log(_: Visit, agent: AgentClient) -> None:
        if any(other.name == worker.name for other in (await agent.observe()).workers):
            request = agent.logs({"names": [worker.name], "paths": {}, "lines": 8, "pattern": None, "follow": False})
            async for reply in request:
                log.extend(reply.lines or ())

    await fanout.on_host(session, visit, read_log)
    status = "" if worker.exit_code is None else f" with status {worker.exit_code}"
    message = f"a new worker of the pool {worker.pool} had settled, and then exited{status}"
    fix = "correct the pool or the program, then run `fleetctl restart --outdated`"
    visit.add_problem(Problem("start_failed", message, None, fix, worker.name, tuple(log[-8:])))
