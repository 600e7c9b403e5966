"""The background scheduler's end of its FIFO."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from fleetctl.jobs.queueing import Message, bell_path, sign_lock


class Bell:
    def __init__(self, inventory: Path, lock: int, fifo: int) -> None:
        """`lock` and `fifo` are the descriptors that the scheduler was started with."""
        self._path = bell_path(inventory)
        self._lock, self._fifo = lock, fifo
        self._unread = b""
        self.secrets: dict[str, dict[str, str]] = {}
        """By owner, those that came with a job."""
        self.own_secrets: dict[str, str] = {}
        self._leave_by = 0.0
        for descriptor in (lock, fifo):
            os.set_inheritable(descriptor, False)
        os.set_blocking(fifo, False)
        sign_lock(lock)

    def listen(self, on_ring: Callable[[], None]) -> None:
        def rung() -> None:
            self.read()
            on_ring()

        asyncio.get_running_loop().add_reader(self._fifo, rung)

    def read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._fifo, 1 << 16):
                self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        for line in lines:
            with contextlib.suppress(msgspec.DecodeError):
                message = msgspec.json.decode(line, type=Message)
                self.secrets |= message.secrets
                self.own_secrets |= message.own_secrets
                self._leave_by = max(self._leave_by, message.leave_by)

    def must_leave(self, now: float) -> bool:
        """If the lock's file has been deleted, a second scheduler could start."""
        return now < self._leave_by or os.fstat(self._lock).st_nlink == 0

    def fall_silent_if(self, is_idle: Callable[[], bool]) -> bool:
        """Take the FIFO away, and put it back unless there is still nothing to do.

        A job is queued before the FIFO is opened. So either we see the job, or its command starts another scheduler.
        """
        aside = self._path.with_suffix(".away")
        with contextlib.suppress(OSError):
            self._path.replace(aside)
        idle = is_idle()
        with contextlib.suppress(OSError):
            aside.replace(self._path) if not idle else aside.unlink()
        return idle
