"""Read logs from the end and in bounded amounts, so that a large log costs no more than a small one."""

from __future__ import annotations

import os

from .logfile import NOTE
from .mask import Masker
from .terminal import shown_lines

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from .patterns import Pattern

MAX_SEARCH_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 16


def read_range(path: str, start: int, size: int) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(size)
    except OSError:
        return b""


def size_of(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def last_lines(path: str, end: int, wanted: int, pattern: Pattern | None, secrets: Iterable[str] = ()) -> list[str]:
    """Return the last lines before the offset `end`, continuing into the rotated file if there are too few."""
    older = size_of(path + ".1")
    span = _BLOCK_BYTES
    while wanted:
        data = read_range(path, max(0, end - span), min(span, end))
        if span > end:
            data = read_range(path + ".1", max(0, older + end - span), span - end) + data
        whole = span >= end + older
        data = Masker(secrets).feed(data, final=True)
        # Drop the first line, which is incomplete, unless it is the only one, as with a long progress bar.
        lines = shown_lines(data if whole or b"\n" not in data[:-1] else data.partition(b"\n")[2])
        lines = pattern.select(lines) if pattern else lines
        if len(lines) >= wanted or whole or span >= MAX_SEARCH_BYTES:
            return lines[-wanted:]
        span *= 4
    return []


def run_output_tail(path: str, start: int, with_notes: bool = True) -> list[str]:
    """Return the last lines that the run starting at offset `start` printed, to show in a report of its failure."""
    end = size_of(path)
    start = max(start if start <= end else 0, end - _BLOCK_BYTES)
    lines: list[str] = []
    for line in shown_lines(read_range(path, start, end - start)):
        note = line.partition("] ")[2] if line.startswith(NOTE) else None
        if note is None:
            lines += [line[:400]] if line.strip() else []
        elif note.startswith("exited"):
            lines += note.split("; ", 1)[1:] if with_notes else []
            break
        elif with_notes and not note.startswith("started"):
            lines.append(note)
    return lines[-8:]
