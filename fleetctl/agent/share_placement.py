"""Which tasks of a host's shares start now, and on which GPUs. This reads nothing itself.

These are the rules of `plan/assign.py`, `plan/placement.py` and `plan/room.py` for a single host, without the reasons.
A property test holds the two to the same answers.
"""

from __future__ import annotations

import math

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Dict, List, Tuple

    from . import Json
    from .messages import ShareNeeds

    Placement = Tuple[List[int], List[int]]
    """A task's GPUs, and its memory on each if that is spread over a group."""
    Demand = Tuple[str, ShareNeeds, int]
    """A job's label, what a task of it needs, and how many wait."""
    VramByPool = Dict[str, int | None]

_LOADING_S = 300
_FREE_BELOW_MIB = 2000
_SMALLEST_SHARE_MIB = 1024
_LOAD_OF_A_TASK = 1000


def holds_gpus(occupant: Json) -> bool:
    return occupant["state"] in ("starting", "running", "stopping", "backoff") or bool(occupant.get("leftovers"))


def _actual_gpus(occupant: Json) -> list[int]:
    given, seen = occupant["gpus"], occupant.get("seen_on")
    return list(seen if seen and not set(given) <= set(seen) else given)


def _is_loading(occupant: Json) -> bool:
    young = occupant["state"] != "running" or not occupant.get("pid") or (occupant.get("age_s") or 0) < _LOADING_S
    return young and not occupant.get("leftovers")


class _Card:
    """One GPU, as the next task of one job finds it."""

    def __init__(self, gpu: Json, occupants: list[Json], vram_by_pool: VramByPool, label: str) -> None:
        self.gpu, self.index, self._vram_by_pool = gpu, gpu["index"], vram_by_pool
        here = [occupant for occupant in occupants if not occupant.get("stranded")]
        given = [occupant for occupant in here if self.index in occupant["gpus"]]
        users = [occupant for occupant in here if self.index in _actual_gpus(occupant)]
        own = [o for o in occupants if "key" in o and o["pool"] == label and self.index in o["gpus"]]
        self.own_tasks = len(own)
        self.is_given = bool(given)
        self.has_others = any(occupant not in own for occupant in (*given, *users))
        self.loading = sum(_is_loading(occupant) and not occupant.get("used_mib") for occupant in given)
        self.spare_mib: int | None = None
        if gpu.get("free_mib") is not None and gpu.get("total_mib") is not None:
            pending, promised = sum(map(self._pending, given)), sum(map(self._vram, given))
            self.spare_mib = max(0, min(gpu["free_mib"] - pending, gpu["total_mib"] - promised))
        alive = [occupant for occupant in users if occupant.get("pid") or occupant.get("leftovers")]
        ours = [self._vram(o) or None if o.get("used_mib") is None else o["used_mib"] for o in alive]
        self.others_mib = 0 if None in ours else gpu["used_mib"] - sum(filter(None, ours))

    def _vram(self, occupant: Json) -> int:
        shares = occupant.get("shares_mib") or ()
        if len(shares) == len(occupant["gpus"]) and self.index in occupant["gpus"]:
            return int(shares[occupant["gpus"].index(self.index)])
        of_pool = "key" not in occupant and self._vram_by_pool.get(occupant["pool"])
        return of_pool or occupant.get("vram_mib") or 0

    def _pending(self, occupant: Json) -> int:
        vram, used = self._vram(occupant), occupant.get("used_mib")
        if "key" in occupant and not vram:
            return self.gpu["total_mib"] if _is_loading(occupant) and not used else 0
        return int(max(0, vram - used)) if used is not None else vram if _is_loading(occupant) else 0

    @property
    def load(self) -> float:
        total = self.gpu.get("total_mib")
        memory = 100 * (1 - self.spare_mib / total) if self.spare_mib is not None and total else 0
        return (self.gpu.get("util") or 0) + memory + 100 * self.loading

    def is_open(self, needs: ShareNeeds) -> bool:
        taken = self.gpu.get("mode") == "exclusive" and (self.gpu.get("processes") or self.is_given)
        return not taken and self.own_tasks < (needs["per_gpu"] or math.inf)

    def is_free(self, needs: ShareNeeds) -> bool:
        vram, limit = needs["vram_mib"], needs["free_below_mib"]
        if limit is None and not (vram or self.gpu.get("shared")):
            limit = _FREE_BELOW_MIB
        if limit is not None and self.others_mib > limit:
            return False
        return (self.spare_mib or 0) >= vram if vram else not self.has_others

    def take(self, mib: int) -> None:
        self.own_tasks, self.loading, self.is_given = self.own_tasks + 1, self.loading + 1, True
        self.spare_mib = self.spare_mib and max(0, self.spare_mib - mib)


def _is_usable(gpu: Json) -> bool:
    broken = gpu.get("denied") or gpu.get("fault") or gpu.get("mode") in ("mig", "prohibited")
    return bool(gpu.get("name")) and gpu.get("used_mib") is not None and not broken


def _group(cards: list[_Card], need_mib: int, limit_mib: int | None) -> Placement | None:
    spare = {card.index: card.spare_mib or 0 for card in cards if limit_mib is None or card.others_mib <= limit_mib}
    group: list[int] = []
    for index in sorted((i for i in spare if spare[i] >= _SMALLEST_SHARE_MIB), key=lambda i: (-spare[i], i)):
        group.append(index)
        if (total := sum(spare[member] for member in group)) >= need_mib:
            return sorted(group), [math.ceil(need_mib * spare[member] / total) for member in sorted(group)]
    return None


def _next_placement(cards: list[_Card], needs: ShareNeeds) -> Placement | None:
    size = needs["gpu_count"]
    cards = sorted((card for card in cards if card.is_open(needs)), key=lambda card: (card.load, card.index))
    free = [card for card in cards if card.is_free(needs)]
    if len(free) < size or (needs["shares_busy_gpus"] and not needs["vram_mib"]):
        if needs["group_gpus"] and (group := _group(cards, needs["vram_mib"] or 0, needs["free_below_mib"])):
            return group
        free = cards if needs["shares_busy_gpus"] else []
    return (needs["fixed_gpus"] or sorted(card.index for card in free[:size]), []) if len(free) >= size else None


def _after(gpu: Json, ending: list[Json]) -> Json:
    """The GPU once these tasks have ended."""
    used = [task.get("used_mib") for task in ending if gpu["index"] in _actual_gpus(task)]
    if not used or gpu.get("free_mib") is None:
        return gpu
    mib = gpu["used_mib"] if None in used else min(gpu["used_mib"], sum(filter(None, used)))
    memory = {"used_mib": gpu["used_mib"] - mib, "free_mib": gpu["free_mib"] + mib}
    return {**gpu, **memory, "util": _LOAD_OF_A_TASK * len(used), "processes": 0}


class Turn:
    """The host's GPUs, as each job in turn leaves them to the next."""

    def __init__(
        self, snapshot: Json, vram_by_pool: VramByPool, max_gpus: int | None, owners: list[str], spared: list[int]
    ) -> None:
        """The GPUs of the tasks of these `owners` count against `max_gpus`. Those that are `spared` are left free."""
        self._closed = snapshot["drained"] or snapshot["release_hold"] or snapshot["tuning"]
        self._gpus = [gpu for gpu in snapshot["gpus"] or () if _is_usable(gpu) and gpu["index"] not in spared]
        self._occupants = list(filter(holds_gpus, (*snapshot["workers"], *snapshot["tasks"])))
        self._vram_by_pool = vram_by_pool
        self._max_gpus = math.inf if max_gpus is None else max_gpus
        self._counted = {index for o in self._occupants if o.get("owner") in owners for index in o["gpus"]}
        self._promised: set[int] = set()
        self._held_for: dict[int | None, ShareNeeds] = {}
        """By GPU. The key None stands for the places for tasks with no GPU."""

    def choose(self, demands: list[Demand]) -> list[list[Placement]]:
        """The placements for each demand. A job that still waits has GPUs held for it, so that it cannot starve."""
        chosen: list[list[Placement]] = []
        for position, (label, needs, waiting) in enumerate(demands):
            chosen.append([])
            if self._closed or needs["gpu_count"] > self._max_gpus:
                continue
            new_gpus = max(0, self._max_gpus - len(self._counted | self._promised))
            chosen[-1] = self._find(label, needs, waiting, self._gpus, self._occupants, new_gpus)
            for placement in chosen[-1]:
                self._occupy(label, needs, placement)
                self._counted.update(placement[0])
            overtaken = self._max_gpus < math.inf or any(later[1] != needs for later in demands[position + 1 :])
            if len(chosen[-1]) < waiting and overtaken:
                self._hold(label, needs)
        return chosen

    def _hold(self, label: str, needs: ShareNeeds) -> None:
        ending = [task for task in self._occupants if task.get("owner") and task["pool"] != label]
        staying = [occupant for occupant in self._occupants if occupant not in ending]
        for placement in self._find(label, needs, 1, [_after(gpu, ending) for gpu in self._gpus], staying, math.inf):
            self._promised.update(placement[0])
            self._held_for.update(dict.fromkeys(tuple(placement[0]) or (None,), needs))
            self._occupy(label, needs, placement)

    def _occupy(self, label: str, needs: ShareNeeds, placement: Placement) -> None:
        task = {"key": "planned", "pool": label, "state": "starting", "vram_mib": needs["vram_mib"]}
        self._occupants.append({**task, "gpus": placement[0], "shares_mib": placement[1]})

    def _find(
        self, label: str, needs: ShareNeeds, most: int, gpus: list[Json], occupants: list[Json], new_gpus: float
    ) -> list[Placement]:
        fits_beside = needs["vram_mib"] and not needs["shares_busy_gpus"]
        barred = {index for index, holder in self._held_for.items() if not (fits_beside and holder["vram_mib"])}
        tasks = [occupant for occupant in occupants if "key" in occupant]
        if not needs["gpu_count"]:
            places = 0 if None in barred else (needs["per_host"] or 1) - sum(not task["gpus"] for task in tasks)
            return [([], []) for _ in range(min(most, places))]
        if needs["per_host"] is not None:
            most = min(most, needs["per_host"] - sum(task["pool"] == label for task in tasks))
        allowed = (gpu for gpu in gpus if gpu["index"] in needs["allowed_gpus"] and gpu["index"] not in barred)
        cards = {gpu["index"]: _Card(gpu, occupants, self._vram_by_pool, label) for gpu in allowed}
        found: list[Placement] = []
        taken: set[int] = set()
        while len(found) < most and (placement := _next_placement(list(cards.values()), needs)):
            indices, shares_mib = placement
            if len(taken.union(indices) - self._counted) > new_gpus:
                cards = {index: card for index, card in cards.items() if index in self._counted | taken}
                continue
            taken.update(indices)
            found.append(placement)
            for position, index in enumerate(indices):
                cards[index].take(shares_mib[position] if shares_mib else needs["vram_mib"] or 0)
        return found
