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
from fleetctl.errors import FleetError

_SIZE = 4096
_CANCEL = b"c"
SILENT_AFTER_S = 45.0


class Status(Struct, frozen=True):
    at: float
    trouble: str | None


class LastCancel:
    """A mark that each `cancel` changes. `run` and `retry` read it when they begin, and again before they take effect.

    Reading rows, listing hosts and freezing files can take long enough for a later `cancel` to come and go meanwhile.
    """

    def __init__(self, inventory: Path, label: str) -> None:
        self._path, self._label = files.lock_path("cancel", inventory, label), label
        self._seen = _read(self._path)

    def change(self) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            self._path.write_bytes(os.urandom(8))

    def refuse_if_changed(self) -> None:
        if _read(self._path) != self._seen:
            message = f"the job {self._label} was cancelled after this command was given, so nothing was started"
            raise FleetError("cancelled", message, "give the command again if the job is to run")


def _read(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return b""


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

    def reset(self) -> None:
        self._write(b" " * _SIZE, 0, os.O_CREAT)

    def show(self, now: float, trouble: str | None) -> None:
        self._write(msgspec.json.encode(Status(now, trouble and trouble[:600])).ljust(_SIZE - 1), 1)

    def status(self) -> Status | None:
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(_read(self._path)[1:], type=Status)
        return None

    def is_silent(self, now: float) -> bool:
        """The controller has been suspended, or is stuck."""
        status = self.status()
        return status is not None and now - status.at >= SILENT_AFTER_S

    def ask_to_cancel(self) -> bool:
        return self._write(_CANCEL, 0)

    def cancel_is_asked(self) -> bool:
        return _read(self._path).startswith(_CANCEL)
