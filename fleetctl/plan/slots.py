"""A pool's slots on a host: each GPU or group of GPUs, the workers on it, and how many it should have."""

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
    gpus: tuple[int, ...] = ()
    model: str | None = None
    wanted: int | None
    """None where it cannot be known. Nothing is started or stopped there."""
    note: Note | None = None
    """Why the number is what it is, where that is not simply the pool's."""
    limited: bool = False
    """The note is worth a step of its own."""
    firm: bool = True
    """Workers beyond the number are surplus. Memory and a GPU's mode only ever limit starts."""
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
        return [Slot(model=UNKNOWN, wanted=None, note=SimpleObstacle.GPUS_UNREADABLE, limited=True, workers=workers)]
    else:
        slots = [_slot(pool, gpus, workers, room) for gpus in _groups(pool, host, snapshot.gpus)]
        if any(gpu.fault for gpu in snapshot.gpus):
            _doubt_shifted(slots)
        slots += _outside(workers, slots, snapshot.gpus)
    _cap(slots, pool, room)
    _spread_guesses(slots)
    return slots


def _groups(pool: Pool, host: Host, gpus: tuple[ObservedGpu, ...]) -> list[tuple[ObservedGpu, ...]]:
    """Runs of one model, cut into groups. A sick GPU that gives no name is taken to be like the one before it."""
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
        slot.wanted, slot.firm = None if any(gpu.fault or not gpu.name for gpu in gpus) else 0, False
    elif len(gpus) < pool.gpu_count:
        slot.note = reasons.IncompleteGroup(pool.gpu_count)
    elif key is None:
        slot.note = reasons.NoKeyForModel(slot.model)
    elif target != 0 and any(gpu.mode == "exclusive" for gpu in gpus):
        slot.wanted, slot.firm = 1, False
        slot.note = None if target == 1 else SimpleNote.EXCLUSIVE
    elif isinstance(target, int):
        slot.wanted = target
        slot.note = None if key == slot.model or list(pool.per_gpu or ()) == ["default"] else reasons.MatchedKey(key)
        return slot
    else:
        spare = min(room.spare_mib(index) or 0 for index in indices)
        slot.wanted, slot.firm = slot.present + spare // (pool.vram_mib or 1), False
        if slot.wanted:
            slot.note = SimpleNote.AUTO
            return slot
        slot.note = next(filter(None, (room.obstacle(index, pool.vram_mib, None) for index in indices)), None)
    slot.limited = slot.note is not None
    return slot


def _doubt_shifted(slots: list[Slot]) -> None:
    """A worker that lies across two groups shows that they may not be what they were while all GPUs were well."""
    for slot in slots:
        if slot.wanted is not None and any(not w.adopted and set(w.gpus) - set(slot.gpus) for w in slot.workers):
            slot.wanted, slot.firm, slot.limited = None, False, True
            slot.note = SimpleNote.GROUPS_UNCERTAIN


def _outside(workers: list[ObservedWorker], slots: list[Slot], gpus: tuple[ObservedGpu, ...]) -> list[Slot]:
    """Slots for the workers that are on none of the pool's GPUs."""
    placed = {worker.name for slot in slots for worker in slot.workers}
    sick = {gpu.index for gpu in gpus if gpu.fault}
    rest = [worker for worker in workers if worker.name not in placed]
    unsure = [worker for worker in rest if worker.stranded or sick & set(worker.gpus)]
    barred = [worker for worker in rest if worker not in unsure]
    extra = [
        Slot(model=UNKNOWN, wanted=None, workers=unsure),
        Slot(wanted=0, note=SimpleNote.NOT_ON_POOLS_GPUS, workers=barred),
    ]
    return [slot for slot in extra if slot.workers]


def _claims(slot: Slot, pool: Pool, room: Room) -> Iterator[tuple[bool, ...]]:
    """For each of a slot's places, what counts against it when there are not enough to go round."""
    adopted = sum(worker.adopted for worker in slot.workers)
    kept = slot.present + sum(worker.state in ("stopped", "finished", "failed") for worker in slot.workers)
    fits = min((room.fits(index, pool.vram_mib, pool.free_below_mib) for index in slot.gpus), default=math.inf)
    for number in range(min(slot.wanted or 0, pool.max_per_host)):
        # top-up replaces the workers that have ended, and rebalance leaves them, so it has room for more.
        yield tuple(number >= edge for edge in (slot.present, kept, slot.present + fits, kept + fits, adopted))


def _cap(slots: list[Slot], pool: Pool, room: Room) -> None:
    """Share `max_per_host` out evenly: first among the workers that there are, then among the GPUs that have room."""
    most, open_slots = pool.max_per_host, [slot for slot in slots if slot.wanted]
    left = most - sum(slot.present for slot in slots if slot.wanted is None)
    # A worker that lies across two groups has a place in each, and is still one worker.
    present = [worker.name for slot in open_slots for worker in slot.workers if worker.present]
    left += len(present) - len(set(present))
    if sum(slot.wanted or 0 for slot in open_slots) <= left:
        return
    turns = sorted(
        (claim, number, place)
        for place, slot in enumerate(open_slots)
        for number, claim in enumerate(_claims(slot, pool, room))
    )
    granted = [place for *_, place in turns[: max(0, left)]]
    for place, slot in enumerate(open_slots):
        if granted.count(place) != slot.wanted:
            slot.wanted, slot.note = granted.count(place), reasons.CappedByMaxPerHost(most)


def _spread_guesses(slots: list[Slot]) -> None:
    """Adopted workers whose GPU is unknown sit on the first. Those beyond its target count against other GPUs."""
    for crowded in slots:
        guesses = [worker for worker in crowded.workers if worker.adoption and worker.adoption.guessed]
        moving = guesses[::-1][: max(0, crowded.present - (crowded.wanted or 0))]
        for other in slots:
            for _ in range(min(len(moving), (other.wanted or 0) - other.present)):
                crowded.workers.remove(moving[-1])
                other.workers.append(moving.pop())
