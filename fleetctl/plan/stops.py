"""The steps of a person's `stop` and `restart`."""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from fleetctl.inventory.pool import Pool
from fleetctl.model import Host, ObservedWorker, Snapshot
from fleetctl.plan.pools import Goal, Move, is_outdated, plan


def protected(worker: ObservedWorker, named: Collection[str], adopted: bool) -> Move | None:
    """We did not start an adopted worker, so it takes its exact name, or --adopted, to signal it."""
    if not (worker.adopted and worker.running) or adopted or worker.name in named:
        return None
    return Move.hold(worker, "it is adopted: give its exact name, or add --adopted")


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
                    reason="asked for",
                    # Nothing will ever replace a worker whose pool is gone, so its name is freed.
                    intent="stop" if worker.pool in pools else "retire",
                )
            )
    return moves


def _without(snapshot: Snapshot, leaving: Sequence[ObservedWorker], pools: Sequence[Pool]) -> Snapshot:
    """The host as it will be once these workers have ended and given back their memory."""
    vram = {pool.name: pool.vram_mib for pool in pools}
    cards = []
    for card in snapshot.gpus or ():
        here = [worker for worker in leaving if card.index in worker.gpus and (worker.pid or worker.leftovers)]
        sizes = [w.vram_mib or vram.get(w.pool or "") if w.used_mib is None else w.used_mib for w in here]
        # A worker of unknown size is taken to be what fills the card.
        freed = min(card.used_mib or 0, (card.used_mib or 0) if None in sizes else sum(filter(None, sizes)))
        if card.used_mib is not None and card.free_mib is not None:
            card = replace(card, used_mib=card.used_mib - freed, free_mib=card.free_mib + freed)
        cards.append(replace(card, processes=card.processes and max(0, card.processes - len(here))))
    workers = (replace(w, state="lost", pid=None, leftovers=False) if w in leaving else w for w in snapshot.workers)
    return replace(snapshot, gpus=snapshot.gpus and tuple(cards), workers=tuple(workers))


def plan_restart(
    pools: Sequence[Pool], host: Host, snapshot: Snapshot, goal: Goal, names: Collection[str]
) -> tuple[list[Move], list[Move], list[Move]]:
    """Stops, the starts that will follow them, and holds. A worker that could not be replaced is not stopped."""
    chosen = [worker for worker in snapshot.workers if worker.name in names]
    after = plan(pools, host, _without(snapshot, chosen, pools), goal)
    replacements = {move.replaces: move for move in after.moves if move.action == "start"}
    stops, starts, holds = [], [], []
    for worker in chosen:
        why = "it is outdated" if is_outdated(worker, goal.revisions) else "asked for"
        if worker.name in replacements:
            starts.append(replace(replacements[worker.name], reason="restart"))
            if worker.present or worker.leftovers:
                stops.append(replace(Move.hold(worker, f"restart: {why}"), action="stop", intent="vacate"))
            continue
        slot = next((slot for slot in after.slots.get(worker.pool or "", ()) if worker.gpus == slot.gpus), None)
        hold = next(
            (move for move in after.moves if (move.action, move.pool, move.gpus) == ("hold", worker.pool, worker.gpus)),
            None,
        )
        reason = hold.reason.split("; ", 1)[-1] if hold else slot.note if slot and slot.limited else None
        reason = reason or ("the GPUs cannot be read" if snapshot.gpus is None else "it is beyond the target")
        holds.append(Move.hold(worker, f"it could not be replaced: {reason}", hold.shortfall if hold else None))
    return stops, starts, holds
