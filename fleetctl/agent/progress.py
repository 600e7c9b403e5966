"""Read workers' `progress` counters from their logs. This is never done under the host lock."""

from __future__ import annotations

import os
import re
import time

from . import resources
from .patterns import Pattern, PatternError
from .tail import read_range

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .census import Census
    from .link import Link

_WINDOW_BYTES = 1 << 18
_EXACT_MEMORY_S = 0.03
"""How long one count may spend on exact figures for memory, before it estimates the rest."""
_NUMBER = re.compile(r"\s*([0-9][0-9,_]{0,24}(?:\.[0-9]+)?(?:[eE]\+?[0-9]{1,2})?) ?([kKMGBT]?)\s*")
_REST_OF_NUMBER = re.compile(r"(?:,[0-9]{3})+(?![0-9])|(?:\.[0-9]+)?[kKMGT]\b")
_MAY_GO_ON = re.compile(r"[0-9,._]*[kKMGBT]?\Z")
_FACTORS = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12}


def add_counters(link: Link, census: Census) -> None:
    """Add each running worker's counter to the count, or a problem that says why it is unknown."""
    _add_memory(census)
    for pool in census.view["pools"]:
        if not pool["progress"]:
            continue
        pattern = Pattern(link, "progress", pool["progress"], re.MULTILINE)
        for worker in census.workers.values():
            observed = worker.observed
            if observed["state"] != "running" or observed["pool"] != pool["name"]:
                continue
            try:
                observed.update(read_counter(worker.record, pattern))
            except PatternError as error:
                observed["progress_problem"] = error.problem


def _add_memory(census: Census) -> None:
    deadline = time.monotonic() + _EXACT_MEMORY_S
    for worker in census.workers.values():
        pids = worker.pids - set((worker.keeper or ())[:1])
        processes = [census.table.processes[pid] for pid in pids]
        worker.observed["rss_mib"] = resources.resident_mib(processes, exact=time.monotonic() < deadline)


def parse_count(text: str) -> float | None:
    """Read a number such as `1200`, `1,200`, `1.20k` or `3M`."""
    number = _NUMBER.fullmatch(text)
    value = number and round(float(number[1].replace(",", "").replace("_", "")) * _FACTORS[number[2]], 6)
    return value if value is not None and value <= 1e16 else None


def _counts(regex: re.Pattern[str], data: bytes) -> list[float]:
    text = data.replace(b"\r", b"\n").decode(errors="replace")
    found = []
    for match in regex.finditer(text):
        # A pattern that ends in (\d+) means the whole of 1,200 or 1.20k.
        rest = _REST_OF_NUMBER.match(text, match.end()) if match.end(1) == match.end() else None
        value = parse_count((match[1] or "") + (rest[0] if rest else ""))
        # A number at the very end may be only half written.
        if value is not None and not _MAY_GO_ON.match(text, match.end(1)):
            found.append(value)
    return found


def read_counter(record: Json, pattern: Pattern) -> Json:
    """Return the counter's latest value in this run, and its first value if that is still in the log."""
    try:
        info = os.stat(record["log"] or "")
    except OSError:
        return {}
    inode, start = record.get("run_log") or (None, 0)
    whole = inode == info.st_ino and start <= info.st_size
    start = start if whole else 0
    begin = max(start, info.st_size - _WINDOW_BYTES)
    ending = read_range(record["log"], begin, info.st_size - begin)
    opening = None if begin == start else read_range(record["log"], start, _WINDOW_BYTES)

    def count(regex: re.Pattern[str]) -> Json:
        latest = _counts(regex, ending)
        first = latest if opening is None else _counts(regex, opening)
        if not latest:
            return {}
        return {"count": latest[-1], "counted_at": info.st_mtime, "first_count": first[0] if first and whole else None}

    return pattern.apply(count)
