"""Which jobs' waiting tasks start on one host's free GPUs.

Jobs choose in their order. One that finds no room has GPUs held for it, on the host where the fewest tasks are in its
way. Later jobs cannot add to those tasks, so their number only falls, and no stream of small tasks starves a large one.
"""

import collections
import heapq
import math
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.inventory.job import Job
from fleetctl.model import Host, ObservedTask, Snapshot
from fleetctl.plan import reasons
from fleetctl.plan.placement import Allowance, Placement, Placements, find_placements
from fleetctl.plan.reasons import Obstacle

MAX_STARTS = 1000
"""For one job on one host at a time."""
_LOAD_OF_A_TASK = 1000
"""More than any GPU's own load, so that the GPUs with the fewest tasks are the ones to wait for."""

Card = tuple[str, int]
"""A host's name and a GPU's index."""


class Prospect(Struct, frozen=True):
    """Where a job's next task could start on one host, once other jobs' tasks have ended."""

    in_the_way: int
    """The number of tasks there."""
    placement: Placement


class Demand(Struct, frozen=True):
    """A job's waiting tasks."""

    label: str
    job: Job
    waiting: int
    offers: Mapping[str, Sequence[float]] = {}
    """By host, the loads of the free placements that other hosts are about to fill with these tasks."""
    prospects: Mapping[str, Prospect] = {}
    """Those on the other hosts."""
    runs_here: bool = True
    """If it does not, it only keeps its part of `max_gpus` from later jobs."""


class Limits(Struct, frozen=True):
    max_gpus: int | None = None
    held: frozenset[Card] = frozenset()
    """The GPUs that count against `max_gpus` now."""
    spared: frozenset[Card] = frozenset()
    """The GPUs that are left free for someone else."""


class Assignment(Struct, frozen=True):
    found: Placements
    chosen: list[Placement]
    """The free placements that get a task. The rest are left, since less used GPUs on other hosts take the tasks."""
    prospect: Prospect | None = None


_NO_LIMITS = Limits()


def assign(
    demands: Sequence[Demand],
    host: Host,
    snapshot: Snapshot,
    vram_by_pool: dict[str, int | None],
    limits: Limits = _NO_LIMITS,
) -> list[Assignment]:
    """An assignment for each demand. Earlier jobs choose first, and later ones get the GPUs that remain."""
    turn = _Turn(host, snapshot, vram_by_pool, limits)
    needs = [demand.job.needs for demand in demands]
    # Jobs with equal needs cannot overtake one another, unless they gather hosts, which each process does by itself.
    return [
        turn.take(demand, any(n != needs[i] or (demand.job.nodes or 1) > 1 for n in needs[i + 1 :]))
        for i, demand in enumerate(demands)
    ]


def fits_under(job: Job, max_gpus: int | None) -> bool:
    return max_gpus is None or job.gpus_for_a_task * (job.nodes or 1) <= max_gpus


class _Turn:
    """One host's GPUs, as each job in turn leaves them to the next."""

    def __init__(self, host: Host, snapshot: Snapshot, vram_by_pool: dict[str, int | None], limits: Limits) -> None:
        self._host = host
        self._snapshot = snapshot
        self._vram_by_pool = vram_by_pool
        self._limits = limits
        self._counted = set(limits.held)
        self._promised = set[Card]()
        """The part of `max_gpus` that earlier jobs wait for."""
        self._holders: dict[int | None, Demand] = {}

    def take(self, demand: Demand, can_be_overtaken: bool) -> Assignment:
        job, name, nodes = demand.job, self._host.name, demand.job.nodes or 1
        if not fits_under(job, self._limits.max_gpus):
            return Assignment(Placements([], {None: reasons.AtMaxGpus(self._limits.max_gpus or 0)}), [])
        found = self._find(demand) if demand.runs_here else Placements([], {})
        chosen = found.free[: _share(demand, name, [placement.load for placement in found.free])]
        for placement in chosen:
            self._occupy(demand, placement)
            self._counted.update((name, index) for index in placement.gpus)
        left = demand.waiting * nodes - len(chosen)
        # The prospects of a task on several hosts are also for other processes, whose jobs may come at any time.
        if not left or not (can_be_overtaken or self._limits.max_gpus or nodes > 1):
            return Assignment(found, chosen)
        is_placed = bool(chosen) and nodes > 1
        prospect = Prospect(0, chosen[0]) if is_placed else self._prospect(demand) if demand.runs_here else None
        prospects = {other: found for other, found in demand.prospects.items() if other != name}
        prospects |= {name: prospect} if prospect else {}
        best = heapq.nsmallest(nodes, prospects, key=lambda other: (prospects[other].in_the_way, other))
        if len(best) == nodes:
            self._promised.update((other, index) for other in best for index in prospects[other].placement.gpus)
            served_elsewhere = _offered(demand, name) >= left if nodes == 1 else _offered(demand, name) >= nodes
            if prospect and name in best and not (is_placed or served_elsewhere):
                self._holders |= dict.fromkeys(prospect.placement.gpus or (None,), demand)
                self._occupy(demand, prospect.placement)
        return Assignment(found, chosen, prospect)

    def _barred(self, job: Job) -> dict[int | None, Obstacle]:
        """A GPU that is held for a task with `vram` may still take others that fit beside it."""
        barred: dict[int | None, Obstacle] = {
            index: reasons.HeldFor(holder.label)
            for index, holder in self._holders.items()
            if not (job.vram_mib and holder.job.vram_mib) or job.when_busy == "share"
        }
        return barred | {index: reasons.HeldFor(None) for name, index in self._limits.spared if name == self._host.name}

    def _find(self, demand: Demand) -> Placements:
        job, max_gpus, nodes = demand.job, self._limits.max_gpus, demand.job.nodes or 1
        new_gpus = math.inf if max_gpus is None else max(0, max_gpus - len(self._counted | self._promised)) // nodes
        counted = frozenset(index for name, index in self._counted if name == self._host.name)
        allowance = Allowance(self._barred(job), new_gpus, counted, max_gpus or 0)
        most = 1 if nodes > 1 else min(demand.waiting, MAX_STARTS)
        return find_placements(job, demand.label, self._host, self._snapshot, self._vram_by_pool, most, allowance)

    def _prospect(self, demand: Demand) -> Prospect | None:
        """Workers, terminals and other people's programs may stay for ever, so nothing is held beside them."""
        ending = [t for t in self._snapshot.tasks if t.holds_gpus and t.owner and t.pool != demand.label]
        after = without_tasks(self._snapshot, ending)
        allowance = Allowance(self._barred(demand.job))
        free = find_placements(demand.job, demand.label, self._host, after, self._vram_by_pool, 1, allowance).free
        if not free:
            return None
        gpus = free[0].gpus
        return Prospect(sum(len(set(gpus) & set(t.gpus)) if gpus else not t.gpus for t in ending), free[0])

    def _occupy(self, demand: Demand, placement: Placement) -> None:
        """Add the task as the host will report it once it has started. With no owner, it is not expected to end."""
        task = ObservedTask(
            name=demand.label,
            pool=demand.label,
            key="planned",
            state="starting",
            gpus=placement.gpus,
            vram_mib=demand.job.vram_mib,
            shares_mib=placement.shares_mib,
        )
        self._snapshot = replace(self._snapshot, tasks=(*self._snapshot.tasks, task))


def _offered(demand: Demand, host: str) -> int:
    return sum(len(loads) for name, loads in demand.offers.items() if name != host)


def _share(demand: Demand, host: str, loads: Sequence[float]) -> int:
    """How many of this host's placements are among the least used of all that the waiting tasks can fill."""
    nodes, offered = demand.job.nodes or 1, len(loads) + _offered(demand, host)
    wanted = min(demand.waiting, offered // nodes) * nodes
    if not loads or wanted == offered:
        return len(loads)
    offers = ((load, name) for name, found in {**demand.offers, host: loads}.items() for load in found)
    return sum(name == host for _, name in heapq.nsmallest(wanted, offers))


def without_tasks(snapshot: Snapshot, ending: Sequence[ObservedTask]) -> Snapshot:
    """The host once these tasks have ended. A task whose memory is unknown is taken to use all that is in use."""
    tasks, freed = collections.Counter[int](), collections.defaultdict[int, float](float)
    for task in ending:
        for index in task.actual_gpus:
            tasks[index] += 1
            freed[index] += math.inf if task.used_mib is None else task.used_mib
    gpus = []
    for gpu in snapshot.gpus or ():
        if tasks[gpu.index] and gpu.used_mib is not None and gpu.free_mib is not None:
            mib, load = int(min(gpu.used_mib, freed[gpu.index])), _LOAD_OF_A_TASK * tasks[gpu.index]
            gpu = replace(gpu, used_mib=gpu.used_mib - mib, free_mib=gpu.free_mib + mib, util=load, processes=0)
        gpus.append(gpu)
    keys = {task.key for task in ending}
    staying = tuple(task for task in snapshot.tasks if task.key not in keys)
    return replace(snapshot, gpus=snapshot.gpus and tuple(gpus), tasks=staying)
