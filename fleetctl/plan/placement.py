"""Find where a job's tasks can start on a host, least used GPUs first, and why the other GPUs cannot take one."""

import collections
import math
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.inventory.gpu_names import covers, short_name
from fleetctl.inventory.job import FREE_BELOW_MIB, Job
from fleetctl.model import Host, ObservedGpu, ObservedTask, Occupant, Snapshot
from fleetctl.plan import reasons
from fleetctl.plan.reasons import Obstacle, SimpleObstacle
from fleetctl.plan.room import Room, unusable

_SMALLEST_SHARE_MIB = 1024
"""A GPU with less room than this is left out of a group, because a CUDA context would take most of it."""


class Placement(Struct, frozen=True):
    """The GPUs on which one task can start. A lower `load` means that they are less used."""

    gpus: tuple[int, ...]
    load: float
    shares_mib: tuple[int, ...] = ()
    """When `vram` is spread over a group of small GPUs, the amount on each."""


class Placements(Struct, frozen=True):
    free: list[Placement]
    obstacles: dict[int | None, Obstacle]
    """Keyed by GPU index. The key None stands for the whole host."""


class Allowance(Struct, frozen=True):
    """What the queue leaves to one job on one host."""

    barred: Mapping[int | None, Obstacle] = {}
    """The GPUs that it may not use. The key None stands for the host's places for tasks with no GPU."""
    new_gpus: float = math.inf
    """How many GPUs it may take besides those that are `counted` against `max_gpus` already."""
    counted: frozenset[int] = frozenset()
    max_gpus: int = 0


_NO_LIMITS = Allowance()


class _Placer:
    def __init__(self, job: Job, label: str, host: Host, snapshot: Snapshot, room: Room) -> None:
        self.barred: dict[int | None, Obstacle] = {}
        self.job = job
        self.label = label
        self.room = room
        self.gpus = {
            gpu.index: gpu
            for gpu in snapshot.gpus or ()
            if all(allowed is None or gpu.index in allowed for allowed in (host.gpus, job.gpus))
        }
        self.own = collections.Counter(
            index for task in snapshot.tasks if task.pool == label and task.holds_gpus for index in task.gpus
        )

    def load(self, index: int) -> float:
        """Score a GPU by its utilisation plus the percentage of its memory that is used or promised."""
        gpu, spare = self.gpus[index], self.room.spare_mib(index)
        memory = 100 * (1 - spare / gpu.total_mib) if spare is not None and gpu.total_mib else 0
        return (gpu.util or 0) + memory + 100 * self.room.loading(index)

    def hard_obstacle(self, gpu: ObservedGpu) -> Obstacle | None:
        """Return what keeps a task off this GPU even if the job allows sharing."""
        if self.job.models and gpu.name and not any(covers(key, gpu.name, gpu.total_mib) for key in self.job.models):
            return reasons.OtherModel(short_name(gpu.name))
        if self.job.per_gpu is not None and self.own[gpu.index] >= self.job.per_gpu:
            return reasons.RunsThisJob(self.own[gpu.index])
        if gpu.used_mib is None and not unusable(gpu):
            return SimpleObstacle.MEMORY_UNREADABLE_FOR_TASK
        return unusable(gpu) or self.room.obstacle(gpu.index, None, None) or self.barred.get(gpu.index)

    def _is_own(self, occupant: Occupant) -> bool:
        return isinstance(occupant, ObservedTask) and occupant.pool == self.label

    def why_busy(self, gpu: ObservedGpu) -> Obstacle | None:
        """Return why this GPU is not free. A job with `when_busy: share` may use it anyway."""
        job, room = self.job, self.room
        # A task of this job that was given another GPU is not in `own`, so it counts as somebody else's.
        others = [w.name for w in room.holders(gpu.index) if not self._is_own(w) or gpu.index not in w.gpus]
        if not job.vram_mib and others:
            return reasons.TakenBy(tuple(others))
        limit = job.free_below_mib if job.free_below_mib is not None or job.vram_mib or gpu.shared else FREE_BELOW_MIB
        held = room.others_mib(gpu.index)
        if limit is not None and held is not None and held > limit:
            return reasons.UsedByOthers(held, limit)
        spare = room.spare_mib(gpu.index) or 0
        if job.vram_mib and spare < job.vram_mib:
            return reasons.NoRoomForTask(job.vram_mib, spare)
        return None

    def next_placement(self) -> Placement | None:
        size = self.job.gpus_for_a_task
        open_gpus = sorted(
            (i for i, gpu in self.gpus.items() if not self.hard_obstacle(gpu)), key=lambda i: (self.load(i), i)
        )
        free = [index for index in open_gpus if not self.why_busy(self.gpus[index])]
        share = self.job.when_busy == "share"
        if len(free) >= size and (self.job.vram_mib or not share):
            return self._placement(free[:size])
        if self.job.group_gpus and (group := self._group(open_gpus)):
            return group
        return self._placement(open_gpus[:size]) if share and len(open_gpus) >= size else None

    def _placement(self, indices: list[int], shares: tuple[int, ...] = ()) -> Placement:
        return Placement(self.job.gpus or tuple(sorted(indices)), sum(map(self.load, indices)) / len(indices), shares)

    def _group(self, indices: list[int]) -> Placement | None:
        """Choose the fewest GPUs whose spare memory adds up to the job's `vram`."""
        need, limit = self.job.vram_mib or 0, self.job.free_below_mib
        allowed = (index for index in indices if limit is None or (self.room.others_mib(index) or 0) <= limit)
        spare = {index: self.room.spare_mib(index) or 0 for index in allowed}
        group: list[int] = []
        for index in sorted((i for i in spare if spare[i] >= _SMALLEST_SHARE_MIB), key=lambda i: (-spare[i], i)):
            group.append(index)
            if (total := sum(spare[member] for member in group)) >= need:
                return self._placement(
                    group, tuple(math.ceil(need * spare[member] / total) for member in sorted(group))
                )
        return None


def find_placements(
    job: Job,
    label: str,
    host: Host,
    snapshot: Snapshot,
    vram_by_pool: dict[str, int | None],
    most: int,
    allowance: Allowance = _NO_LIMITS,
) -> Placements:
    """Find room for up to `most` more tasks of the job whose tasks carry `label`."""
    if snapshot.drained:
        return Placements([], {None: SimpleObstacle.HOST_DRAINED})
    if snapshot.release_hold is not None:
        return Placements([], {None: SimpleObstacle.RELEASING})
    if snapshot.tuning:
        return Placements([], {None: SimpleObstacle.TUNING})
    if job.gpu_count == 0:
        return _without_gpus(job, snapshot, most, allowance)
    if job.per_host is not None:
        places = job.per_host - sum(task.pool == label and task.holds_gpus for task in snapshot.tasks)
        if places <= 0:
            return Placements([], {None: reasons.AtPerHost(job.per_host)})
        most = min(most, places)
    if snapshot.gpus is None:
        problem = snapshot.gpus_problem
        return Placements([], {None: reasons.DriverProblem(problem) if problem else SimpleObstacle.GPUS_UNREADABLE})
    placer, free = _Placer(job, label, host, snapshot, Room(snapshot, vram_by_pool)), list[Placement]()
    placer.barred, taken = dict(allowance.barred), set[int]()
    while len(free) < most and (placement := placer.next_placement()):
        if len((taken | set(placement.gpus)) - allowance.counted) > allowance.new_gpus:
            uncounted = (i for i in placer.gpus.keys() - allowance.counted - taken if i not in placer.barred)
            placer.barred |= dict.fromkeys(list(uncounted), reasons.AtMaxGpus(allowance.max_gpus))
            continue
        taken.update(placement.gpus)
        free.append(placement)
        for position, index in enumerate(placement.gpus):
            placer.room.take(index, placement.shares_mib[position] if placement.shares_mib else job.vram_mib)
            placer.own[index] += 1
    checked = ((index, placer.hard_obstacle(gpu) or placer.why_busy(gpu)) for index, gpu in placer.gpus.items())
    obstacles: dict[int | None, Obstacle] = {index: why for index, why in checked if why and index not in taken}
    if len(placer.gpus) < job.gpus_for_a_task:
        obstacles = {None: reasons.TooFewGpus(job.gpus_for_a_task, len(placer.gpus), job.gpus or ())}
    return Placements(free, obstacles)


def _without_gpus(job: Job, snapshot: Snapshot, most: int, allowance: Allowance) -> Placements:
    """The tasks of all jobs that use no GPU share a host's places."""
    limit, running = job.per_host or 1, sum(task.holds_gpus and not task.gpus for task in snapshot.tasks)
    if running >= limit or None in allowance.barred:
        return Placements([], {None: reasons.AtPerHost(limit) if running >= limit else allowance.barred[None]})
    return Placements([Placement((), load) for load in range(running, min(limit, running + most))], {})


def placements_if_empty(job: Job, host: Host, snapshot: Snapshot, most: int = 1) -> Placements:
    """Find the placements that the host would have if nothing ran on it. If there are none, waiting cannot help."""
    gpus = snapshot.gpus and tuple(
        replace(gpu, used_mib=gpu.total_mib and 0, free_mib=gpu.total_mib, util=0, processes=0) for gpu in snapshot.gpus
    )
    return find_placements(
        job, "", host, replace(snapshot, gpus=gpus, workers=(), tasks=(), tuning=None, release_hold=None), {}, most
    )


def describe_obstacles(obstacles: Mapping[int | None, Obstacle]) -> list[str]:
    """Describe the obstacles for a person to read. GPUs with the same description share a line."""
    gpus: dict[str, list[str]] = {str(obstacle): [] for obstacle in obstacles.values()}
    for index, obstacle in obstacles.items():
        if index is not None:
            gpus[str(obstacle)].append(str(index))
    return [f"GPU {','.join(indices)}: {reason}" if indices else reason for reason, indices in gpus.items()]
