"""Read workers' `progress` counters from their logs. This is never done under the host lock."""

from __future__ import annotations

import os
import re

from .patterns import Pattern, PatternError
from .tail import read_range

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .census import Census
    from .link import Link

_WINDOW_BYTES = 1 << 18


def add_counters(link: Link, census: Census) -> None:
    """Add each running worker's counter to the count, or a problem that says why it is unknown."""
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


def _counts(regex: re.Pattern[str], data: bytes) -> list[float]:
    # Ignore an unfinished last line, whose number may be incomplete.
    text = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1].decode(errors="replace")
    found = (re.sub(r"[,_]", "", match[1] or "") for match in regex.finditer(text))
    return [float(number) for number in found if re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", number)]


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
        return {"count": latest[-1] if latest else None, "first_count": first[0] if first and whole else None}

    return pattern.apply(count)
