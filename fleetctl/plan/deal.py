"""Dealing the queue's waiting tasks out to the hosts for `handoff`, and dividing `max_gpus` among them.

Nothing tells how long a task takes, so all are taken to be alike, and each goes to the host that would end it first.
"""

import heapq
from collections.abc import Mapping, Sequence

from msgspec import Struct

from fleetctl.inventory.job import Job
from fleetctl.model import Host, Snapshot
from fleetctl.plan.assign import MAX_STARTS, without_tasks
from fleetctl.plan.placement import find_placements, placements_if_empty

MAX_SHARE = 1000
"""The most tasks for one host. It keeps the record of each until a controller comes back."""


class Capacity(Struct, frozen=True):
    """What one host could run of one job at once."""

    tasks: int
    gpus: int
    """How many GPUs those tasks take in all."""
    gpus_for_a_task: int
    in_use: bool = False
    """It has that room only once workers or other people's programs have ended, which may be never."""

    def within(self, part: int | None) -> int:
        """How many tasks run at once on at most this many GPUs."""
        if part is None or part >= self.gpus:
            return self.tasks
        return self.tasks * (part - part % self.gpus_for_a_task) // self.gpus


class Pile(Struct, frozen=True):
    """A job's waiting tasks."""

    waiting: int
    capacities: Mapping[str, Capacity]
    """By the hosts that can run them."""


class Seat(Struct, frozen=True):
    """A host, before the deal."""

    held_gpus: int = 0
    """How many GPUs the queue's running tasks hold there."""
    backlog: float = 0.0
    """The part of the host that those tasks fill."""
    room: int = MAX_SHARE


class Deal(Struct, frozen=True):
    hosts: list[list[str]]
    """For each pile, the host of each task in turn. The list ends where no host can take another."""
    parts: dict[str, int | None]
    """Each host's part of `max_gpus`, which includes the GPUs that it holds now."""


def capacity_of(job: Job, host: Host, snapshot: Snapshot, vram_by_pool: dict[str, int | None]) -> Capacity | None:
    """None if the host could not run a task even when empty."""
    after = without_tasks(snapshot, [task for task in snapshot.tasks if task.holds_gpus and task.owner])
    soon = find_placements(job, "", host, after, vram_by_pool, MAX_STARTS).free
    free = soon or placements_if_empty(job, host, snapshot, MAX_STARTS).free
    gpus = {index for placement in free for index in placement.gpus}
    return Capacity(len(free), len(gpus), len(free[0].gpus), not soon) if free else None


def deal(piles: Sequence[Pile], seats: Mapping[str, Seat], max_gpus: int | None) -> Deal:
    """Earlier piles are dealt first, and have the first claim on `max_gpus`."""
    piles = [_without_hosts_in_use(pile) for pile in piles]
    parts: dict[str, int | None] = dict.fromkeys(seats) if max_gpus is None else {**_divide(piles, seats, max_gpus)}
    room, dealt = {name: seat.room for name, seat in seats.items()}, list[list[str]]()
    # Tasks with no GPU run beside the others, so they have a backlog of their own.
    backlogs = {(name, on_gpus): seat.backlog * on_gpus for name, seat in seats.items() for on_gpus in (False, True)}
    for pile in piles:
        on_gpus = any(capacity.gpus for capacity in pile.capacities.values())
        at_once = {name: capacity.within(parts[name]) for name, capacity in pile.capacities.items()}
        ends = sorted((backlogs[name, on_gpus] + 1 / n, name) for name, n in at_once.items() if n and room[name] > 0)
        dealt.append([])
        while ends and len(dealt[-1]) < pile.waiting:
            end, name = heapq.heappop(ends)
            dealt[-1].append(name)
            backlogs[name, on_gpus], room[name] = end, room[name] - 1
            if room[name]:
                heapq.heappush(ends, (end + 1 / at_once[name], name))
    return Deal(dealt, parts)


def _without_hosts_in_use(pile: Pile) -> Pile:
    free = {name: capacity for name, capacity in pile.capacities.items() if not capacity.in_use}
    return Pile(pile.waiting, free or pile.capacities)


def _divide(piles: Sequence[Pile], seats: Mapping[str, Seat], max_gpus: int) -> dict[str, int]:
    """A host keeps the GPUs that it holds, since no other host would know when those come free."""
    parts = {name: seat.held_gpus for name, seat in seats.items()}
    while sum(parts.values()) > max(0, max_gpus):
        parts[max(parts, key=parts.__getitem__)] -= 1

    def widen(pile: Pile) -> bool:
        """Let one host run more of the pile's tasks at once. The host that needs the fewest GPUs for that is chosen."""
        spare, steps = max_gpus - sum(parts.values()), []
        for name, capacity in pile.capacities.items():
            if parts[name] < capacity.gpus and seats[name].room > 0:
                steps.append((capacity.gpus_for_a_task - parts[name] % capacity.gpus_for_a_task, parts[name], name))
        if not steps or min(steps)[0] > spare:
            return False
        step, _, name = min(steps)
        parts[name] += step
        return True

    def at_once(pile: Pile) -> int:
        return sum(capacity.within(parts[name]) for name, capacity in pile.capacities.items() if seats[name].room > 0)

    # Each job gets room for one task before any gets more, so that small tasks leave no large one without a host.
    for pile in piles:
        if pile.waiting and not at_once(pile):
            widen(pile)
    waiting = 0
    for pile in piles:
        waiting += pile.waiting
        while pile.waiting and at_once(pile) < waiting and widen(pile):
            pass
    while sum(widen(pile) for pile in piles if pile.waiting):
        pass
    return parts
