"""A small file beside a job's lock, through which its controller and other commands talk when the job store cannot.

It is created at its full size and then only overwritten in place, which works on a full disk. Its first byte asks the
controller to cancel. The rest is the controller's last sign of life, and what it is held up by.
"""

import contextlib
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from fleetctl import files

_SIZE = 4096
_CANCEL = b"c"
SILENT_AFTER_S = 45.0


class Status(Struct, frozen=True):
    at: float
    trouble: str | None


class Beacon:
    def __init__(self, inventory: Path, label: str) -> None:
        self._path = files.lock_path("status", inventory, label)

    def _write(self, data: bytes, offset: int, flags: int = 0) -> bool:
        with contextlib.suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY | flags, 0o600)
            try:
                return os.pwrite(descriptor, data, offset) == len(data)
            finally:
                os.close(descriptor)
        return False

    def _read(self) -> bytes:
        with contextlib.suppress(OSError):
            return self._path.read_bytes()
        return b""

    def reset(self) -> None:
        self._write(b" " * _SIZE, 0, os.O_CREAT)

    def show(self, now: float, trouble: str | None) -> None:
        self._write(msgspec.json.encode(Status(now, trouble and trouble[:600])).ljust(_SIZE - 1), 1)

    def status(self) -> Status | None:
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(self._read()[1:], type=Status)
        return None

    def is_silent(self, now: float) -> bool:
        """The controller has been suspended, or is stuck."""
        status = self.status()
        return status is not None and now - status.at >= SILENT_AFTER_S

    def ask_to_cancel(self) -> bool:
        return self._write(_CANCEL, 0)

    def cancel_is_asked(self) -> bool:
        return self._read().startswith(_CANCEL)
