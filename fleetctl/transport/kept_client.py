"""A command's side of kept connections: borrowing agents from the connection process.

Whatever goes wrong with that process before an agent is confirmed, the command connects by itself. This module imports
no SSH library, which is a large part of the time that a command saves.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from fleetctl.errors import FleetError
from fleetctl.model import Host, Login, Route
from fleetctl.transport import kept_messages as messages
from fleetctl.transport import kept_socket, logins
from fleetctl.transport.pipes import Loan, Pipes, Unreachable
from fleetctl.transport.ssh_config import Endpoint, Resolver

_GREETING_S = 1.0
_SILENCE_S = 5.0
_ANSWERS: msgspec.json.Decoder[messages.Answer] = msgspec.json.Decoder(messages.Answer)
Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class _Recording(Resolver):
    """Notes every endpoint that it is asked for."""

    def __init__(self, resolver: Resolver) -> None:
        self.seen: list[tuple[Route, Login, Endpoint]] = []
        self._resolver = resolver

    async def resolve(self, route: Route, login: Login) -> Endpoint:
        endpoint = await self._resolver.resolve(route, login)
        self.seen.append((route, login, endpoint))
        return endpoint


def _can_be_kept(host: Host) -> bool:
    return bool(host.login.persist) and not host.local and host.login.via != "openssh"


def _needs_this_process(endpoint: Endpoint) -> bool:
    """A proxy command runs in the caller's environment and terminal, and a relative path starts in its folder."""
    paths = (endpoint.key, endpoint.agent_socket, *endpoint.identity_files, *endpoint.certificate_files)
    return bool(endpoint.proxy_command) or not all(map(os.path.isabs, filter(None, paths + endpoint.known_hosts)))


class KeptConnections:
    def __init__(self, resolver: Resolver, inventory: Path, may_prompt: bool, only_reads: bool) -> None:
        """A command that `only_reads` starts nothing on a host, so the login's environment need not be checked."""
        self._resolver = resolver
        self._hello = messages.Hello("", str(inventory.absolute()), None, may_prompt, only_reads)
        self._greeting = asyncio.Lock()
        self._pass: asyncio.StreamWriter | None = None
        self._usable = True

    def begin_pass(self, listed: tuple[Host, ...] | None) -> None:
        """`listed` is all of the inventory's hosts, or None if a source has failed."""
        self.close()
        self._hello.listed = None if listed is None else [messages.for_login(h) for h in listed if _can_be_kept(h)]

    async def borrow(self, host: Host, dial_again: Callable[[], Awaitable[Pipes]]) -> Pipes | None:
        """The pipes to an agent of this command's own, or None if the command must connect by itself."""
        endpoints = await self._endpoints(host) if self._usable and _can_be_kept(host) else None
        if not (endpoints and await self._greet()):
            return None
        request = messages.Borrow(self._hello.command, messages.for_login(host), endpoints)
        stream = await self._open(request, _SILENCE_S)
        answer = stream and await self._answer(stream)
        if isinstance(answer, messages.Failed):
            code, message, fix = answer.problem.code, answer.problem.message, answer.problem.fix
            raise Unreachable(message, fix) if fix and code == "unreachable" else FleetError(code, message, fix)
        if not (stream and isinstance(answer, messages.Lent)):
            return None

        async def confirm() -> Pipes | None:
            if isinstance(await self._answer(stream), messages.Confirmed):
                return None
            pipes.close()
            return await dial_again()

        no_stderr = asyncio.StreamReader()
        no_stderr.feed_eof()
        pipes = Pipes(stream[1], stream[0], no_stderr, stream[1].close)
        pipes.route, pipes.loan = answer.route, Loan(answer.token, None if answer.confirmed else confirm)
        return pipes

    async def _endpoints(self, host: Host) -> list[tuple[Route, Login, Endpoint]] | None:
        """Resolve the routes and the jump hosts here, because ssh's config may depend on this process's environment."""
        resolver = _Recording(self._resolver)
        try:
            for route in host.routes:
                endpoint, hops = await resolver.resolve(route, host.login), 0
                while endpoint.jump:
                    endpoint = await logins.jump_endpoint(resolver, *logins.jump_key(endpoint.jump, host.login), hops)
                    hops += 1
        except FleetError:
            return None  # The command's own login reports it.
        return None if any(_needs_this_process(endpoint) for *_, endpoint in resolver.seen) else resolver.seen

    async def _greet(self) -> bool:
        async with self._greeting:
            if self._usable and not self._pass:
                self._hello.command = os.urandom(8).hex()
                stream = await self._open(self._hello, _GREETING_S, kept_socket.connect_or_start)
                self._pass = stream[1] if stream and await self._answer(stream) else None
        return self._usable

    async def _open(
        self,
        request: messages.Request,
        patience_s: float,
        connect: Callable[[], Awaitable[socket.socket | None]] | None = None,
    ) -> Stream | None:
        """Open a stream to a process of this build, and send it the request."""
        with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError, ValueError):
            data = messages.build() + messages.line(request)
            if connection := await connect() if connect else kept_socket.connect():
                reader, writer = await asyncio.open_unix_connection(sock=connection)
                on_failure.callback(writer.transport.abort)
                writer.write(data)
                async with asyncio.timeout(patience_s):
                    build = await reader.readline()
                if build == messages.build():
                    on_failure.pop_all()
                    return reader, writer
        self._usable = False
        return None

    async def _answer(self, stream: Stream) -> messages.Answer | None:
        """Wait for the next answer. The stream is closed unless that leaves a use for it."""
        answer = None
        try:
            line = b"\n"
            while line == b"\n":
                async with asyncio.timeout(_SILENCE_S):
                    line = await stream[0].readline()
            answer = _ANSWERS.decode(line)
        except (OSError, ValueError, msgspec.DecodeError):
            self._usable = False
        finally:
            if not isinstance(answer, messages.Lent | messages.Confirmed):
                stream[1].transport.abort()
        return answer

    def close(self) -> None:
        if self._pass:
            self._pass.close()
            self._pass = None
