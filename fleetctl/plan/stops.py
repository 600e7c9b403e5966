"""The steps of a person's `stop`."""

from collections.abc import Collection, Iterable

from fleetctl.model import Seen
from fleetctl.plan.pools import Move


def protected(worker: Seen, named: Collection[str], adopted: bool) -> Move | None:
    """We did not start an adopted worker, so it takes its exact name, or --adopted, to signal it."""
    if not (worker.adopted and worker.running) or adopted or worker.name in named:
        return None
    reason = "it is adopted: give its exact name, or add --adopted"
    return Move(action="hold", pool=worker.pool, worker=worker.name, gpus=worker.gpus, reason=reason)


def plan_stop(chosen: Iterable[Seen], pools: Collection[str], named: Collection[str], adopted: bool) -> list[Move]:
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
                    reason="asked for" if worker.running else f"asked for; it was {worker.state}",
                    # Nothing will ever replace a worker whose pool is gone, so its name is freed.
                    intent="stop" if worker.pool in pools else "retire",
                )
            )
    return moves
