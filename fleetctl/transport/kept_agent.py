"""One kept connection and the agent that rests on it, as the connection process sees them.

Each command is served by a new fork of that agent (`agent/resting.py`). Its bytes pass through here unread. Only a
command that says goodbye leaves the connection open. After anything else it is closed, which frees the host lock just
as it does when a command has connected by itself.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable
from typing import Self

from fleetctl.agent.resting import LOGIN_VARIABLE
from fleetctl.model import Host
from fleetctl.transport import bootstrap
from fleetctl.transport.channel import GOODBYE, Channel
from fleetctl.transport.connections import Connections
from fleetctl.transport.pipes import Pipes

_CHECKSUM = f"{LOGIN_VARIABLE}=$({{ export -p; umask; ulimit -a; }} 2>/dev/null | cksum 2>/dev/null); "
_PATIENCE_S = (1.0, 3.0)
"""The least and the most time that a kept connection gets to answer."""


class KeptAgent:
    def __init__(self, host: Host, pipes: Pipes, token: str, checksum: str, login_s: float) -> None:
        self.host = host
        self.route = pipes.route
        self.token = token
        self.closed = False
        self.on_close: Callable[[], None] = lambda: None
        self._pipes = pipes
        self._checksum = checksum
        # Waiting for longer than a new login takes would gain nothing.
        self._patience_s = min(max(login_s, _PATIENCE_S[0]), _PATIENCE_S[1])
        self._unread = b""
        self._rests = asyncio.Event()
        self._rests.set()
        self._watch: asyncio.Task[None] | None = None

    @classmethod
    async def start(cls, connections: Connections, host: Host) -> Self:
        """Log in and start the agent. The errors are those of a command that connects by itself."""
        began = time.monotonic()
        command = bootstrap.command(host.login.python, f"{_CHECKSUM}export {LOGIN_VARIABLE}; ")
        pipes = await connections.start_in_turn(host, command)
        channel = Channel(pipes, host.login.timeout_s)
        try:
            checksum = await channel.call("rest", str)
        except BaseException:
            channel.close()
            raise
        channel.detach()
        return cls(host, pipes, channel.token, checksum, time.monotonic() - began)

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # The next read reports the failure.
            self._pipes.stdin.write(data)

    def ping(self) -> None:
        """Keep a resting agent from leaving. While it is lent, only its command's own heartbeats count."""
        if self._rests.is_set():
            self._write(b"\n")

    async def _skip_past(self, kind: str) -> None:
        frame = f'{self.token}{{"{kind}":1}}\n'.encode()
        while frame not in self._unread:
            data = await self._pipes.read()
            if not data:
                raise EOFError
            self._unread = self._unread[-len(frame) :] + data
        self._unread = self._unread.partition(frame)[2]

    async def fork(self) -> bool:
        """Ask for a new agent, once the last command's has left. Returns False if the connection is of no more use."""
        if self._watch:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._patience_s):
                    await self._rests.wait()
            self._watch.cancel()
            await asyncio.wait([self._watch])
        if self.closed or not self._rests.is_set():
            return False
        self._rests.clear()
        self._write(b'{"op":"fork"}\n')
        return True

    async def has_forked(self) -> bool:
        """Whether the new agent answers, and soon. A connection can die in silence, as when a laptop has slept."""
        with contextlib.suppress(EOFError, OSError):
            async with asyncio.timeout(self._patience_s):
                await self._skip_past("forked")
            return True
        return False

    async def has_same_environment(self) -> bool:
        """Run the login shell again, to see whether it still gives the variables and limits that the agent has."""
        assert self._pipes.run_beside
        with contextlib.suppress(Exception):  # The server may allow one session only, or the connection may be lost.
            async with asyncio.timeout(self.host.login.timeout_s):
                output = await self._pipes.run_beside(f"sh -c '{_CHECKSUM}echo {self.token} ${LOGIN_VARIABLE}'")
            found = re.search(rf"{self.token} (\d+ \d+)", output.decode(errors="replace"))
            return bool(found and found[1] == self._checksum)
        return False

    async def pass_requests(self, reader: asyncio.StreamReader) -> bytes | None:
        """Pass on what the command sends. If it says goodbye, its last bytes are returned, for `rest` to send."""
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 18):
                if data.endswith(GOODBYE):
                    return data
                self._write(data)
        return None

    async def pass_replies(self, writer: asyncio.StreamWriter, confirmed: bool) -> None:
        """Pass on what the agent sends, until either end has gone."""
        with contextlib.suppress(EOFError, OSError):
            if not confirmed:
                await self._skip_past("forked")
            data, self._unread = self._unread, b""
            while data := data or await self._pipes.read():
                writer.write(data)
                data = b""
                await writer.drain()

    def rest(self, last_bytes: bytes) -> None:
        self._write(last_bytes)
        self._watch = asyncio.create_task(self._watch_rest())

    async def _watch_rest(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            async with asyncio.timeout(self.host.login.timeout_s):
                await self._skip_past("resting")
            self._rests.set()
            while await self._pipes.read():
                pass
        self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._rests.set()
            self._pipes.close()
            self.on_close()
