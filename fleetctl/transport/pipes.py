"""The stdin, stdout and stderr of a running command, in one form for every backend."""

import asyncio
import contextlib
import errno
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, Protocol

from fleetctl import shell
from fleetctl.errors import FleetError
from fleetctl.model import Route
from fleetctl.transport.pace import Turn

_STDERR_TAIL_BYTES = 4096


class Readable(Protocol):
    async def read(self, n: int, /) -> bytes: ...


class Writable(Protocol):
    def write(self, data: bytes, /) -> None: ...


class Unreachable(FleetError):
    """The host did not answer, or the connection to it was lost."""

    def __init__(self, message: str, fix: str = "check that the host is up and its address is right") -> None:
        super().__init__("unreachable", message, fix)


class Loan(NamedTuple):
    """Comes with the pipes to an agent that is running already, on a kept connection."""

    token: str
    confirm: Callable[[], Awaitable["Pipes | None"]] | None
    """Waits until the agent has proved to be there and up to date. If it is not, this returns other pipes."""


class Pipes:
    def __init__(self, stdin: Writable, stdout: Readable, stderr: Readable, close: Callable[[], None]) -> None:
        self.stdin = stdin
        self.route: Route | None = None
        """The route over which the host was reached."""
        self.process: asyncio.subprocess.Process | None = None
        self.loan: Loan | None = None
        self.turn: Turn | None = None
        self.run_beside: Callable[[str], Awaitable[bytes]] | None = None
        """Runs another command on the same connection, and returns the end of its output."""
        self._stdout = stdout
        self._peeked = b""
        self._close = close
        self._stderr_tail = b""
        self._listener = asyncio.create_task(self._listen(stderr))

    async def read(self) -> bytes:
        data, self._peeked = self._peeked, b""
        return data or await self._stdout.read(1 << 18)

    async def has_output(self) -> bool:
        """Wait until stdout has data or is closed, and say whether it has data. The data stays unread."""
        self._peeked = await self.read()
        return bool(self._peeked)

    async def exit_status(self) -> int | None:
        """Wait for a local process to exit. This polls, because `wait` also waits for pipes that a child keeps open."""
        while self.process and self.process.returncode is None:
            await asyncio.sleep(0.005)
        return self.process.returncode if self.process else None

    async def _listen(self, stderr: Readable) -> None:
        with contextlib.suppress(Exception):  # A broken connection is noticed on stdout.
            while data := await stderr.read(1 << 16):
                self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_BYTES:]

    async def stderr_tail(self) -> bytes:
        """The last few kilobytes of stderr, after a short wait for it to close."""
        await asyncio.wait([self._listener], timeout=0.5)
        return self._stderr_tail

    def close(self) -> None:
        if self.turn:
            self.turn.end(answered=False)
        self._listener.cancel()
        self._close()


async def spawn(*argv: str, env: Mapping[str, str] | None = None, detach: bool = True) -> Pipes:
    """Start a local process. With `detach`, it gets no Ctrl-C from the terminal and cannot prompt there."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=detach
    )
    assert process.stdin and process.stdout and process.stderr
    pipes = Pipes(process.stdin, process.stdout, process.stderr, lambda: shell.release(process))
    pipes.process = process
    return pipes


def out_of_descriptors(error: OSError) -> FleetError | None:
    """The error to show if the controller has run out of file descriptors, and otherwise None."""
    if error.errno not in (errno.EMFILE, errno.ENFILE):
        return None
    return FleetError("controller", "this machine has run out of file descriptors", "raise `ulimit -Hn`")
