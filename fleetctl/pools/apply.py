"""Sending planned starts and stops to a host, and reporting how each one went."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from fleetctl.agent.messages import Apply, LaunchSpec, StopSpec
from fleetctl.errors import FleetError
from fleetctl.plan.pools import Move
from fleetctl.remote.client import HostLock
from fleetctl.remote.launch_spec import worker_spec
from fleetctl.remote.replies import Outcome
from fleetctl.report import Problem, Step
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit

READY_TIMEOUT_S = 600
_DEFAULT_STOP_TIMEOUT_S = 30.0
_FIXES_BY_EXIT_CODE: dict[int | None, str] = {
    0: "a worker must go on running in the foreground: take out any `&` or `nohup`",
    126: "check that the script is executable",
    127: "check the command's spelling; if it needs conda or a venv, add `activate:` to the pool",
    137: "it was killed, perhaps at the container's RAM limit",
}


def _step(move: Move, ok: bool | None, remark: str = "") -> Step:
    reason = f"{move.reason}; {remark}" if remark else str(move.reason)
    return Step(action=move.action, pool=move.pool, worker=move.worker, gpus=move.gpus, reason=reason, ok=ok)


def report_moves(session: Session, visit: Visit, moves: Iterable[Move]) -> None:
    """Report moves that are not carried out: holds, and everything in a dry run."""
    for move in moves:
        visit.steps.append(_step(move, None if session.dry_run else move.shortfall is None))
        if move.shortfall:
            visit.add_problem(move.shortfall)


async def apply_moves(
    session: Session,
    visit: Visit,
    lock: HostLock,
    moves: Sequence[Move],
    awaited: Sequence[str] = (),
    await_ready: bool = False,
) -> None:
    """Carry out starts and stops that were planned under this lock. `awaited` are workers that are already stopping."""
    if not moves and not awaited:
        return
    starts = [await _start_spec(session, visit, lock, move, await_ready) for move in moves if move.action == "start"]
    stops = [_stop_spec(session, move) for move in moves if move.action == "stop"]
    pools = [session.pools[name] for name in {move.pool for move in moves} if name in session.pools]
    wait_s = 60 + max((p.settle_s + p.stagger_s * len(starts) + p.stop_timeout_s for p in pools), default=0)
    if any(spec["ready"] for spec in starts):
        wait_s = max(wait_s, READY_TIMEOUT_S)
    try:
        outcomes = await lock.apply(Apply(stops=stops, starts=starts, awaited=list(awaited), wait_s=wait_s))
    except FleetError:
        # The moves may have happened all the same. The next count will tell.
        visit.steps += [_step(move, False, "the reply was lost") for move in moves]
        raise
    for move in moves:
        _report_outcome(visit, move, outcomes.get(move.worker or "", Outcome(False)))


async def _start_spec(session: Session, visit: Visit, lock: HostLock, move: Move, await_ready: bool) -> LaunchSpec:
    pool = session.pools[move.pool or ""]
    return worker_spec(move, pool, visit.host, lock.snapshot) | {
        "secrets": await session.secrets.get(pool.secrets),
        "revision": session.pool_files.revisions[pool.name],
        "ready": pool.ready if await_ready else None,
    }


def _stop_spec(session: Session, move: Move) -> StopSpec:
    assert move.worker and move.intent
    pool = session.pools.get(move.pool or "")
    timeout_s = pool.stop_timeout_s if pool else _DEFAULT_STOP_TIMEOUT_S
    return {"name": move.worker, "intent": move.intent, "stop_timeout_s": timeout_s}


def _report_outcome(visit: Visit, move: Move, outcome: Outcome) -> None:
    if outcome.problem and outcome.problem.code == "name_taken":
        visit.steps.append(replace(_step(move, True), action="hold", reason=outcome.problem.message))
        return
    visit.steps.append(_step(move, outcome.ok, "it finished at once" if outcome.ok and outcome.exit_code == 0 else ""))
    if not outcome.ok:
        visit.add_problem(_failure(move, outcome))


def _failure(move: Move, outcome: Outcome) -> Problem:
    if outcome.problem:
        return replace(outcome.problem, worker=move.worker)
    if move.action == "stop":
        fix = "stop it again; if it stays, it may be stuck in the GPU driver, and the host needs a reboot"
        return Problem("stop_failed", "a worker has not ended", fix=fix, worker=move.worker)
    if outcome.not_ready:
        message = f"a worker of the pool {move.pool} did not print its `ready` line in {READY_TIMEOUT_S // 60} minutes"
        return Problem("not_ready", message, None, "compare `ready` with its log", move.worker, outcome.log[-8:])
    how = "ended" if outcome.exit_code is None else f"exited with status {outcome.exit_code}"
    fix = _FIXES_BY_EXIT_CODE.get(outcome.exit_code, "correct the pool or the program")
    return Problem(
        "start_failed",
        f"a worker of the pool {move.pool} {how} as soon as it started",
        fix=f"{fix}, then run `fleetctl top-up`",
        worker=move.worker,
        log=outcome.log[-8:],
    )
