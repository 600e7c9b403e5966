"""Read logs from the end and in bounded amounts, so that a large log costs no more than a small one."""

from __future__ import annotations

import os
import re
import time

from .logfile import NOTE
from .mask import Masker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

MAX_LINE_BYTES = 16_384
MAX_SEARCH_BYTES = 64 << 20
_BLOCK_BYTES = 1 << 16
_PARTIAL_LINE_WAIT_S = 2.0


def _shown(line: bytes) -> str:
    """Return the line as a terminal would show it: only the text after a progress bar's last carriage return."""
    return line.rstrip(b"\r").rpartition(b"\r")[2][:MAX_LINE_BYTES].decode(errors="replace")


def _select(data: bytes, pattern: str | None) -> list[str]:
    lines = [_shown(line) for line in data.split(b"\n")]
    if data.endswith(b"\n") or not data:
        lines.pop()
    return list(filter(re.compile(pattern).search, lines)) if pattern else lines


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


def last_lines(path: str, end: int, wanted: int, pattern: str | None, secrets: Iterable[str] = ()) -> list[str]:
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
        lines = _select(data if whole or b"\n" not in data[:-1] else data.partition(b"\n")[2], pattern)
        if len(lines) >= wanted or whole or span >= MAX_SEARCH_BYTES:
            return lines[-wanted:]
        span *= 4
    return []


def run_output_tail(path: str, start: int) -> list[str]:
    """Return the last lines that the run starting at offset `start` printed, to show in a report of its failure."""
    end = size_of(path)
    start = max(start if start <= end else 0, end - _BLOCK_BYTES)
    lines: list[str] = []
    for line in _select(read_range(path, start, end - start), None):
        note = line.partition("] ")[2] if line.startswith(NOTE) else None
        if note is None:
            lines += [line[:400]] if line.strip() else []
        elif note.startswith("exited"):
            lines += note.split("; ", 1)[1:]
            break
        elif not note.startswith("started"):
            lines.append(note)
    return lines[-8:]


class Follower:
    """Follows the lines that are added to a log, even if the file is rotated or truncated."""

    def __init__(self, path: str, offset: int, pattern: str | None, secrets: Iterable[str] = ()) -> None:
        self._path = path
        self._pattern = pattern
        self._masker = Masker(secrets)
        self._partial = b""
        self._flushed_at = time.monotonic()
        self._file: int | None = None
        self._offset = offset
        self._reopen()

    def _reopen(self) -> None:
        self.close()
        try:
            self._file = os.open(self._path, os.O_RDONLY)
        except OSError:
            self._offset = 0

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _read(self) -> bytes:
        if self._file is not None:
            held = os.fstat(self._file)
            if held.st_size < self._offset:
                self._offset = 0
            data = os.pread(self._file, 16 * _BLOCK_BYTES, self._offset)
            self._offset += len(data)
            try:
                if data or os.stat(self._path).st_ino == held.st_ino:
                    return data
            except OSError:
                return b""
        self._offset = 0
        self._reopen()
        return b""

    def poll(self) -> list[str]:
        data = self._partial + self._masker.feed(self._read())
        cut = data.rfind(b"\n") + 1
        now = time.monotonic()
        if cut or not self._partial:
            self._flushed_at = now
        elif now - self._flushed_at >= _PARTIAL_LINE_WAIT_S or len(data) > 16 * _BLOCK_BYTES:
            cut, self._flushed_at = len(data), now
        self._partial = data[cut:]
        return _select(data[:cut], self._pattern)
