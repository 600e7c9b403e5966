"""The room on a host's GPUs, counting the memory that workers have been promised and have not taken yet."""

import math
from collections.abc import Mapping

from fleetctl.model import ObservedGpu, ObservedTask, Occupant, Snapshot
from fleetctl.plan import reasons
from fleetctl.plan.reasons import Obstacle, SimpleObstacle

LOADING_S = 300.0
"""Where a worker's use cannot be measured, all of its `vram` is taken to be still to come for this long."""


def unusable(gpu: ObservedGpu) -> Obstacle | None:
    """Why a GPU gets no workers at all."""
    if gpu.fault or not gpu.name:
        return reasons.Faulty(gpu.fault)
    return {"mig": SimpleObstacle.MIG, "prohibited": SimpleObstacle.PROHIBITED}.get(gpu.mode)


class Room:
    """A ledger: what is planned for one pool is no longer there for the next."""

    def __init__(self, snapshot: Snapshot, vram_by_pool: Mapping[str, int | None]) -> None:
        self._gpus = {gpu.index: gpu for gpu in snapshot.gpus or ()}
        self._ours: dict[int, list[Occupant]] = {index: [] for index in self._gpus}
        self._planned: dict[int, list[int]] = {index: [] for index in self._gpus}
        self._vram_by_pool = vram_by_pool
        for worker in (*snapshot.workers, *snapshot.tasks):
            if worker.holds_gpus and not worker.stranded:
                for index in self._gpus.keys() & worker.gpus:
                    self._ours[index].append(worker)

    def _vram(self, worker: Occupant, index: int) -> int:
        if not isinstance(worker, ObservedTask):
            return self._vram_by_pool.get(worker.pool or "") or worker.vram_mib or 0
        if len(worker.shares_mib) == len(worker.gpus) > 0:
            return worker.shares_mib[worker.gpus.index(index)]
        return worker.vram_mib or 0

    def _is_loading(self, worker: Occupant) -> bool:
        """One that is stopping may be too: its keeper may be clearing up after a crash, and about to restart it."""
        if worker.leftovers:
            return False
        return worker.state != "running" or worker.pid is None or (worker.age_s or 0) < LOADING_S

    def _pending(self, worker: Occupant, index: int) -> int:
        vram = self._vram(worker, index)
        if isinstance(worker, ObservedTask) and not vram:
            # A task with no `vram` was given the GPU for being empty. Until it shows its size, it may want it all.
            return (self._gpus[index].total_mib or 0) if self._is_loading(worker) and not worker.used_mib else 0
        if worker.used_mib is not None:
            return max(0, vram - worker.used_mib)
        return vram if self._is_loading(worker) else 0

    def holders(self, index: int) -> list[Occupant]:
        return self._ours[index]

    def loading(self, index: int) -> int:
        """How many have been given this GPU, and do not show in its readings yet."""
        return len(self._planned[index]) + sum(self._is_loading(w) and not w.used_mib for w in self._ours[index])

    def running(self, index: int) -> int:
        return sum(worker.running for worker in self._ours[index])

    def spare_mib(self, index: int) -> int | None:
        gpu, ours = self._gpus[index], self._ours[index]
        if gpu.free_mib is None or gpu.total_mib is None:
            return None
        pending, promised = (sum(size(worker, index) for worker in ours) for size in (self._pending, self._vram))
        spare = min(gpu.free_mib - pending, gpu.total_mib - promised)
        return max(0, spare - sum(self._planned[index]))

    def others_mib(self, index: int) -> int | None:
        """What anything but our workers holds. None if that cannot be told from theirs."""
        used = self._gpus[index].used_mib
        alive = [worker for worker in self._ours[index] if worker.pid or worker.leftovers]
        shares = [self._vram(worker, index) or None if worker.used_mib is None else worker.used_mib for worker in alive]
        if used is None or None in shares:
            return None
        return max(0, used - sum(filter(None, shares)))

    def obstacle(self, index: int, vram_mib: int | None, free_below_mib: int | None) -> Obstacle | None:
        """What keeps one more worker off a GPU."""
        gpu = self._gpus[index]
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
        """How many more workers a GPU has room for."""
        if self.obstacle(index, vram_mib, free_below_mib):
            return 0
        return (self.spare_mib(index) or 0) // vram_mib if vram_mib else math.inf

    def take(self, index: int, vram_mib: int | None) -> None:
        self._planned[index].append(vram_mib or 0)
