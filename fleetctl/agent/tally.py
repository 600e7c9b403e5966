"""Add up each worker's work from one `rebalance` to the next.

The controller keeps a tally for each worker: a total, and the place in the log up to which it reaches. The host carries
it forward to the log's end, and stores nothing. Two passes that begin with one tally arrive at the same totals, so the
controller can tell which part of a reply is new.
"""

from __future__ import annotations

import re
import zlib

from .counter import Counter
from .log_history import LogHistory
from .patterns import Pattern, PatternError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .census import Census, LocalOccupant
    from .link import Link
    from .messages import Tallies

_CHECKED_BYTES = 256
_LONGEST_LINE_BYTES = 4096
_LIMIT_S = 3.0


def add_tallies(link: Link, census: Census, known: Tallies) -> None:
    """A worker whose work cannot be counted gets no tally. One that has ended does, for its last lines."""
    writers: dict[tuple[int, int], list[Json]] = {}
    for pool in (pool for pool in census.view["pools"] if pool["progress"]):
        pattern = Pattern(link, "progress", pool["progress"] or "", re.MULTILINE)
        for worker in census.workers.values():
            observed = worker.observed
            if observed["pool"] != pool["name"] or observed.get("progress_problem"):
                continue
            log = LogHistory(census.records, worker)
            try:
                if log.readable and not log.dropping:
                    writers.setdefault((log.latest_file.st_dev, log.latest_file.st_ino), []).append(observed)
                    observed["tally"] = carry_forward(log, pattern, worker, known)
            except PatternError:
                pass  # The rate's note tells of it.
            finally:
                log.close()
    for sharing in (observed for found in writers.values() if len(found) > 1 for observed in found):
        sharing["tally"] = None


def _check(log: LogHistory, position: int) -> int:
    """A log may be cut short and grow again, and inodes are reused, so a place is also known by the text before it."""
    _, offset = log.place_of(position)
    return zlib.crc32(log.read(position - min(_CHECKED_BYTES, offset), position))


def carry_forward(log: LogHistory, pattern: Pattern, worker: LocalOccupant, known: Tallies) -> Json:
    old, record = known["workers"].get(worker.observed["name"]), worker.record
    # The last line may be half written, so it is left for the next pass.
    ending = log.read(max(0, log.size - _LONGEST_LINE_BYTES), log.size).replace(b"\r", b"\n")
    log.size -= len(ending.rpartition(b"\n")[2]) if b"\n" in ending or len(ending) == log.size else 0
    start = log.position_of(old["inode"], old["offset"]) if old else None
    if old and start is not None and start <= log.size and _check(log, start) == old["check"]:
        if start == log.size:
            return {**old, "counted": old["count"] is not None}
        log.start = 0  # What the worker's predecessor did after the last pass is work too.
    elif not old and known["clock_s"] is not None and (record.get("turn") or 0) > known["clock_s"]:
        start = min(log.start, log.size)
    else:
        start = None
    units, count = pattern.apply(lambda regex: Counter(log, regex).work_from(start), _LIMIT_S, log.descriptors)
    run = str(record.get("ran_at") or record["roots"][:1])
    if units is None and old and old["run"] == run and count is not None and old["count"] is not None:
        units = count - old["count"] if count >= old["count"] else None
    inode, offset = log.place_of(log.size)
    return {
        "total": (old["total"] if old else 0) + (units or 0),
        "counted": units is not None and count is not None,
        "inode": inode,
        "offset": offset,
        "check": _check(log, log.size),
        "run": run[:100],
        "count": count,
    }
