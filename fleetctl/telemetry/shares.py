"""How a host's price divides among its GPU models and its pools, at one look."""

import collections
from collections.abc import Sequence

from fleetctl.inventory.gpu_names import short_name
from fleetctl.model import Host, ObservedWorker, Snapshot
from fleetctl.plan.slots import UNKNOWN
from fleetctl.store.ledger import Share
from fleetctl.telemetry.idle import gpu_is_idle

NO_GPU, DISK = "no GPU", "stopped disk"
"""These stand in place of a model."""


def models_of(snapshot: Snapshot) -> dict[int, str]:
    return {gpu.index: short_name(gpu.name) if gpu.name else UNKNOWN for gpu in snapshot.gpus or ()}


def model_of(worker: ObservedWorker, snapshot: Snapshot) -> str:
    """A worker without GPUs of its own counts under the host's first model."""
    models = models_of(snapshot)
    if worker.gpus or snapshot.gpus is None:
        return models.get(worker.gpus[0], UNKNOWN) if worker.gpus else UNKNOWN
    return next(iter(models.values()), NO_GPU)


def shares_of(host: Host, snapshot: Snapshot | None, before: Sequence[Share]) -> list[Share]:
    """A host that cannot be read is billed to the models and pools that it had `before`."""
    if host.billed_disk:
        return [Share(DISK, "", 1, idle_part=0)]
    if snapshot is None:
        return [Share(old.model, old.pool, old.part) for old in before if old.model != DISK] or [Share(UNKNOWN, "", 1)]
    return [*_bill(snapshot), *_pools(snapshot)]


def _bill(snapshot: Snapshot) -> list[Share]:
    if not snapshot.gpus:
        return [Share(UNKNOWN, "", 1) if snapshot.gpus is None else Share(NO_GPU, "", 1, idle_part=0)]
    occupants = (*snapshot.workers, *snapshot.tasks)
    running = collections.Counter(index for one in occupants if one.running for index in one.actual_gpus)
    models, idle = models_of(snapshot), collections.defaultdict[str, list[bool | None]](list)
    for gpu in snapshot.gpus:
        idle[models[gpu.index]].append(gpu_is_idle(gpu, running[gpu.index]))
    return [
        Share(model, "", len(found) / len(models), None if set(found) == {None} else found.count(True) / len(models))
        for model, found in idle.items()
    ]


def _pools(snapshot: Snapshot) -> list[Share]:
    """A pool bears the price of the GPUs on which it has workers, even ended ones, or else the whole host's."""
    groups = collections.defaultdict[tuple[str, str], list[ObservedWorker]](list)
    for worker in snapshot.workers:
        if worker.pool:
            groups[model_of(worker, snapshot), worker.pool].append(worker)
    shares = []
    for (model, pool), workers in groups.items():
        gpus = {index for worker in workers for index in worker.gpus}
        part = min(1, len(gpus) / len(snapshot.gpus)) if gpus and snapshot.gpus else 1
        shares.append(Share(model, pool, part, workers=sum(worker.running for worker in workers)))
    return shares
