"""A running command's streams, the same for every way of reaching a host."""

import asyncio
import contextlib
import errno
from collections.abc import Callable, Mapping
from typing import Protocol

from fleetctl import shell
from fleetctl.errors import FleetError
from fleetctl.model import Route

_COMPLAINT_BYTES = 4096


class Readable(Protocol):
    async def read(self, n: int, /) -> bytes: ...


class Writable(Protocol):
    def write(self, data: bytes, /) -> None: ...
    async def drain(self) -> None: ...


class Unreachable(FleetError):
    """No answer, as opposed to an answer that we cannot use."""

    def __init__(self, message: str, fix: str = "check that the host is up and its address is right") -> None:
        super().__init__("unreachable", message, fix)


class Pipes:
    def __init__(self, stdin: Writable, stdout: Readable, stderr: Readable, close: Callable[[], None]) -> None:
        self.stdin = stdin
        self.stdout = stdout
        self.route: Route | None = None
        """The one that answered."""
        self.diagnose: Callable[[bytes], FleetError | None] = lambda _: None
        """Reads a transport's own failure out of stderr."""
        self.patience_s = 0.0
        """Extra time for the first answer, where the login is still to come."""
        self._close = close
        self._complaint = b""
        self._listener = asyncio.create_task(self._listen(stderr))

    async def _listen(self, stderr: Readable) -> None:
        with contextlib.suppress(Exception):  # A broken connection is noticed on stdout.
            while data := await stderr.read(1 << 16):
                self._complaint = (self._complaint + data)[-_COMPLAINT_BYTES:]

    async def complaint(self) -> bytes:
        """The end of stderr."""
        await asyncio.wait([self._listener], timeout=0.5)
        return self._complaint

    def close(self) -> None:
        self._listener.cancel()
        self._close()


async def spawn(*argv: str, env: Mapping[str, str] | None = None, detach: bool = True) -> Pipes:
    """A local process. Detached, it is out of reach of Ctrl-C, and of the terminal's prompts."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=detach
    )
    assert process.stdin and process.stdout and process.stderr
    return Pipes(process.stdin, process.stdout, process.stderr, lambda: shell.release(process))


def local_fault(error: OSError) -> FleetError | None:
    if error.errno not in (errno.EMFILE, errno.ENFILE):
        return None
    return FleetError("controller", "this machine has run out of file descriptors", "raise `ulimit -Hn`")
