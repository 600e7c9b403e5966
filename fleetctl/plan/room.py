"""The room on a host's cards, counting the memory that workers have been promised and have not taken yet."""

import math
from collections.abc import Mapping

from fleetctl.model import ObservedGpu, ObservedTask, Occupant, Snapshot

LOADING_S = 300.0
"""Where a worker's use cannot be measured, all of its `vram` is taken to be still to come for this long."""


def unusable(card: ObservedGpu) -> str | None:
    """Why a card gets no workers at all."""
    if card.fault or not card.name:
        return f"the card is faulty: {card.fault or 'it has no name'}"
    return {"mig": "the card is split by MIG", "prohibited": "the card's compute mode is Prohibited"}.get(card.mode)


def gib(mib: int) -> str:
    return f"{mib / 1024:.3g} GiB" if mib >= 1024 else f"{mib} MiB"


class Room:
    """A ledger: what is planned for one pool is no longer there for the next."""

    def __init__(self, snapshot: Snapshot, vram_by_pool: Mapping[str, int | None]) -> None:
        self._cards = {card.index: card for card in snapshot.gpus or ()}
        self._ours: dict[int, list[Occupant]] = {index: [] for index in self._cards}
        self._planned: dict[int, list[int]] = {index: [] for index in self._cards}
        self._vram_by_pool = vram_by_pool
        for worker in (*snapshot.workers, *snapshot.tasks):
            if worker.holds_gpus and not worker.stranded:
                for index in self._cards.keys() & worker.gpus:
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
            # A task with no `vram` was given the card for being empty. Until it shows its size, it may want it all.
            return (self._cards[index].total_mib or 0) if self._is_loading(worker) and not worker.used_mib else 0
        if worker.used_mib is not None:
            return max(0, vram - worker.used_mib)
        return vram if self._is_loading(worker) else 0

    def holders(self, index: int) -> list[Occupant]:
        return self._ours[index]

    def loading(self, index: int) -> int:
        """How many have been given this card, and do not show in its readings yet."""
        return len(self._planned[index]) + sum(self._is_loading(w) and not w.used_mib for w in self._ours[index])

    def running(self, index: int) -> int:
        return sum(worker.running for worker in self._ours[index])

    def spare_mib(self, index: int) -> int | None:
        card, ours = self._cards[index], self._ours[index]
        if card.free_mib is None or card.total_mib is None:
            return None
        pending, promised = (sum(size(worker, index) for worker in ours) for size in (self._pending, self._vram))
        spare = min(card.free_mib - pending, card.total_mib - promised)
        return max(0, spare - sum(self._planned[index]))

    def others_mib(self, index: int) -> int | None:
        """What anything but our workers holds. None if that cannot be told from theirs."""
        used = self._cards[index].used_mib
        alive = [worker for worker in self._ours[index] if worker.pid or worker.leftovers]
        shares = [self._vram(worker, index) or None if worker.used_mib is None else worker.used_mib for worker in alive]
        if used is None or None in shares:
            return None
        return max(0, used - sum(filter(None, shares)))

    def obstacle(self, index: int, vram_mib: int | None, free_below_mib: int | None) -> str | None:
        """What keeps one more worker off a card."""
        card = self._cards[index]
        if card.mode == "exclusive" and (card.processes or self._ours[index] or self._planned[index]):
            return "the card is in exclusive mode, and taken"
        if card.used_mib is None and (vram_mib or free_below_mib is not None):
            return "the card's memory cannot be read"
        others = self.others_mib(index)
        if free_below_mib is not None and others is not None and others > free_below_mib:
            return f"others hold {gib(others)} of the card, and free_below is {gib(free_below_mib)}"
        spare = self.spare_mib(index) or 0
        if vram_mib and spare < vram_mib:
            return f"a worker needs {gib(vram_mib)}, and there is room for {gib(spare)}"
        return None

    def fits(self, index: int, vram_mib: int | None, free_below_mib: int | None) -> float:
        """How many more workers a card has room for."""
        if self.obstacle(index, vram_mib, free_below_mib):
            return 0
        return (self.spare_mib(index) or 0) // vram_mib if vram_mib else math.inf

    def take(self, index: int, vram_mib: int | None) -> None:
        self._planned[index].append(vram_mib or 0)
