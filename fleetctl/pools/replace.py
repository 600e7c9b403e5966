"""Replacing some workers of one host.

An old worker is stopped with the intent `vacate`. If the controller dies before the replacement starts, the worker
reads as lost, and the next `rebalance` replaces it.
"""

from collections.abc import Collection

from msgspec.structs import replace

from fleetctl.model import Snapshot
from fleetctl.plan.pools import Goal, Move
from fleetctl.plan.stops import plan_restart, protected
from fleetctl.pools.apply import apply_moves, report_moves
from fleetctl.pools.confirm import confirm
from fleetctl.pools.host import HostPools
from fleetctl.pools.reconcile import reconcile
from fleetctl.remote.client import AgentClient
from fleetctl.remote.prepare import WHOLE_SETUP_S
from fleetctl.session import fanout


class Replacer:
    def __init__(self, host: HostPools, goal: Goal, adopted: bool) -> None:
        self.host = host
        self.goal = goal
        self.begun: set[str] = set()
        """The workers that it has set out to replace, or would have in a dry run."""
        self._adopted = adopted

    async def plan(self, snapshot: Snapshot, names: Collection[str]) -> tuple[list[Move], list[Move], list[Move]]:
        """The stops, starts and holds that replacing these workers all at once would take."""
        host, selectors = self.host, self.host.session.selection.selectors
        workers = [worker for worker in snapshot.workers if worker.name in names]
        # A worker that had ended when it was chosen may be a running, adopted worker by now.
        held = [hold for worker in workers if (hold := protected(worker, selectors, self._adopted))]
        free = {worker.name for worker in workers}.difference(hold.worker for hold in held)
        goal = host.refine(self._goal_for(snapshot, free))
        pools = [pool for pool in host.pools() if any(worker.pool == pool.name for worker in workers)]
        goal = replace(goal, blocked={**goal.blocked, **await host.missing_secrets(pools)})
        stops, starts, holds = plan_restart(host.pools(), host.visit.host, snapshot, goal, free)
        return stops, starts, [*held, *holds]

    async def budget(self, snapshot: Snapshot, names: Collection[str]) -> tuple[set[str], list[Move]]:
        """Find room for these replacements all together. Returns the workers that can be replaced, and the holds."""
        _, starts, holds = await self.plan(snapshot, names)
        replaceable = {move.replaces or "" for move in starts}
        running = replaceable.intersection(worker.name for worker in snapshot.workers if worker.running)
        self.goal = replace(self.goal, budgeted=self.goal.budgeted | running)
        return replaceable, holds

    def _goal_for(self, snapshot: Snapshot, names: set[str]) -> Goal:
        # A worker that is not running has no memory to hand over, so its replacement needs room like any new worker.
        # One that this rollout has stopped still has the room that was found for it, so that it can be put back.
        vacated = self.begun & self.goal.budgeted
        swaps = all(worker.running or worker.name in vacated for worker in snapshot.workers if worker.name in names)
        budgeted = self.goal.budgeted if swaps else frozenset()
        return replace(self.goal, only=names.__contains__, spared=None, budgeted=budgeted)

    async def replace(self, names: Collection[str]) -> None:
        host = self.host
        for name in names:
            host.started.pop(name, None)

        async def work(agent: AgentClient) -> None:
            await self._replace(agent, [name for name in names if name not in host.started])

        await fanout.on_host(host.session, host.visit, lambda _, agent: work(agent))
        await confirm(host, self.goal, work)

    async def _replace(self, agent: AgentClient, names: Collection[str]) -> None:
        host, session, visit = self.host, self.host.session, self.host.visit
        snapshot = await agent.observe()
        await host.choose_revisions(agent)
        # Whatever could keep a replacement from starting is found out before anything is sent or stopped.
        _, starts, _ = await self.plan(snapshot, names)
        if starts:
            await host.secure(agent, promote=self.goal.trial)
        for pool in dict.fromkeys(move.pool or "" for move in starts):
            await host.prepare(agent, pool, WHOLE_SETUP_S)
        async with agent.lock(not session.dry_run) as lock:
            host.notice_overwrites(lock.snapshot)
            stops, starts, holds = await self.plan(lock.snapshot, names)
            replaced = {move.replaces or "" for move in starts}
            self.begun |= replaced
            if session.dry_run:
                report_moves(session, visit, [*stops, *starts, *holds])
                return
            goal = self._goal_for(lock.snapshot, replaced)
            await apply_moves(host, lock, stops, goal=goal)
        report_moves(session, visit, holds)
        if starts:
            await reconcile(host, agent, goal)
