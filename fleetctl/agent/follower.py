"""Follow a log as it grows, through rotation, truncation and deletion."""

from __future__ import annotations

import os
import time

from .logfile import file_starts
from .mask import Masker
from .terminal import Terminal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_READ_BYTES = 1 << 20
_REDRAW_WAIT_S = 2.0
"""An unfinished line or a progress bar is shown this often."""


def _open(path: str) -> int | None:
    try:
        return os.open(path, os.O_RDONLY)
    except OSError:
        return None


class Follower:
    def __init__(self, path: str, offset: int, secrets: Iterable[str] = (), obey_moves: bool = True) -> None:
        self.gaps: list[int | None] = []
        """The size of each part that was rotated away before it was read, or None where the keeper does not tell."""
        self._path = path
        self._masker = Masker(secrets)
        self._terminal = Terminal(obey_moves)
        self._flushed_at = time.monotonic()
        self._file: int | None = None
        self._hold(_open(path), offset)

    def _hold(self, file: int | None, offset: int = 0) -> None:
        self.close()
        self._file, self._offset = file, offset
        self._start = 0 if file is None else self._start_of(file) or 0

    def _start_of(self, file: int) -> int | None:
        return file_starts(self._path).get(str(os.fstat(file).st_ino))

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _read(self) -> bytes:
        if self._file is None:
            self._hold(_open(self._path))
            return b""
        held = os.fstat(self._file)
        # Look before reading, so that nothing is written to the old file after the last read.
        try:
            replaced = os.stat(self._path).st_ino != held.st_ino
        except OSError:
            replaced = False
        if held.st_size < self._offset:
            self._offset = 0
        data = os.pread(self._file, _READ_BYTES, self._offset)
        if data and not self._offset:
            self._start = self._start_of(self._file) or self._start  # It may have been opened before it was listed.
        self._offset += len(data)
        if replaced and not data:
            self._hold(self._next_file(held))
        return data

    def _next_file(self, held: os.stat_result) -> int | None:
        """Open the oldest file that is newer than the one that has been read."""
        rotated = _open(self._path + ".1")
        if rotated is not None:
            info, start = os.fstat(rotated), self._start_of(rotated)
            if info.st_ino != held.st_ino and (info.st_mtime > held.st_mtime if start is None else start > self._start):
                gap = None if start is None else start - self._start - held.st_size
                self.gaps += [gap] if gap is None or gap > 0 else []
                return rotated
            os.close(rotated)
        return _open(self._path)

    def poll(self) -> list[str]:
        """Return the lines that are new."""
        now, gaps, was_waiting = time.monotonic(), len(self.gaps), self._terminal.has_more
        self._terminal.feed(self._masker.feed(self._read()))
        lines = self._terminal.take_finished()
        if len(self.gaps) > gaps or (was_waiting and not lines and now - self._flushed_at >= _REDRAW_WAIT_S):
            lines += self._terminal.take_all()
        if lines or not was_waiting:
            self._flushed_at = now
        return lines
