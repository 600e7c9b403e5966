"""Read a worker's `progress` counter from its log."""

from __future__ import annotations

import os
import re

from .tail import read_range

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json

_WINDOW_BYTES = 1 << 18


def _counts(pattern: str, data: bytes) -> list[float]:
    # Ignore an unfinished last line, whose number may be incomplete.
    text = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1].decode(errors="replace")
    found = (re.sub(r"[,_]", "", match[1] or "") for match in re.finditer(pattern, text, re.MULTILINE))
    return [float(number) for number in found if re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", number)]


def read_counter(record: Json, pattern: str) -> Json:
    """Return the counter's latest value in this run, and its first value if that is still in the log."""
    try:
        info = os.stat(record["log"] or "")
    except OSError:
        return {}
    inode, start = record.get("run_log") or (None, 0)
    whole = inode == info.st_ino and start <= info.st_size
    start = start if whole else 0
    begin = max(start, info.st_size - _WINDOW_BYTES)
    latest = _counts(pattern, read_range(record["log"], begin, info.st_size - begin))
    first = latest if begin == start else _counts(pattern, read_range(record["log"], start, _WINDOW_BYTES))
    return {"count": latest[-1] if latest else None, "first_count": first[0] if first and whole else None}
