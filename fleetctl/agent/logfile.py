"""Write a worker's log, with secrets masked and the file rotated. A failed write never stops the worker."""

from __future__ import annotations

import os
import time

from .mask import Masker

ROTATE_BYTES = 20_000_000
NOTE = "[fleetctl"


class LogFile:
    def __init__(self, path: str, rotate: bool, secrets: list[str]) -> None:
        self.path = path
        self._rotate = rotate
        self._masker = Masker(secrets)
        self._line_open = False
        os.makedirs(os.path.dirname(path), 0o700 if rotate else 0o777, exist_ok=True)
        self.descriptor = self._open()
        self.size = os.fstat(self.descriptor).st_size

    def _open(self) -> int:
        return os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600 if self._rotate else 0o666)

    def write(self, chunk: bytes, final: bool = False) -> None:
        data = self._masker.feed(chunk, final)
        if not data:
            return
        self._line_open = not data.endswith(b"\n")
        try:
            if self._rotate and self.size + len(data) > ROTATE_BYTES:
                if os.path.exists(self.path):
                    os.replace(self.path, self.path + ".1")
                fresh = self._open()
                os.close(self.descriptor)
                self.descriptor, self.size = fresh, 0
            self.size += os.write(self.descriptor, data)
        except OSError:
            pass  # The disk is probably full. Drop the output and let the worker go on.

    def note(self, text: str) -> None:
        """Write a timestamped message from the keeper on a line of its own."""
        self.write(b"", final=True)
        line = f"{NOTE} {time.strftime('%Y-%m-%d %H:%M:%S')}] {text}\n"
        self.write(b"\n" * self._line_open + os.fsencode(line), final=True)
