"""Write a worker's log, with secrets masked and the file rotated. A failed write never stops the worker."""

from __future__ import annotations

import json
import os
import time

from . import procs
from .mask import Masker
from .records import write_atomically

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .timeline import Timeline

ROTATE_BYTES = 20_000_000
NOTE = "[fleetctl"


def file_starts(path: str) -> dict[str, int]:
    """For a rotated log's files, by inode, how many bytes were written before each. Followers measure gaps by it."""
    try:
        return dict(json.loads(procs.read(path + ".starts")))
    except (ValueError, TypeError):
        return {}


class LogFile:
    def __init__(self, path: str, rotate: bool, secrets: list[str]) -> None:
        self.path = path
        self._rotate = rotate
        self._masker = Masker(secrets)
        self._line_open = False
        os.makedirs(os.path.dirname(path), 0o700 if rotate else 0o777, exist_ok=True)
        self.descriptor = self._open()
        info = os.fstat(self.descriptor)
        self.inode, self.size = info.st_ino, info.st_size
        self.written = 0
        """How many bytes have gone through this object, into this file and those before it."""
        self.timeline: Timeline | None = None

    def _open(self) -> int:
        return os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600 if self._rotate else 0o666)

    def write(self, chunk: bytes, final: bool = False) -> None:
        data = self._masker.feed(chunk, final)
        if not data:
            return
        try:
            self._renew(len(data))
            self._line_open = not data.endswith(b"\n")
            written = os.write(self.descriptor, data)
        except OSError:
            written = 0  # The disk is probably full. Drop the output and let the worker go on.
        if self.timeline:
            self.timeline.note_write(self.inode, self.size) if written == len(data) else self.timeline.note_loss()
        self.size += written
        self.written += written

    def _renew(self, adding: int) -> None:
        """Begin a new file if this one is full or has been deleted."""
        held = os.fstat(self.descriptor)
        self.size = held.st_size
        # A log that the user has named may have been moved on purpose, and its folder is not ours to make again.
        gone = not held.st_nlink or (self._rotate and not os.path.exists(self.path))
        if not gone and not (self._rotate and self.size + adding > ROTATE_BYTES):
            return
        if not gone:
            os.replace(self.path, self.path + ".1")
        elif self._rotate:
            os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        fresh = self._open()
        os.close(self.descriptor)
        info = os.fstat(fresh)
        self.descriptor, self.inode, self.size = fresh, info.st_ino, info.st_size
        if self._rotate:
            start = file_starts(self.path).get(str(held.st_ino), 0)
            starts = {held.st_ino: start, self.inode: start + held.st_size}
            try:
                write_atomically(self.path + ".starts", json.dumps(starts).encode())
            except OSError:
                pass
        if gone:
            self.size += os.write(self.descriptor, _note_line("the log was deleted, and begins again here"))

    def note(self, text: str) -> None:
        """Write a timestamped message from the keeper on a line of its own."""
        self.write(b"", final=True)
        self.write(b"\n" * self._line_open + _note_line(text), final=True)


def _note_line(text: str) -> bytes:
    return os.fsencode(f"{NOTE} {time.strftime('%Y-%m-%d %H:%M:%S')}] {text}\n")
