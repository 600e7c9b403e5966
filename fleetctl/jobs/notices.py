"""What each fleetctl process on this machine waits for, so that all of them keep to one order.

The background scheduler, a `run` in a terminal and a `shell` each keep a notice. It is a file that counts for as long
as its process holds a lock on it and keeps renewing it, so a process that is killed or suspended holds nobody up.
"""

import contextlib
import fcntl
import math
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from fleetctl import files
from fleetctl.clock import Clock
from fleetctl.inventory.job import Needs
from fleetctl.jobs.beacon import SILENT_AFTER_S
from fleetctl.plan.assign import Card, Prospect

_RENEW_S = 10.0


class Waiting(Struct, frozen=True, kw_only=True):
    """The waiting tasks of one job."""

    owner: str
    label: str
    rank: tuple[int, float]
    """Lower goes first."""
    needs: Needs
    tasks: int
    unable: frozenset[str] = frozenset()
    """The hosts that it cannot use for now, although its `needs` allow them."""
    files_used_by: frozenset[tuple[str, str]] = frozenset()
    """Each a host, and the job whose files there are in the way of its own. If that job comes later, it must yield."""
    prospects: tuple[tuple[str, Prospect], ...] = ()
    """For a job with `nodes`, the hosts on which it waits for GPUs. Another process may not count all of them."""


class Notice(Struct, frozen=True):
    waiting: tuple[Waiting, ...] = ()
    held: frozenset[Card] = frozenset()
    """The GPUs that the process holds without a task in the job store."""
    spared: frozenset[Card] = frozenset()


class Notices:
    def __init__(self, inventory: Path, clock: Clock) -> None:
        self._path = files.lock_path("notices", inventory) / f"{os.urandom(8).hex()}.json"
        self._clock = clock
        self._descriptor: int | None = None
        self._shown, self._shown_at = Notice(), -math.inf

    def show(self, notice: Notice) -> None:
        """Call this every few seconds. If the disk is full, the notice is withdrawn."""
        now, draft = self._clock.time(), self._path.with_suffix(".new")
        if notice == self._shown and abs(now - self._shown_at) < _RENEW_S:
            return
        self._shown, self._shown_at = notice, now
        if notice == Notice():
            self.close()
            return
        try:
            for folder in (self._path.parent.parent, self._path.parent):
                folder.mkdir(mode=0o700, exist_ok=True)
            with open(draft, "wb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(msgspec.json.encode((now, notice)))
                file.flush()
                draft.replace(self._path)
                earlier, self._descriptor = self._descriptor, os.dup(file.fileno())
            if earlier is not None:
                os.close(earlier)
        except OSError:
            _remove(draft)
            self.close()

    def of_others(self) -> list[Notice]:
        found = []
        for path in sorted(self._path.parent.glob("*.json")):
            if path != self._path and (read := _read(path)) and self._clock.time() - read[0] < SILENT_AFTER_S:
                found.append(read[1])
        return found

    def close(self) -> None:
        if self._descriptor is not None:
            _remove(self._path)
            os.close(self._descriptor)
            self._descriptor = None


def _read(path: Path) -> tuple[float, Notice] | None:
    with contextlib.suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return msgspec.json.decode(file.read(), type=tuple[float, Notice])
        if os.fstat(file.fileno()).st_ino != path.stat().st_ino:
            return _read(path)  # Its process has just replaced it.
        _remove(path)
    return None


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
