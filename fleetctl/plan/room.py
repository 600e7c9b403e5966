"""How much room a host's GPUs have, allowing for memory that is promised to workers but not yet in use."""

import math
from collections.abc import Mapping

from fleetctl.model import ObservedGpu, ObservedTask, Occupant, Snapshot
from fleetctl.plan import reasons
from fleetctl.plan.reasons import Obstacle, SimpleObstacle

LOADING_S = 300.0
"""How long a new worker is assumed to be loading.

If its memory cannot be measured, all of its `vram` stays reserved for this long.
"""


def unusable(gpu: ObservedGpu) -> Obstacle | None:
    """Return why nothing at all can run on this GPU, or None if it is usable."""
    if gpu.denied:
        return SimpleObstacle.DENIED
    if gpu.fault or not gpu.name:
        return reasons.Faulty(gpu.fault)
    return {"mig": SimpleObstacle.MIG, "prohibited": SimpleObstacle.PROHIBITED}.get(gpu.mode)


class Room:
    """Tracks the memory of each GPU during one plan, so that what one pool takes is not offered to the next."""

    def __init__(self, snapshot: Snapshot, vram_by_pool: Mapping[str, int | None]) -> None:
        self._gpus = {gpu.index: gpu for gpu in snapshot.gpus or ()}
        self._ours: dict[int, list[Occupant]] = {index: [] for index in self._gpus}
        """By the GPU that each was given. Its memory stays promised there, even if it uses another."""
        self._users: dict[int, list[Occupant]] = {index: [] for index in self._gpus}
        """By the GPU that each really uses."""
        self._planned: dict[int, list[int]] = {index: [] for index in self._gpus}
        self._vram_by_pool = vram_by_pool
        for occupant in (*snapshot.workers, *snapshot.tasks):
            if occupant.holds_gpus and not occupant.stranded:
                for index in self._gpus.keys() & occupant.gpus:
                    self._ours[index].append(occupant)
                for index in self._gpus.keys() & occupant.actual_gpus:
                    self._users[index].append(occupant)

    def _vram(self, occupant: Occupant, index: int) -> int:
        """The memory that was promised to this worker or task on one GPU."""
        if not isinstance(occupant, ObservedTask):
            return self._vram_by_pool.get(occupant.pool or "") or occupant.vram_mib or 0
        if len(occupant.shares_mib) == len(occupant.gpus) and index in occupant.gpus:
            return occupant.shares_mib[occupant.gpus.index(index)]
        return occupant.vram_mib or 0

    def _is_loading(self, occupant: Occupant) -> bool:
        """Whether it may still take more memory.

        One that is stopping counts too, because its keeper may be cleaning up after a crash and about to restart it.
        """
        if occupant.leftovers:
            return False
        return occupant.state != "running" or occupant.pid is None or (occupant.age_s or 0) < LOADING_S

    def _pending(self, occupant: Occupant, index: int) -> int:
        """The part of its promised memory that it has not taken yet."""
        vram = self._vram(occupant, index)
        if isinstance(occupant, ObservedTask) and not vram:
            # A task without `vram` was given an empty GPU. Until its use shows, assume that it needs all of it.
            return (self._gpus[index].total_mib or 0) if self._is_loading(occupant) and not occupant.used_mib else 0
        if occupant.used_mib is not None:
            return max(0, vram - occupant.used_mib)
        return vram if self._is_loading(occupant) else 0

    def holders(self, index: int) -> list[Occupant]:
        return self._ours[index] + [occupant for occupant in self._users[index] if index not in occupant.gpus]

    def loading(self, index: int) -> int:
        """Count the workers and tasks that were given this GPU but do not show in its readings yet."""
        return len(self._planned[index]) + sum(self._is_loading(w) and not w.used_mib for w in self._ours[index])

    def running(self, index: int) -> int:
        return sum(occupant.running for occupant in self._users[index])

    def spare_mib(self, index: int) -> int | None:
        """The memory that is neither used nor promised, or None if the GPU's memory cannot be read."""
        gpu, ours = self._gpus[index], self._ours[index]
        if gpu.free_mib is None or gpu.total_mib is None:
            return None
        pending, promised = (sum(size(occupant, index) for occupant in ours) for size in (self._pending, self._vram))
        spare = min(gpu.free_mib - pending, gpu.total_mib - promised)
        return max(0, spare - sum(self._planned[index]))

    def others_mib(self, index: int) -> int | None:
        """The memory used by processes that are not ours, or None if it cannot be separated from ours."""
        used = self._gpus[index].used_mib
        alive = [occupant for occupant in self._users[index] if occupant.pid or occupant.leftovers]
        shares = [
            self._vram(occupant, index) or None if occupant.used_mib is None else occupant.used_mib
            for occupant in alive
        ]
        if used is None or None in shares:
            return None
        return max(0, used - sum(filter(None, shares)))

    def obstacle(self, index: int, vram_mib: int | None, free_below_mib: int | None) -> Obstacle | None:
        """Return what keeps one more worker off this GPU, or None if it fits."""
        gpu = self._gpus[index]
        if shells := [o.name for o in self._ours[index] if isinstance(o, ObservedTask) and o.shares_nothing]:
            return reasons.TakenBy(tuple(shells))
        if gpu.mode == "exclusive" and (gpu.processes or self._ours[index] or self._planned[index]):
            return SimpleObstacle.EXCLUSIVE_AND_TAKEN
        if gpu.used_mib is None and (vram_mib or free_below_mib is not None):
            return SimpleObstacle.MEMORY_UNREADABLE_FOR_WORKER
        others = self.others_mib(index)
        if free_below_mib is not None and others is not None and others > free_below_mib:
            return reasons.AboveFreeBelow(others, free_below_mib)
        spare = self.spare_mib(index) or 0
        if vram_mib and spare < vram_mib:
            return reasons.NoRoomForWorker(vram_mib, spare)
        return None

    def fits(self, index: int, vram_mib: int | None, free_below_mib: int | None) -> float:
        """Count how many more workers this GPU has room for."""
        if self.obstacle(index, vram_mib, free_below_mib):
            return 0
        return (self.spare_mib(index) or 0) // vram_mib if vram_mib else math.inf

    def take(self, index: int, vram_mib: int | None) -> None:
        """Reserve memory for a worker or task that the plan will start."""
        self._planned[index].append(vram_mib or 0)
