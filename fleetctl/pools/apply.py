"""Sending planned starts and stops to a host, and reporting how each one went."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from fleetctl.agent.messages import Apply, LaunchSpec, Startup, StopSpec
from fleetctl.errors import FleetError
from fleetctl.plan.pools import Goal, Move
from fleetctl.plan.revisions import proven_instead
from fleetctl.pools.host import HostPools, Unconfirmed
from fleetctl.pools.revision import Revision
from fleetctl.remote.client import HostLock
from fleetctl.remote.launch_spec import worker_spec
from fleetctl.remote.replies import Outcome
from fleetctl.report import Problem, Step
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.transport.pipes import Unreachable

READY_TIMEOUT_S = 600
_SPARE_WAIT_S = 60
_DEFAULT_STOP_TIMEOUT_S = 30.0
_TOP_UP = Goal()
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
            visit.add_problem(move.shortfall, move.pool, move.gpus)


async def apply_stops(session: Session, visit: Visit, lock: HostLock, moves: Sequence[Move]) -> None:
    """Carry out stops that were planned under this lock."""
    if moves:
        await _send(visit, lock, moves, _request(session, moves))


async def apply_moves(
    host: HostPools, lock: HostLock, moves: Sequence[Move], awaited: Sequence[str] = (), goal: Goal = _TOP_UP
) -> None:
    """Carry out starts and stops that were planned under this lock. `awaited` are workers that are already stopping."""
    if moves or awaited:
        starts = [await _start_spec(host, lock, move, goal) for move in moves if move.action == "start"]
        await _apply(host, lock, moves, goal, starts, [], awaited)


async def resume_moves(host: HostPools, lock: HostLock, goal: Goal) -> None:
    """Wait for the outcome of the moves whose reply was lost. Those that never happened are left for a new plan."""
    lost, visit = host.unconfirmed, host.visit
    assert lost
    host.unconfirmed = None
    visit.steps = [step for step in visit.steps if not any(step is other for other in lost.steps)]
    launched = {worker.name: worker.launched_at for worker in lost.snapshot.workers}
    now, moves = {worker.name: worker for worker in lock.snapshot.workers}, []
    for move in lost.moves:
        worker = now.get(move.worker or "")
        is_new = worker is not None and not worker.adopted and worker.launched_at != launched.get(worker.name)
        if move.action == "start":
            moves += [move] if is_new else []
        elif worker is None or is_new or not worker.holds_gpus:
            visit.steps.append(_step(move, True))
        elif worker.state == "stopping":
            moves.append(move)
    if moves:
        await _apply(host, lock, moves, goal, [], [_startup(host, m, goal) for m in moves if m.action == "start"], ())


async def _apply(
    host: HostPools,
    lock: HostLock,
    moves: Sequence[Move],
    goal: Goal,
    starts: list[LaunchSpec],
    resumed: list[Startup],
    awaited: Sequence[str],
) -> None:
    session, visit, catalog = host.session, host.visit, host.catalog
    revisions = {move.pool: _revision(host, move) for move in moves if move.action == "start"}
    notes = (catalog.note_for_start(lock.snapshot, revision, not goal.rollout) for revision in revisions.values())
    request = _request(session, moves)
    request.update({"starts": starts, "resumed": resumed, "awaited": list(awaited), "must_stay": goal.trial})
    request["notes"] = [host.unless_overwritten(note) for note in notes if note]
    if starts or resumed:
        # With `stagger`, their turns come after those of the workers that are already waiting to start.
        turns = (w.launched_at - lock.snapshot.clock_s for w in lock.snapshot.workers if w.present and w.launched_at)
        request["wait_s"] += max([0, *turns])
    if any(spec["ready"] for spec in (*starts, *resumed)):
        request["wait_s"] += READY_TIMEOUT_S - _SPARE_WAIT_S
    remarks = {
        pool: f"revision {catalog.current[pool].on(visit.host).name} is rejected, so it runs {revision.name}"
        for pool, revision in revisions.items()
        if pool and revision.earlier and catalog.is_rejected(pool, visit) and not goal.rollout
    }
    for pool, revision in revisions.items():
        if pool and not revision.earlier and catalog.retried.get(pool):
            remarks[pool] = f"revision {revision.name} was rejected, and is tried again"
    unproven = {
        pool: f"revision {revision.name} has never kept running here, though {good} has"
        for pool, revision in revisions.items()
        if pool and not goal.rollout and (good := proven_instead(lock.snapshot, pool, revision.name))
    }
    steps_before = len(visit.steps)
    try:
        outcomes = await _send(visit, lock, moves, request, remarks, unproven)
    except Unreachable:
        host.unconfirmed = Unconfirmed(moves, lock.snapshot, visit.steps[steps_before:])
        raise
    for move in moves:
        outcome = outcomes.get(move.worker or "", Outcome(False))
        if move.action == "start" and move.worker and not (outcome.problem and outcome.problem.code == "name_taken"):
            host.started[move.replaces or move.worker] = move.worker, outcome
            if not outcome.problem and not outcome.interrupted:
                host.unchecked.setdefault(move.pool or "", (revisions[move.pool], []))[1].append(move)


def _request(session: Session, moves: Sequence[Move]) -> Apply:
    """A request with these moves' stops, and with enough time for their starts too."""
    stops = [_stop_spec(session, move) for move in moves if move.action == "stop"]
    pools = [session.pools[name] for name in {move.pool for move in moves} if name in session.pools]
    waits = (p.settle_s + p.stagger_s * (len(moves) - len(stops)) + p.stop_timeout_s for p in pools)
    wait_s = _SPARE_WAIT_S + max(waits, default=0)
    return Apply(stops=stops, starts=[], resumed=[], awaited=[], wait_s=wait_s, must_stay=False, notes=[])


async def _send(
    visit: Visit,
    lock: HostLock,
    moves: Sequence[Move],
    request: Apply,
    remarks: Mapping[str, str] | None = None,
    if_finished: Mapping[str, str] | None = None,
) -> dict[str, Outcome]:
    """The remarks are by pool: for each of its starts, and for those that finish at once."""
    try:
        outcomes = await lock.apply(request)
    except FleetError:
        # The moves may have happened all the same, so their result is unknown until the next count.
        visit.steps += [_step(move, None, "the reply was lost") for move in moves]
        raise
    for move in moves:
        remark = (remarks or {}).get(move.pool or "", "") if move.action == "start" else ""
        outcome = outcomes.get(move.worker or "", Outcome(False))
        _report_outcome(visit, move, outcome, remark, (if_finished or {}).get(move.pool or ""), request["must_stay"])
    return outcomes


def _revision(host: HostPools, move: Move) -> Revision:
    """The revision that a start was planned with. Another host may have shown a rejection since, but it is too late."""
    return host.planned[move.pool or ""]


def _startup(host: HostPools, move: Move, goal: Goal) -> Startup:
    pool = _revision(host, move).pool
    ready = pool.ready if goal.rollout else None
    return {"name": move.worker or "", "pool": pool.name, "ready": ready, "settle_s": pool.settle_s}


async def _start_spec(host: HostPools, lock: HostLock, move: Move, goal: Goal) -> LaunchSpec:
    revision, stamp = _revision(host, move), host.session.secret_changes.stamp
    spec = worker_spec(move, revision.pool, host.visit.host, lock.snapshot)
    return spec | {
        "secrets": await host.session.secrets.get(revision.pool.secrets),
        "revision": revision.name,
        "ready": _startup(host, move, goal)["ready"],
        "extra": spec["extra"] | ({"secret_stamp": stamp} if stamp and revision.pool.secrets else {}),
    }


def _stop_spec(session: Session, move: Move) -> StopSpec:
    assert move.worker and move.intent
    pool = session.pools.get(move.pool or "")
    timeout_s = pool.stop_timeout_s if pool else _DEFAULT_STOP_TIMEOUT_S
    return {"name": move.worker, "intent": move.intent, "stop_timeout_s": timeout_s}


def _report_outcome(
    visit: Visit, move: Move, outcome: Outcome, remark: str, if_finished: str | None, trial: bool
) -> None:
    if outcome.problem and outcome.problem.code == "name_taken":
        visit.steps.append(replace(_step(move, True), action="hold", reason=outcome.problem.message))
        return
    remarks = [remark, *(["it finished at once", if_finished] if outcome.ok and outcome.exit_code == 0 else [])]
    remarks.append("another command has stopped it since" if outcome.interrupted else "")
    visit.steps.append(_step(move, outcome.ok, "; ".join(filter(None, remarks))))
    if not outcome.ok:
        visit.add_problem(_failure(move, outcome, trial), move.pool, move.gpus)


def _failure(move: Move, outcome: Outcome, trial: bool) -> Problem:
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
        fix=f"{fix}, then run `fleetctl {'restart --outdated' if trial else 'top-up'}`",
        worker=move.worker,
        log=outcome.log[-8:],
    )
