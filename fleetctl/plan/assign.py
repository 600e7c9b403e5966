"""Which jobs' waiting tasks start on one host's free GPUs."""

import heapq
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.inventory.job import Job
from fleetctl.model import Host, ObservedTask, Snapshot
from fleetctl.plan.placement import Placement, Placements, find_placements

MAX_STARTS = 1000
"""For one job on one host at a time."""


class Demand(Struct, frozen=True):
    """A job's waiting tasks."""

    label: str
    job: Job
    waiting: int
    offers_elsewhere: Mapping[str, Sequence[float]] = {}
    """By host, the loads of the free placements that other hosts are about to fill with these tasks."""


class Assignment(Struct, frozen=True):
    found: Placements
    chosen: list[Placement]
    """The free placements that get a task. The rest are left, since less used GPUs on other hosts take the tasks."""


def assign(
    demands: Sequence[Demand], host: Host, snapshot: Snapshot, vram_by_pool: dict[str, int | None]
) -> list[Assignment]:
    """An assignment for each demand. Earlier jobs choose first, and later ones get the GPUs that remain."""
    assignments = []
    for demand in demands:
        found = find_placements(demand.job, demand.label, host, snapshot, vram_by_pool, min(demand.waiting, MAX_STARTS))
        chosen = found.free[: _share(demand, host.name, [placement.load for placement in found.free])]
        assignments.append(Assignment(found, chosen))
        snapshot = replace(snapshot, tasks=(*snapshot.tasks, *(_as_started(demand, placement) for placement in chosen)))
    return assignments


def _share(demand: Demand, host: str, loads: Sequence[float]) -> int:
    """How many of this host's placements are among the least used of all that the waiting tasks can fill."""
    if not loads or demand.waiting >= len(loads) + sum(map(len, demand.offers_elsewhere.values())):
        return len(loads)
    offers = ((load, name) for name, found in {**demand.offers_elsewhere, host: loads}.items() for load in found)
    return sum(name == host for _, name in heapq.nsmallest(demand.waiting, offers))


def _as_started(demand: Demand, placement: Placement) -> ObservedTask:
    """The task as the host will report it once it has started."""
    return ObservedTask(
        name=demand.label,
        pool=demand.label,
        key="planned",
        state="starting",
        gpus=placement.gpus,
        vram_mib=demand.job.vram_mib,
        shares_mib=placement.shares_mib,
    )
