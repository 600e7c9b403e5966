"""Ports on this machine's loopback that lead to ports on a host's loopback."""

import asyncio
import contextlib
import errno
import functools
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

from fleetctl.errors import FleetError

LOOPBACK = "127.0.0.1"


class Forward(NamedTuple):
    local: int
    remote: int


@contextlib.contextmanager
def ports_kept(forwards: Sequence[Forward]) -> Iterator[None]:
    """Keep other programs from taking the local ports."""
    with contextlib.ExitStack() as stack:
        for forward in forwards:
            try:
                stack.enter_context(socket.create_server((LOOPBACK, forward.local)))
            except OSError as error:
                raise _unusable(forward, error) from None
        yield


def _unusable(forward: Forward, error: OSError) -> FleetError:
    why = "is in use" if error.errno == errno.EADDRINUSE else "cannot be opened by this user"
    other = forward.local + (10_000 if forward.local < 50_000 else -1)
    fix = f"choose another for this end, as in --forward {other}:{forward.remote}"
    return FleetError("port", f"port {forward.local} of this machine {why}", fix)


def ssh_options(forwards: Sequence[Forward]) -> list[str]:
    """A master connection is not used, because it would keep the ports after the session has ended."""
    options = [word for local, remote in forwards for word in ("-L", f"{LOOPBACK}:{local}:localhost:{remote}")]
    return options and [*options, "-o", "ExitOnForwardFailure=yes", "-o", "ControlPath=none"]


@contextlib.asynccontextmanager
async def relayed(forwards: Sequence[Forward]) -> AsyncIterator[None]:
    """Forward the ports within this machine. One that leads to itself needs nothing."""
    with contextlib.ExitStack() as stack:
        for forward in (forward for forward in forwards if forward.local != forward.remote):
            try:
                server = await asyncio.start_server(functools.partial(_relay, forward.remote), LOOPBACK, forward.local)
            except OSError as error:
                raise _unusable(forward, error) from None
            stack.callback(server.close)
        yield


async def _relay(port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # asyncio prints a traceback for a handler that ends by being cancelled.
    with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
        far_reader, far_writer = await asyncio.open_connection("localhost", port)
        with contextlib.closing(far_writer):
            await asyncio.gather(_pass_on(reader, far_writer), _pass_on(far_reader, writer))


async def _pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.write_eof()
