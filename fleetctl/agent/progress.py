"""Add the workers' `progress` counters and rates to a count. This is never done under the host lock."""

from __future__ import annotations

import re
import time

from . import resources
from .counter import Counter
from .log_history import LogHistory, departures
from .patterns import Pattern, PatternError
from .timeline import header_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .census import Census, LocalOccupant
    from .link import Link

_EXACT_MEMORY_S = 0.03
"""How long one count may spend on exact figures for memory, before it estimates the rest."""


def add_counters(link: Link, census: Census) -> None:
    """Add each running worker's counter and rate to the count, or else why they are unknown."""
    _add_memory(census)
    changes = _changes(census)
    writers: dict[tuple[int, int], Json] = {}
    for pool in census.view["pools"]:
        if not pool["progress"]:
            continue
        pattern = Pattern(link, "progress", pool["progress"], re.MULTILINE)
        for worker in census.workers.values():
            observed = worker.observed
            if observed["state"] != "running" or observed["pool"] != pool["name"]:
                continue
            log = LogHistory(census.records, worker)
            try:
                observed.update(_measure(log, pattern, census.view["window_s"], _changed_s(worker, changes)))
                if log.readable and not log.marked and census.view["may_mark"]:
                    log.note_look()
            except PatternError as error:
                observed["progress_problem"] = error.problem
            finally:
                log.close()
            if log.readable:
                first = writers.setdefault((log.latest_file.st_dev, log.latest_file.st_ino), observed)
                for sharing in () if first is observed else (first, observed):
                    sharing.update(per_hour=None, rate_span_s=None, no_rate="shared_log")


def _measure(log: LogHistory, pattern: Pattern, window_s: float, changed_s: float | None) -> Json:
    if log.dropping or not log.readable:
        return {"no_rate": "disk_full" if log.dropping else "no_log"}
    return pattern.apply(lambda regex: Counter(log, regex).measure(window_s, changed_s), keep=log.descriptors)


def _place(worker: LocalOccupant) -> Json:
    return header_for(worker.record["launch"], worker.observed["gpus"])


def _changes(census: Census) -> list[tuple[Json, float]]:
    """The workers that came or left, each with its GPUs, and how long ago that was."""
    present = {name: worker for name, worker in census.workers.items() if worker.keeper or worker.pids}
    changes = departures(census.records, set(present), census.view["window_s"], census.view["may_mark"])
    for worker in present.values():
        launched_at = worker.record.get("turn")
        changes.append((_place(worker), time.time() - launched_at if launched_at else worker.observed["age_s"] or 0))
    return changes


def _changed_s(worker: LocalOccupant, changes: list[tuple[Json, float]]) -> float | None:
    """How long ago another worker came to this one's GPUs or left them. Workers without GPUs share the host."""
    own = _place(worker)
    ages = (
        age_s
        for other, age_s in changes
        if other.get("owner") != own["owner"] and age_s > 0
        if other.get("gpus") == own["gpus"] or other.get("gpus", 0) & own["gpus"]
    )
    return min(ages, default=None)


def _add_memory(census: Census) -> None:
    deadline = time.monotonic() + _EXACT_MEMORY_S
    for worker in census.workers.values():
        pids = worker.pids - set((worker.keeper or ())[:1])
        processes = [census.table.processes[pid] for pid in pids]
        worker.observed["rss_mib"] = resources.resident_mib(processes, exact=time.monotonic() < deadline)
