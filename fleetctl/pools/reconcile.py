"""Bringing one host to its targets: count under the host lock, plan, and apply. `top-up` and `rebalance` do this."""

from msgspec.structs import replace

from fleetctl.inventory.pool import Pool
from fleetctl.plan.pools import Goal, Plan, plan
from fleetctl.plan.revisions import history_of
from fleetctl.pools.apply import apply_moves, report_moves
from fleetctl.pools.host import HostPools
from fleetctl.pools.overlap import check_loaded_files
from fleetctl.pools.waking import note_woken
from fleetctl.remote.client import AgentClient
from fleetctl.remote.prepare import WHOLE_SETUP_S

_MAX_ROUNDS = 3
"""A round that waited for workers to end is followed by one that replaces them."""
_SECRET_WAIT_S = 0.5
"""How long the host lock is held while a secret store answers. After that it is released, and taken again later."""
REBALANCE_SETUP_WAIT_S = 240
"""A slow setup on one host must not make a timer skip its passes over all the others."""


async def reconcile(host: HostPools, agent: AgentClient, goal: Goal) -> None:
    session, visit = host.session, host.visit
    for _ in range(_MAX_ROUNDS):
        planned = await _plan_and_apply(host, agent, goal)
        if session.dry_run:
            report_moves(session, visit, planned.moves)
            return
        assert visit.snapshot
        applied = [move for move in planned.moves if move.action != "hold"]
        states = {worker.name: worker.state for worker in visit.snapshot.workers}
        await check_loaded_files(host, agent, goal)
        ended = [name for name in planned.awaited if states.get(name) != "stopping"]
        if not ended and not any(move.action == "stop" for move in applied):
            break
        # A worker whose leftovers were ended is now to be replaced. Any other move is tried once in a pass.
        tried = {move.worker for move in applied if move.worker and move.intent not in ("vacate", "stop")}
        goal = replace(goal, tried=goal.tried | tried)
    report_moves(session, visit, [move for move in planned.moves if move.action == "hold" and move.worker not in ended])


async def _plan_and_apply(host: HostPools, agent: AgentClient, goal: Goal) -> Plan:
    """Secrets, files and setups are needed only by pools that have something to start, so the plan comes first.

    Whatever is slow then happens without the lock, and the host is counted again afterwards.
    """
    session, visit = host.session, host.visit
    setup_wait_s = REBALANCE_SETUP_WAIT_S if goal.rebalance else WHOLE_SETUP_S
    while True:
        async with agent.lock(not session.dry_run) as lock:
            have_secrets, pools = True, []
            host.notice_overwrites(lock.snapshot)
            while not host.unchosen():
                planned = plan(host.pools(), visit.host, lock.snapshot, host.refine(goal))
                pools = _pools_that_start(host, planned)
                if not goal.rollout and await host.learns_of_rejection(pools):
                    continue
                secret_names = [name for pool in pools for name in pool.secrets]
                have_secrets = await session.secrets.ready(secret_names, None if session.dry_run else _SECRET_WAIT_S)
                if not have_secrets or not (blocked := await host.missing_secrets(pools)):
                    break
                goal = replace(goal, blocked={**goal.blocked, **blocked})
            unchosen = not host.is_as_planned()
            unprepared = [pool for pool in pools if not host.is_prepared(pool.name)]
            if have_secrets and not unchosen and not unprepared:
                if not session.dry_run:
                    moves = [move for move in planned.moves if move.action != "hold"]
                    note_woken(session, visit, moves, goal)
                    await apply_moves(host, lock, moves, planned.awaited, goal)
                return planned
        if unchosen:
            await host.choose_revisions(agent)
        elif have_secrets:
            for pool in unprepared:
                await host.prepare(agent, pool.name, setup_wait_s)
        else:
            await session.secrets.ready(secret_names, None)


def _pools_that_start(host: HostPools, planned: Plan) -> list[Pool]:
    names = {move.pool for move in planned.moves if move.action == "start"}
    return [pool for pool in host.pools() if pool.name in names]


async def remove_rejected_files(host: HostPools, agent: AgentClient, goal: Goal) -> None:
    """Finish putting back files that an interrupted rollout left, before a keeper's next restart loads them."""
    snapshot = host.visit.snapshot
    assert snapshot
    for pool in goal.pools or host.session.pools:
        installed = history_of(snapshot, pool).installed
        in_use = any(w.pool == pool and w.revision == installed and w.running for w in snapshot.workers)
        if installed in host.avoided(pool) and host.goes_back(pool) and not in_use:
            await host.put_files_back(agent, pool)
