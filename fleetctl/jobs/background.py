"""The scheduler's background tasks: the host loops, the listing and the notifications."""

import asyncio
import contextlib
from collections.abc import Coroutine, Hashable, Iterable
from typing import Any

from fleetctl.errors import FleetError


class Halt(BaseException):
    """Carries an error that ends the scheduler. An Exception would be taken for the failure of one host."""

    def __init__(self, error: FleetError) -> None:
        self.error = error


class Background:
    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}

    def start(self, key: Hashable, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[key] = asyncio.create_task(work)
        self._tasks[key].add_done_callback(lambda _: self.changed.set())

    def is_running(self, key: Hashable) -> bool:
        return key in self._tasks and not self._tasks[key].done()

    async def finished(self, key: Hashable) -> None:
        if self.is_running(key):
            await asyncio.wait([self._tasks[key]])

    def cancel(self, key: Hashable) -> None:
        if task := self._tasks.pop(key, None):
            task.cancel()

    async def pause(self, seconds: float) -> None:
        """Wait until something has changed, or for this long. Raises the error of any task that has failed."""
        with contextlib.suppress(TimeoutError):
            # Python 3.11's `wait_for` would swallow a Ctrl-C that comes together with a change.
            async with asyncio.timeout(seconds):
                await self.changed.wait()
        self.changed.clear()
        for key in [key for key, task in self._tasks.items() if task.done()]:
            if not (task := self._tasks.pop(key)).cancelled():
                task.result()

    async def stop(self, keys: Iterable[Hashable]) -> None:
        tasks = [self._tasks.pop(key) for key in keys if key in self._tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def close(self) -> None:
        await self.stop(list(self._tasks))
