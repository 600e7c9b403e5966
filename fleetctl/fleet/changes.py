"""Changing one host: count under its lock, plan, apply, and say how each step went."""

from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.errors import FleetError
from fleetctl.fleet.engine import Pass, Visit
from fleetctl.fleet.orders import SETUP_TIMEOUT_S, start_order
from fleetctl.fleet.preparing import prepare
from fleetctl.inventory.pool import Pool
from fleetctl.model import Snapshot
from fleetctl.plan import reasons
from fleetctl.plan.pools import Goal, Move, Plan, plan
from fleetctl.plan.stops import plan_stop
from fleetctl.report import Problem, Step
from fleetctl.transport.channel import Channel

_ROUNDS = 3
"""A round that waited for workers to end is followed by one that fills their places."""
_SECRET_WAIT_S = 0.5
"""How long the host lock is held for a secret store. After that it is let go, and the count is made again."""
READY_TIMEOUT_S = 600
_TIMERS_SETUP_WAIT_S = 240
"""A slow setup on one host must not make a timer skip its ticks for all the others."""
_DEFAULT_STOP_TIMEOUT_S = 30.0
_FIXES: dict[int | None, str] = {
    0: "a worker must go on running in the foreground: take out any `&` or `nohup`",
    126: "check that the script is executable",
    127: "check the command's spelling; if it needs conda or a venv, add `activate:` to the pool",
    137: "it was killed, perhaps at the container's RAM limit",
}


class _Result(Struct, frozen=True):
    ok: bool
    exit_code: int | None = None
    not_ready: bool = False
    log: tuple[str, ...] = ()
    problem: Problem | None = None


class _Applied(Struct, frozen=True):
    results: dict[str, _Result]
    snapshot: Snapshot


def _step(move: Move, ok: bool | None, remark: str = "") -> Step:
    reason = f"{move.reason}{remark}"
    return Step(action=move.action, pool=move.pool, worker=move.worker, gpus=move.gpus, reason=reason, ok=ok)


def note(run: Pass, visit: Visit, moves: Iterable[Move]) -> None:
    """Report moves that are not carried out: holds, and everything in a dry run."""
    for move in moves:
        visit.steps.append(_step(move, None if run.dry_run else move.shortfall is None))
        if move.shortfall:
            visit.complain(move.shortfall)


def _failure(move: Move, result: _Result) -> Problem:
    if result.problem:
        return replace(result.problem, worker=move.worker)
    if move.action == "stop":
        fix = "stop it again; if it stays, it may be stuck in the GPU driver, and the host needs a reboot"
        return Problem("stop_failed", "a worker has not ended", fix=fix, worker=move.worker)
    if result.not_ready:
        message = f"a worker of the pool {move.pool} did not print its `ready` line in {READY_TIMEOUT_S // 60} minutes"
        return Problem("not_ready", message, None, "compare `ready` with its log", move.worker, result.log[-8:])
    how = "ended" if result.exit_code is None else f"exited with status {result.exit_code}"
    return Problem(
        "start_failed",
        f"a worker of the pool {move.pool} {how} as soon as it started",
        fix=_FIXES.get(result.exit_code, "correct the pool or the program") + ", then run `fleetctl top-up`",
        worker=move.worker,
        log=result.log[-8:],
    )


async def apply(
    run: Pass, visit: Visit, agent: Channel, moves: Sequence[Move], awaited: Sequence[str] = (), ready: bool = False
) -> None:
    """Carry out starts and stops that were planned under the host lock, and let go of it."""
    assert visit.snapshot
    if not moves and not awaited:
        agent.tell("unlock")
        return
    starts, stops, wait_s = [], [], 60.0
    for move in moves:
        pool = run.pools.get(move.pool or "")
        if move.action == "start" and pool:
            secrets = await run.secrets.get(pool.secrets)
            extra = {"secrets": secrets, "revision": run.revisions[pool.name], "ready": pool.ready if ready else None}
            starts.append(start_order(move, pool, visit.host, visit.snapshot) | extra)
        else:
            timeout_s = pool.stop_timeout_s if pool else _DEFAULT_STOP_TIMEOUT_S
            stops.append({"name": move.worker, "intent": move.intent, "stop_timeout_s": timeout_s})
    pools = [run.pools[name] for name in {move.pool for move in moves} if name in run.pools]
    wait_s += max((p.settle_s + p.stagger_s * len(starts) + p.stop_timeout_s for p in pools), default=0)
    wait_s = max(wait_s, READY_TIMEOUT_S) if any(order["ready"] for order in starts) else wait_s
    try:
        applied = await agent.call(
            "apply", _Applied, 3 * wait_s, stops=stops, starts=starts, awaited=awaited, wait_s=wait_s
        )
    except FleetError:
        # They may have happened. The next count will tell.
        visit.steps += [_step(move, False, "; the reply was lost") for move in moves]
        raise
    visit.snapshot = applied.snapshot
    for move in moves:
        result = applied.results.get(move.worker or "", _Result(False))
        if result.problem and result.problem.code == "name_taken":
            visit.steps.append(replace(_step(move, True), action="hold", reason=result.problem.message))
            continue
        remark = "; it finished at once" if result.ok and result.exit_code == 0 else ""
        visit.steps.append(_step(move, result.ok, remark))
        if not result.ok:
            visit.complain(_failure(move, result))


async def missing_secrets(run: Pass, pools: Iterable[Pool]) -> dict[str, Problem]:
    blocked = {}
    for pool in pools:
        try:
            await run.secrets.get(pool.secrets)
        except FleetError as error:
            blocked[pool.name] = error.problem()
    return blocked


async def _plan(run: Pass, visit: Visit, agent: Channel, goal: Goal) -> Plan:
    """Count and plan, with the lock held on return. Secrets are read only for pools that have something to start."""
    snapshot = await run.observe(visit, agent, lock=not run.dry_run)
    while True:
        planned = plan(run.inventory.pools, visit.host, snapshot, goal)
        pools = [run.pools[name] for name in {move.pool for move in planned.moves if move.action == "start"} if name]
        names = [name for pool in pools for name in pool.secrets]
        if not await run.secrets.ready(names, None if run.dry_run else _SECRET_WAIT_S):
            agent.tell("unlock")
            await run.secrets.ready(names, None)
            snapshot = await run.observe(visit, agent, lock=True)
        elif blocked := await missing_secrets(run, pools):
            goal = replace(goal, blocked={**goal.blocked, **blocked})
        elif unprepared := [pool for pool in pools if pool.needs_preparing and pool.name not in visit.prepared]:
            agent.tell("unlock")
            for pool in unprepared:
                wait_s = _TIMERS_SETUP_WAIT_S if goal.rebalance else SETUP_TIMEOUT_S + 60
                await prepare(run, visit, agent, pool, wait_s)
            snapshot = await run.observe(visit, agent, lock=not run.dry_run)
        elif failed := {pool.name: problem for pool in pools if (problem := visit.prepared.get(pool.name))}:
            goal = replace(goal, blocked={**goal.blocked, **failed})
        else:
            return planned


async def fill(run: Pass, visit: Visit, agent: Channel, goal: Goal) -> None:
    """top-up and rebalance."""
    for _ in range(_ROUNDS):
        planned = await _plan(run, visit, agent, goal)
        if run.dry_run:
            note(run, visit, planned.moves)
            return
        acts = [move for move in planned.moves if move.action != "hold"]
        await apply(run, visit, agent, acts, planned.awaited, ready=goal.rollout)
        assert visit.snapshot
        states = {worker.name: worker.state for worker in visit.snapshot.workers}
        freed = [name for name in planned.awaited if states.get(name) != "stopping"]
        if not freed and not any(move.action == "stop" for move in acts):
            break
        # A vacated worker is there to be replaced. Anything else gets one try in a pass.
        tried = {move.worker for move in acts if move.worker and move.intent not in ("vacate", "stop")}
        goal = replace(goal, tried=goal.tried | tried)
    note(run, visit, [move for move in planned.moves if move.action == "hold" and move.worker not in freed])


async def stop(run: Pass, visit: Visit, agent: Channel, adopted: bool) -> None:
    snapshot = await run.observe(visit, agent, lock=not run.dry_run)
    # With --gpu, a worker whose card cannot be read may or may not be meant.
    chosen = [] if snapshot.gpus is None and run.selection.models else run.selection.workers(visit.host, snapshot)
    moves = plan_stop(chosen, run.pools, run.selection.selectors, adopted)
    for task in (task for task in run.selection.tasks(visit.host, snapshot) if task.running):
        reason = reasons.IsTask(task.pool) if task.owner else reasons.RUNS_IN_TERMINAL
        moves.append(Move.hold(task, reason))
    if not run.dry_run:
        await apply(run, visit, agent, [move for move in moves if move.action == "stop"])
    note(run, visit, [move for move in moves if run.dry_run or move.action == "hold"])


async def drain(run: Pass, visit: Visit, agent: Channel, drained: bool) -> None:
    # Under the lock, so that no pass that counted before the drain starts anything after it.
    snapshot = await run.observe(visit, agent, lock=not run.dry_run)
    if snapshot.drained == drained:
        agent.tell("unlock")
        return
    if not run.dry_run:
        await agent.do("drain", drained=drained)
        visit.snapshot = replace(snapshot, drained=drained)
    action, reason = ("drain", "nothing new starts here") if drained else ("undrain", "workers may start here again")
    visit.steps.append(
        Step(action=action, pool=None, worker=None, gpus=(), reason=reason, ok=None if run.dry_run else True)
    )
