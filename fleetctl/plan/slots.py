"""Divide a host into a pool's slots, and work out how many workers each slot should have."""

import math
from collections.abc import Iterator

from msgspec import Struct

from fleetctl.inventory.gpu_names import short_name
from fleetctl.inventory.pool import Pool
from fleetctl.model import Host, ObservedGpu, ObservedWorker, Snapshot
from fleetctl.plan import reasons
from fleetctl.plan.reasons import Note, SimpleNote, SimpleObstacle
from fleetctl.plan.room import Room, unusable

UNKNOWN = "unknown"


class Slot(Struct, kw_only=True):
    """A GPU or group of GPUs with the pool's workers on it. A `per_host` pool has one slot, without GPUs."""

    gpus: tuple[int, ...] = ()
    model: str | None = None
    wanted: int | None
    """The target number of workers. It is None if it cannot be known, and then nothing starts or stops here."""
    note: Note | None = None
    """Why the target is what it is, if it is not simply the number that the pool gives."""
    report_note: bool = False
    """The note explains a restriction, and is reported as a hold of its own."""
    may_trim: bool = True
    """Workers beyond the target may be stopped. A target set by memory or by a GPU's mode only limits starts."""
    workers: list[ObservedWorker] = []

    @property
    def present(self) -> int:
        return sum(worker.present for worker in self.workers)


def slots_of(pool: Pool, host: Host, snapshot: Snapshot, room: Room) -> list[Slot]:
    workers = [worker for worker in snapshot.workers if worker.pool == pool.name]
    if not pool.runs_on(host):
        return [Slot(wanted=0, note=SimpleNote.NOT_FOR_THIS_HOST, workers=workers)] if workers else []
    if pool.per_host is not None:
        slots = [Slot(wanted=pool.per_host, workers=workers)]
    elif snapshot.gpus is None:
        return [
            Slot(model=UNKNOWN, wanted=None, note=SimpleObstacle.GPUS_UNREADABLE, report_note=True, workers=workers)
        ]
    else:
        slots = [_slot(pool, gpus, workers, room) for gpus in _groups(pool, host, snapshot.gpus)]
        if any(gpu.out_of_reach for gpu in snapshot.gpus):
            _mark_shifted_groups(slots)
        slots += _slots_outside(workers, slots, snapshot.gpus)
    _apply_max_per_host(slots, pool, room)
    _follow_the_driver(slots)
    _spread_guesses(slots)
    return slots


def _groups(pool: Pool, host: Host, gpus: tuple[ObservedGpu, ...]) -> list[tuple[ObservedGpu, ...]]:
    """Split each run of neighbouring GPUs of one model into groups of `gpu_count`.

    A faulty GPU that reports no name is assumed to be of the same model as the one before it.
    """
    runs: list[list[ObservedGpu]] = []
    for gpu in gpus:
        if host.gpus is not None and gpu.index not in host.gpus:
            continue
        if not runs or len({other.name for other in (*runs[-1], gpu) if other.name}) > 1:
            runs.append([])
        runs[-1].append(gpu)
    size = pool.gpu_count
    return [tuple(run[start : start + size]) for run in runs for start in range(0, len(run), size)]


def _slot(pool: Pool, gpus: tuple[ObservedGpu, ...], workers: list[ObservedWorker], room: Room) -> Slot:
    indices, name = tuple(gpu.index for gpu in gpus), next(filter(None, (gpu.name for gpu in gpus)), None)
    here = [worker for worker in workers if not worker.stranded and set(worker.gpus) & set(indices)]
    slot = Slot(gpus=indices, model=short_name(name) if name else UNKNOWN, wanted=0, workers=here)
    key = pool.key_for(name, gpus[0].total_mib) if name else None
    target = (pool.per_gpu or {}).get(key or "", 0)
    slot.note = next(filter(None, map(unusable, gpus)), None)
    if slot.note:
        slot.wanted, slot.may_trim = None if any(gpu.out_of_reach or not gpu.name for gpu in gpus) else 0, False
    elif len(gpus) < pool.gpu_count:
        slot.note = reasons.IncompleteGroup(pool.gpu_count)
    elif key is None:
        slot.note = reasons.NoKeyForModel(slot.model)
    elif target != 0 and any(gpu.mode == "exclusive" for gpu in gpus):
        slot.wanted, slot.may_trim = 1, False
        slot.note = None if target == 1 else SimpleNote.EXCLUSIVE
    elif isinstance(target, int):
        slot.wanted = target
        slot.note = None if key == slot.model or list(pool.per_gpu or ()) == ["default"] else reasons.MatchedKey(key)
        return slot
    else:
        spare = min(room.spare_mib(index) or 0 for index in indices)
        slot.wanted, slot.may_trim = slot.present + spare // (pool.vram_mib or 1), False
        if slot.wanted:
            slot.note = SimpleNote.AUTO
            return slot
        slot.note = next(filter(None, (room.obstacle(index, pool.vram_mib, None) for index in indices)), None)
    slot.report_note = slot.note is not None
    return slot


def _mark_shifted_groups(slots: list[Slot]) -> None:
    """Mark a slot's target as unknown if one of its workers spans two groups.

    A faulty GPU can shift the groups, and such a worker shows that they were different when it started.
    """
    for slot in slots:
        if slot.wanted is not None and any(not w.adopted and set(w.gpus) - set(slot.gpus) for w in slot.workers):
            slot.wanted, slot.may_trim, slot.report_note = None, False, True
            slot.note = SimpleNote.GROUPS_UNCERTAIN


def _slots_outside(workers: list[ObservedWorker], slots: list[Slot], gpus: tuple[ObservedGpu, ...]) -> list[Slot]:
    """Make slots for the workers that are on none of the pool's GPUs."""
    placed = {worker.name for slot in slots for worker in slot.workers}
    faulty = {gpu.index for gpu in gpus if gpu.out_of_reach}
    rest = [worker for worker in workers if worker.name not in placed]
    unsure = [worker for worker in rest if worker.stranded or faulty & set(worker.gpus)]
    misplaced = [worker for worker in rest if worker not in unsure]
    extra = [
        Slot(model=UNKNOWN, wanted=None, workers=unsure),
        Slot(wanted=0, note=SimpleNote.NOT_ON_POOLS_GPUS, workers=misplaced),
    ]
    return [slot for slot in extra if slot.workers]


def _priorities(slot: Slot, pool: Pool, room: Room) -> Iterator[tuple[bool, ...]]:
    """Yield a sort key for each worker that the slot should have. Lower keys get a share of `max_per_host` first."""
    adopted = sum(worker.adopted for worker in slot.workers)
    kept = slot.present + sum(worker.state in ("stopped", "finished", "failed") for worker in slot.workers)
    fits = min((room.fits(index, pool.vram_mib, pool.free_below_mib) for index in slot.gpus), default=math.inf)
    for number in range(min(slot.wanted or 0, pool.max_per_host)):
        # top-up replaces ended workers, while rebalance keeps them and can start others beside them. So the room is
        # counted both without them (`slot.present + fits`) and with them (`kept + fits`).
        yield tuple(number >= edge for edge in (slot.present, kept, slot.present + fits, kept + fits, adopted))


def _apply_max_per_host(slots: list[Slot], pool: Pool, room: Room) -> None:
    """Divide `max_per_host` evenly among the slots: first for existing workers, then for GPUs that have room."""
    most, open_slots = pool.max_per_host, [slot for slot in slots if slot.wanted]
    left = most - sum(slot.present for slot in slots if slot.wanted is None)
    # A worker that spans two groups appears in both slots, but counts only once toward the limit.
    present = [worker.name for slot in open_slots for worker in slot.workers if worker.present]
    left += len(present) - len(set(present))
    if sum(slot.wanted or 0 for slot in open_slots) <= left:
        return
    queue = sorted(
        (priority, number, position)
        for position, slot in enumerate(open_slots)
        for number, priority in enumerate(_priorities(slot, pool, room))
    )
    granted = [position for *_, position in queue[: max(0, left)]]
    for position, slot in enumerate(open_slots):
        if granted.count(position) != slot.wanted:
            slot.wanted, slot.note = granted.count(position), reasons.CappedByMaxPerHost(most)


def _follow_the_driver(slots: list[Slot]) -> None:
    """Count a worker that chose its own GPU in that GPU's slot, if the slot's target has a place for it.

    Otherwise it keeps the place that it was given. Its replacement would choose the same GPU, so stopping it as a
    surplus, or starting another for the GPU that it left, would repeat in every pass.
    """

    def has_a_place(slot: Slot) -> bool:
        return slot.may_trim and sum(worker.state != "lost" for worker in slot.workers) < (slot.wanted or 0)

    moved = True
    while moved:  # Each move frees a place, which another worker may be waiting for.
        moved = False
        for given in (slot for slot in slots if slot.may_trim):
            for worker in [w for w in given.workers if w.seen_on and not set(w.actual_gpus) & set(given.gpus)]:
                used = (slot for slot in slots if set(worker.actual_gpus) & set(slot.gpus))
                if slot := next((slot for slot in used if has_a_place(slot) and worker not in slot.workers), None):
                    given.workers.remove(worker)
                    slot.workers.append(worker)
                    moved = True


def _spread_guesses(slots: list[Slot]) -> None:
    """Move adopted workers whose GPU is only a guess from a slot that has too many to slots that have too few.

    They all start out on the first GPU, where they would otherwise look like a surplus.
    """
    for crowded in slots:
        guesses = [worker for worker in crowded.workers if worker.adoption and worker.adoption.guessed]
        moving = guesses[::-1][: max(0, crowded.present - (crowded.wanted or 0))]
        for other in slots:
            for _ in range(min(len(moving), (other.wanted or 0) - other.present)):
                crowded.workers.remove(moving[-1])
                other.workers.append(moving.pop())
