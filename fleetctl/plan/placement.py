"""Where on a host a job's tasks can start now, least used cards first, and what is in the way of the rest."""

import collections
import math

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.inventory.job import FREE_BELOW_MIB, Job
from fleetctl.model import Host, ObservedGpu, ObservedTask, Occupant, Snapshot
from fleetctl.plan.room import Room, gib, unusable
from fleetctl.text import count, some

_SMALLEST_SHARE_MIB = 1024
"""A card with less room than this is not worth a place in a group: a CUDA context takes much of it."""


class Placement(Struct, frozen=True):
    gpus: tuple[int, ...]
    load: float
    shares_mib: tuple[int, ...] = ()
    """For a group of small cards: how much of `vram` falls to each."""


class Placements(Struct, frozen=True):
    free: list[Placement]
    obstacles: dict[int | None, str]
    """By card. None is the host as a whole."""


class _Placer:
    def __init__(self, job: Job, label: str, host: Host, snapshot: Snapshot, room: Room) -> None:
        self.job = job
        self.label = label
        self.room = room
        self.cards = {
            card.index: card
            for card in snapshot.gpus or ()
            if all(allowed is None or card.index in allowed for allowed in (host.gpus, job.gpus))
        }
        self.own = collections.Counter(
            index for task in snapshot.tasks if task.pool == label and task.holds_gpus for index in task.gpus
        )

    def load(self, index: int) -> float:
        """Utilisation plus percent of memory. What has been promised counts as used."""
        card, spare = self.cards[index], self.room.spare_mib(index)
        memory = 100 * (1 - spare / card.total_mib) if spare is not None and card.total_mib else 0
        return (card.util or 0) + memory + 100 * self.room.loading(index)

    def barred(self, card: ObservedGpu) -> str | None:
        """What keeps a task off a card even when it may share."""
        if self.job.per_gpu is not None and self.own[card.index] >= self.job.per_gpu:
            return f"it runs {count(self.own[card.index], 'task')} of this job"
        if card.used_mib is None and not unusable(card):
            return "its memory cannot be read"
        return unusable(card) or self.room.obstacle(card.index, None, None)

    def _is_own(self, occupant: Occupant) -> bool:
        return isinstance(occupant, ObservedTask) and occupant.pool == self.label

    def busy(self, card: ObservedGpu) -> str | None:
        job, room = self.job, self.room
        others = [worker.name for worker in room.holders(card.index) if not self._is_own(worker)]
        if not job.vram_mib and others:
            return f"it is taken by {some(others, 3)}"
        limit = job.free_below_mib if job.free_below_mib is not None or job.vram_mib or card.shared else FREE_BELOW_MIB
        held = room.others_mib(card.index)
        if limit is not None and held is not None and held > limit:
            return f"others hold {gib(held)} of it, which is more than {gib(limit)}"
        spare = room.spare_mib(card.index) or 0
        if job.vram_mib and spare < job.vram_mib:
            return f"it has room for {gib(spare)}, and a task needs {gib(job.vram_mib)}"
        return None

    def next_place(self) -> Placement | None:
        size = len(self.job.gpus or ()) or self.job.gpu_count
        open_cards = sorted(
            (i for i, card in self.cards.items() if not self.barred(card)), key=lambda i: (self.load(i), i)
        )
        free = [index for index in open_cards if not self.busy(self.cards[index])]
        share = self.job.when_busy == "share"
        if len(free) >= size and (self.job.vram_mib or not share):
            return self._place(free[:size])
        if self.job.group_gpus and (group := self._group(open_cards)):
            return group
        return self._place(open_cards[:size]) if share and len(open_cards) >= size else None

    def _place(self, indices: list[int], shares: tuple[int, ...] = ()) -> Placement:
        return Placement(self.job.gpus or tuple(sorted(indices)), sum(map(self.load, indices)) / len(indices), shares)

    def _group(self, indices: list[int]) -> Placement | None:
        """As few small cards as add up."""
        need, limit = self.job.vram_mib or 0, self.job.free_below_mib
        allowed = (index for index in indices if limit is None or (self.room.others_mib(index) or 0) <= limit)
        spare = {index: self.room.spare_mib(index) or 0 for index in allowed}
        group: list[int] = []
        for index in sorted((i for i in spare if spare[i] >= _SMALLEST_SHARE_MIB), key=lambda i: (-spare[i], i)):
            group.append(index)
            if (total := sum(spare[member] for member in group)) >= need:
                return self._place(group, tuple(math.ceil(need * spare[member] / total) for member in sorted(group)))
        return None


def find_placements(
    job: Job, label: str, host: Host, snapshot: Snapshot, vram_by_pool: dict[str, int | None], most: int
) -> Placements:
    if snapshot.drained:
        return Placements([], {None: "the host is drained"})
    if job.gpu_count == 0:
        return Placements([Placement((), 0)][:most], {})
    if snapshot.gpus is None:
        return Placements(
            [], {None: snapshot.gpus_problem.message if snapshot.gpus_problem else "the GPUs cannot be read"}
        )
    placer, free = _Placer(job, label, host, snapshot, Room(snapshot, vram_by_pool)), list[Placement]()
    while len(free) < most and (place := placer.next_place()):
        free.append(place)
        for position, index in enumerate(place.gpus):
            placer.room.take(index, place.shares_mib[position] if place.shares_mib else job.vram_mib)
            placer.own[index] += 1
    used, size = {index for place in free for index in place.gpus}, len(job.gpus or ()) or job.gpu_count
    reasons = ((index, placer.barred(card) or placer.busy(card)) for index, card in placer.cards.items())
    obstacles: dict[int | None, str] = {index: why for index, why in reasons if why and index not in used}
    if len(placer.cards) < size:
        named = f"the cards {','.join(map(str, job.gpus))}" if job.gpus else count(size, "card")
        obstacles = {None: f"a task needs {named}, and the host has {len(placer.cards)} to use"}
    return Placements(free, obstacles)


def placements_if_empty(job: Job, host: Host, snapshot: Snapshot, most: int = 1) -> Placements:
    """The places that there would be if nothing else ran: none means that waiting is no use."""
    cards = snapshot.gpus and tuple(
        replace(card, used_mib=card.total_mib and 0, free_mib=card.total_mib, util=0, processes=0)
        for card in snapshot.gpus
    )
    return find_placements(job, "", host, replace(snapshot, gpus=cards, workers=(), tasks=()), {}, most)


def describe_obstacles(obstacles: dict[int | None, str]) -> list[str]:
    """Cards with the same obstacle share a line."""
    cards: dict[str, list[str]] = {reason: [] for reason in obstacles.values()}
    for index, reason in obstacles.items():
        if index is not None:
            cards[reason].append(str(index))
    return [f"GPU {','.join(indices)}: {reason}" if indices else reason for reason, indices in cards.items()]
