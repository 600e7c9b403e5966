"""Bringing one host to its targets: count under the host lock, plan, and apply. `top-up` and `rebalance` do this."""

from collections.abc import Iterable

from msgspec.structs import replace

from fleetctl.errors import FleetError
from fleetctl.inventory.pool import Pool
from fleetctl.plan.pools import Goal, Plan, plan
from fleetctl.pools.apply import apply_moves, report_moves
from fleetctl.remote.client import AgentClient
from fleetctl.remote.prepare import WHOLE_SETUP_S
from fleetctl.report import Problem
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit

_MAX_ROUNDS = 3
"""A round that waited for workers to end is followed by one that replaces them."""
_SECRET_WAIT_S = 0.5
"""How long the host lock is held while a secret store answers. After that it is released, and taken again later."""
_REBALANCE_SETUP_WAIT_S = 240
"""A slow setup on one host must not make a timer skip its passes over all the others."""


async def reconcile(session: Session, visit: Visit, agent: AgentClient, goal: Goal) -> None:
    for _ in range(_MAX_ROUNDS):
        planned = await _plan_and_apply(session, visit, agent, goal)
        if session.dry_run:
            report_moves(session, visit, planned.moves)
            return
        assert visit.snapshot
        applied = [move for move in planned.moves if move.action != "hold"]
        states = {worker.name: worker.state for worker in visit.snapshot.workers}
        ended = [name for name in planned.awaited if states.get(name) != "stopping"]
        if not ended and not any(move.action == "stop" for move in applied):
            break
        # A worker whose leftovers were ended is now to be replaced. Any other move is tried once in a pass.
        tried = {move.worker for move in applied if move.worker and move.intent not in ("vacate", "stop")}
        goal = replace(goal, tried=goal.tried | tried)
    report_moves(session, visit, [move for move in planned.moves if move.action == "hold" and move.worker not in ended])


async def _plan_and_apply(session: Session, visit: Visit, agent: AgentClient, goal: Goal) -> Plan:
    """Secrets, files and setups are needed only by pools that have something to start, so the plan comes first.

    Whatever is slow then happens without the lock, and the host is counted again afterwards.
    """
    setup_wait_s = _REBALANCE_SETUP_WAIT_S if goal.rebalance else WHOLE_SETUP_S
    while True:
        async with agent.lock(not session.dry_run) as lock:
            while True:
                planned = plan(session.inventory.pools, visit.host, lock.snapshot, goal)
                pools = _pools_that_start(session, planned)
                secret_names = [name for pool in pools for name in pool.secrets]
                have_secrets = await session.secrets.ready(secret_names, None if session.dry_run else _SECRET_WAIT_S)
                if not have_secrets or not (blocked := await _blocked(session, visit, pools)):
                    break
                goal = replace(goal, blocked={**goal.blocked, **blocked})
            unprepared = [pool for pool in pools if pool.needs_preparing and pool.name not in visit.prepared]
            if have_secrets and not unprepared:
                if not session.dry_run:
                    moves = [move for move in planned.moves if move.action != "hold"]
                    await apply_moves(session, visit, lock, moves, planned.awaited, await_ready=goal.rollout)
                return planned
        if have_secrets:
            for pool in unprepared:
                await prepare_pool(session, visit, agent, pool, setup_wait_s)
        else:
            await session.secrets.ready(secret_names, None)


def _pools_that_start(session: Session, planned: Plan) -> list[Pool]:
    names = {move.pool for move in planned.moves if move.action == "start"}
    return [pool for pool in session.inventory.pools if pool.name in names]


async def _blocked(session: Session, visit: Visit, pools: list[Pool]) -> dict[str, Problem]:
    unprepared = {pool.name: problem for pool in pools if (problem := visit.prepared.get(pool.name))}
    return unprepared | await missing_secrets(session, pools)


async def missing_secrets(session: Session, pools: Iterable[Pool]) -> dict[str, Problem]:
    """The pools that lack a secret, each with the problem."""
    blocked = {}
    for pool in pools:
        try:
            await session.secrets.get(pool.secrets)
        except FleetError as error:
            blocked[pool.name] = error.problem()
    return blocked


async def prepare_pool(session: Session, visit: Visit, agent: AgentClient, pool: Pool, wait_s: float) -> Problem | None:
    """Copy a pool's files and run its setup, once for each host in a pass. Returns what went wrong, if anything did."""
    if pool.name not in visit.prepared:
        files = session.pool_files.files[pool.name]
        visit.prepared[pool.name] = await session.preparer(visit, agent).prepare(pool, files, wait_s)
    return visit.prepared[pool.name]
