"""A worker's timeline: a small file of marks that say how long its log was at what time. It holds no text of the log.

The file has a header in JSON and then a ring of marks for each interval, so marks are dense for the last minute and
sparse for the last days. It is written at its full size at first and then in place, which needs no room on the disk.
"""

from __future__ import annotations

import json
import os
import struct  # Keepers have it already, through ctypes.
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Tuple

    from . import Json

    Mark = Tuple[float, float, int, int, int]
    """A time, the time of the last write before it, the log file's serial number and inode, and its size.

    The times are by the host's monotonic clock. The serial number is there because a rotated log's inode is reused.
    """

MARK = struct.Struct("<ddQQQ")
HEADER_BYTES = 1024
_INTERVALS_S = (1, 4, 16, 64, 256, 1024, 4096)
_MARKS_PER_RING = 64
FILE_BYTES = HEADER_BYTES + len(_INTERVALS_S) * _MARKS_PER_RING * MARK.size


def header_for(owner: object, gpus: list[int]) -> Json:
    """`owner` says whose marks these are, since a worker's name is reused. The GPUs are the bits of one number."""
    return {"owner": owner, "gpus": sum(1 << index for index in set(gpus) if index < 256)}


def open_timeline(path: str) -> int:
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)


def _encoded(header: Json) -> bytes:
    return json.dumps(header).encode().ljust(HEADER_BYTES)


def begin(descriptor: int, header: Json) -> None:
    """Write the header, and erase all marks."""
    os.pwrite(descriptor, _encoded(header).ljust(FILE_BYTES, b"\0"), 0)


def add_mark(descriptor: int, mark: Mark, previous_at: float | None) -> None:
    """Store the mark in each ring that has none yet for the present interval."""
    for ring, interval_s in enumerate(_INTERVALS_S):
        turn = int(mark[0]) // interval_s  # Dividing floats would page the maths library into every keeper.
        if previous_at is None or turn != int(previous_at) // interval_s:
            slot = ring * _MARKS_PER_RING + turn % _MARKS_PER_RING
            os.pwrite(descriptor, MARK.pack(*mark), HEADER_BYTES + slot * MARK.size)


class Timeline:
    """The keeper's side. It acts only when output passes, and then at most once a second."""

    def __init__(self, path: str, header: Json) -> None:
        self._path = path
        self._header = header
        self._descriptor: int | None = None
        self._begun = self._dropping = False
        self._wrote_at = 0.0
        self._serial = self._inode = self._end = 0

    def note_write(self, inode: int, offset: int) -> None:
        """Output has just been written to the log, at this offset."""
        now, previous_at, new_file = time.monotonic(), self._wrote_at, inode != self._inode
        # After the log was cut short, or has lost output, the earlier marks would mislead.
        broken = self._dropping or (offset < self._end and not new_file)
        self._begun &= not broken
        self._serial += new_file
        self._wrote_at, self._inode, self._end, self._dropping = now, inode, offset + 1, False
        if not (new_file or broken) and int(now) == int(previous_at):
            return
        try:
            descriptor = self._open()
            mark = (now, previous_at if self._begun else now, self._serial, inode, offset)
            if not self._begun:
                begin(descriptor, {**self._header, "first": mark})
            add_mark(descriptor, mark, previous_at if self._begun else None)
            self._begun = True
        except OSError:
            self._begun = False

    def note_loss(self) -> None:
        """Output could not be written, so a counter that stands still in the log says nothing about the worker."""
        if not self._dropping:
            self._dropping = True
            try:
                os.pwrite(self._open(), _encoded({**self._header, "dropping": True}), 0)
            except OSError:
                pass

    def _open(self) -> int:
        if self._descriptor is not None and not os.fstat(self._descriptor).st_nlink:
            os.close(self._descriptor)
            self._descriptor, self._begun = None, False
        if self._descriptor is None:
            self._descriptor = open_timeline(self._path)
        return self._descriptor
