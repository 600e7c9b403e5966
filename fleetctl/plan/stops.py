"""Plan the `stop` and `restart` commands."""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from fleetctl.inventory.pool import Pool
from fleetctl.model import Host, ObservedWorker, Snapshot
from fleetctl.plan import reasons
from fleetctl.plan.pools import Goal, Move, is_outdated, plan
from fleetctl.plan.reasons import Reason, SimpleObstacle, SimpleReason


def protected(worker: ObservedWorker, named: Collection[str], adopted: bool) -> Move | None:
    """Return a hold for an adopted worker, unless the user gave its exact name or --adopted.

    fleetctl did not start that process, so it signals it only when clearly asked to.
    """
    if not (worker.adopted and worker.running) or adopted or worker.name in named:
        return None
    return Move.hold(worker, SimpleReason.ADOPTED)


def plan_stop(
    chosen: Iterable[ObservedWorker], pools: Collection[str], named: Collection[str], adopted: bool
) -> list[Move]:
    moves = []
    for worker in chosen:
        if hold := protected(worker, named, adopted):
            moves.append(hold)
        elif worker.state != "stopped" or worker.leftovers or worker.pool not in pools:
            moves.append(
                Move(
                    action="stop",
                    pool=worker.pool,
                    worker=worker.name,
                    gpus=worker.gpus,
                    reason=SimpleReason.ASKED_FOR,
                    # Nothing will ever replace a worker whose pool is gone, so its name is freed.
                    intent="stop" if worker.pool in pools else "retire",
                )
            )
    return moves


def _without(snapshot: Snapshot, leaving: Sequence[ObservedWorker], pools: Sequence[Pool]) -> Snapshot:
    """Predict the snapshot after these workers have ended and freed their memory."""
    vram = {pool.name: pool.vram_mib for pool in pools}
    gpus = []
    for gpu in snapshot.gpus or ():
        here = [worker for worker in leaving if gpu.index in worker.gpus and (worker.pid or worker.leftovers)]
        sizes = [w.vram_mib or vram.get(w.pool or "") if w.used_mib is None else w.used_mib for w in here]
        # If a worker's memory use is unknown, assume that it accounts for all that the GPU has in use.
        freed = min(gpu.used_mib or 0, (gpu.used_mib or 0) if None in sizes else sum(filter(None, sizes)))
        if gpu.used_mib is not None and gpu.free_mib is not None:
            gpu = replace(gpu, used_mib=gpu.used_mib - freed, free_mib=gpu.free_mib + freed)
        gpus.append(replace(gpu, processes=gpu.processes and max(0, gpu.processes - len(here))))
    workers = (replace(w, state="lost", pid=None, leftovers=False) if w in leaving else w for w in snapshot.workers)
    return replace(snapshot, gpus=snapshot.gpus and tuple(gpus), workers=tuple(workers))


def plan_restart(
    pools: Sequence[Pool], host: Host, snapshot: Snapshot, goal: Goal, names: Collection[str]
) -> tuple[list[Move], list[Move], list[Move]]:
    """Return the stops, the starts that follow them, and the holds. A worker that cannot be replaced is not stopped."""
    chosen = [worker for worker in snapshot.workers if worker.name in names]
    stopped = [worker for worker in chosen if worker.state == "stopped" and worker.name not in goal.revived]
    chosen = [worker for worker in chosen if worker not in stopped]
    pools = [pool.on(host) for pool in pools]
    after = plan(pools, host, _without(snapshot, chosen, pools), goal)
    replacements = {move.replaces: move for move in after.moves if move.action == "start"}
    stops, starts, holds = [], [], [Move.hold(worker, SimpleReason.STOPPED_BY_HAND) for worker in stopped]
    for worker in chosen:
        why = SimpleReason.RESTART_OUTDATED if is_outdated(worker, goal) else SimpleReason.RESTART_ASKED_FOR
        why = SimpleReason.RESTART_PUT_BACK if worker.pool in goal.earlier else why
        if worker.name in replacements:
            starts.append(replace(replacements[worker.name], reason=SimpleReason.RESTART))
            if worker.present or worker.leftovers:
                stops.append(replace(Move.hold(worker, why), action="stop", intent="vacate"))
            continue
        slot = next((slot for slot in after.slots.get(worker.pool or "", ()) if worker.gpus == slot.gpus), None)
        hold = next(
            (move for move in after.moves if (move.action, move.pool, move.gpus) == ("hold", worker.pool, worker.gpus)),
            None,
        )
        cause: Reason
        if hold:
            cause = hold.reason.cause if isinstance(hold.reason, reasons.Held) else hold.reason
        elif slot and slot.report_note and slot.note:
            cause = slot.note
        else:
            cause = SimpleObstacle.GPUS_UNREADABLE if snapshot.gpus is None else SimpleReason.BEYOND_TARGET
        holds.append(Move.hold(worker, reasons.NotReplaceable(cause), hold.shortfall if hold else None))
    return stops, starts, holds
