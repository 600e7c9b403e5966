"""The connection process, which keeps connections open between commands and lends their agents out.

It reads no inventory, no ssh config and no secret, and it writes no log. Each command says how to reach its hosts. A
connection serves one command at a time, so a second command at the same time gets a new one.
"""

import asyncio
import contextlib
import os
import resource
import socket
import sys
import time
from collections.abc import Awaitable
from typing import NamedTuple, NoReturn, TypeVar

import msgspec

from fleetctl.errors import FleetError
from fleetctl.transport import asyncssh_backend as asyncssh_backend  # An upgrade may replace these files later.
from fleetctl.transport import kept_messages as messages
from fleetctl.transport import kept_socket
from fleetctl.transport import trim as trim
from fleetctl.transport.connections import Connections
from fleetctl.transport.identities import Identities
from fleetctl.transport.kept_agent import KeptAgent
from fleetctl.transport.kept_credentials import Credentials, stamp
from fleetctl.transport.pins import Pins

T = TypeVar("T")

_TICK_S = 1.0
_PING_S = 15.0
_FIRST_COMMAND_S = 10.0
_REQUESTS: msgspec.json.Decoder[messages.Request] = msgspec.json.Decoder(messages.Request)


class _NeedsTerminal(Exception):
    """A key needs its passphrase, which only the command can ask for."""


def _ask_passphrase(_: str) -> NoReturn:
    raise _NeedsTerminal


class _Command:
    """One pass of a command. Its logins read the keys afresh, and share their jump hosts."""

    def __init__(self, hello: messages.Hello) -> None:
        self.hello = hello
        self.connections = Connections()
        self.connections.ask_passphrase = _ask_passphrase if hello.may_prompt else None
        self._identities = Identities(None)
        self._asking = asyncio.Lock()
        self._users = 1
        self._closing: asyncio.Task[None] | None = None

    async def keys_in_ssh_agents(self, request: messages.Borrow) -> list[bytes]:
        async with self._asking:
            paths = [endpoint.agent_socket for *_, endpoint in request.endpoints]
            return [key.public_data for path in paths for key in await self._identities.keys_in_agent(path)]

    def hold(self) -> None:
        """The connections to its jump hosts stay for as long as the command does, or any connection that it made."""
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._identities.close()
            self._closing = asyncio.create_task(self.connections.close())


class _Slot(NamedTuple):
    inventory: str
    host: str
    ssh_agents: tuple[str | None, ...]
    """A shell and cron have different SSH agents, so neither may use the other's login."""


class _Kept(NamedTuple):
    agent: KeptAgent
    request: messages.Borrow
    key_files: object
    keys_in_ssh_agents: list[bytes]
    host_keys: object
    until: float = 0.0
    """By the wall clock, which goes on while the machine sleeps."""


class _Process:
    def __init__(self) -> None:
        self._commands: dict[str, _Command] = {}
        self._resting: dict[_Slot, _Kept] = {}
        self._credentials = Credentials()
        self._streams = 0
        self._until = time.time() + _FIRST_COMMAND_S
        self._was_used = False
        self._outdated = False

    async def serve(self, lock: int) -> None:
        """Return when the process has no more use."""
        path, pins = kept_socket.socket_path(), Pins().path
        messages.build()
        path.unlink(missing_ok=True)
        with contextlib.closing(
            await asyncio.start_unix_server(self._accept, path, limit=messages.MAX_LINE_BYTES, backlog=socket.SOMAXCONN)
        ):
            pinged_at, pins_seen = time.monotonic(), stamp(pins)
            while self._streams or (time.time() < self._until and not self._outdated and _is_reachable(lock)):
                await asyncio.sleep(_TICK_S)
                ping, pins_before, pins_seen = time.monotonic() - pinged_at >= _PING_S, pins_seen, stamp(pins)
                pinged_at = time.monotonic() if ping else pinged_at
                self._look_after_connections(ping, check=ping or pins_seen != pins_before)
        for slot in list(self._resting):
            self._end(slot)

    def _look_after_connections(self, ping: bool, check: bool) -> None:
        for slot, kept in list(self._resting.items()):
            if kept.agent.closed or time.time() >= kept.until or (check and not self._has_same_keys(kept)):
                self._end(slot)
            elif ping:
                kept.agent.ping()

    def _end(self, slot: _Slot) -> None:
        self._resting.pop(slot).agent.close()

    def _has_same_keys(self, kept: _Kept) -> bool:
        now = self._credentials.key_files(kept.request), self._credentials.host_keys(kept.request)
        return now == (kept.key_files, kept.host_keys)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if kept_socket.peer(writer.get_extra_info("socket"))[1] != os.geteuid():
                return
            self._streams += 1
            try:
                writer.write(messages.build())
                if (build := await reader.readline()) != messages.build():
                    # This makes way for a process of the newly installed version.
                    self._outdated |= bool(build)
                    return
                request = _REQUESTS.decode(await reader.readline())
                if isinstance(request, messages.Hello):
                    await self._follow(request, reader, writer)
                elif command := self._commands.get(request.command):
                    await self._lend(command, request, reader, writer)
                else:
                    writer.write(messages.line(messages.Declined()))
            finally:
                self._streams -= 1

    async def _follow(self, hello: messages.Hello, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """End the connections that the inventory no longer has, and know the command until its stream closes."""
        listed = set(hello.listed or ())
        for slot, kept in list(self._resting.items()):
            if hello.listed is not None and slot.inventory == hello.inventory and kept.agent.host not in listed:
                self._end(slot)
        self._commands[hello.command] = _Command(hello)
        try:
            writer.write(messages.line(messages.Confirmed()))
            await reader.read()
        finally:
            self._commands.pop(hello.command).release()

    async def _lend(
        self, command: _Command, request: messages.Borrow, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        ssh_agents = tuple(endpoint.agent_socket for *_, endpoint in request.endpoints)
        slot, kept = _Slot(command.hello.inventory, request.host.name, ssh_agents), None
        command.hold()
        try:
            kept, is_new = await _with_beats(self._obtain(slot, command, request), reader, writer)
            writer.write(messages.line(messages.Lent(kept.agent.token, kept.agent.route, is_new)))
            await _relay(kept.agent, reader, writer, is_new, command.hello.only_reads)
        except _NeedsTerminal:
            writer.write(messages.line(messages.Declined()))
        except FleetError as error:
            ours = error.code == "controller"  # The command may not be short of what this process is.
            writer.write(messages.line(messages.Declined() if ours else messages.Failed(error.problem())))
        finally:
            command.release()
            until = time.time() + (request.host.login.persist or 0)
            self._until, self._was_used = max(until, self._until if self._was_used else 0), True
            if kept and not kept.agent.closed:
                if slot in self._resting:
                    self._end(slot)
                self._resting[slot] = kept._replace(until=until)

    async def _obtain(self, slot: _Slot, command: _Command, request: messages.Borrow) -> tuple[_Kept, bool]:
        """A connection on which a new agent has been asked for, and whether it comes from a new login."""
        in_ssh_agents = await command.keys_in_ssh_agents(request)
        if kept := self._resting.pop(slot, None):
            with contextlib.ExitStack() as unless_used:
                unless_used.callback(kept.agent.close)
                before = kept.request.host, kept.request.endpoints, kept.keys_in_ssh_agents
                same = before == (request.host, request.endpoints, in_ssh_agents) and self._has_same_keys(kept)
                if same and time.time() < kept.until and await kept.agent.fork():
                    unless_used.pop_all()
                    return kept, False
        for resolved in request.endpoints:
            command.connections.resolver.learn(*resolved)
        key_files = self._credentials.key_files(request)
        agent = await KeptAgent.start(command.connections, request.host)
        command.hold()
        agent.on_close = command.release
        await agent.fork()
        # The host's keys are read after the login, which may have pinned one.
        return _Kept(agent, request, key_files, in_ssh_agents, self._credentials.host_keys(request)), True


async def _with_beats(work: Awaitable[T], reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> T:
    """Show the waiting command that this process is not stuck. If the command goes, the work is given up."""
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=messages.BEAT_S))[0]:
            if reader.at_eof() or writer.is_closing():
                raise ConnectionAbortedError
            writer.write(b"\n")
        return task.result()
    finally:
        task.cancel()


async def _is_fit(agent: KeptAgent, only_reads: bool) -> bool:
    environment = None if only_reads else asyncio.create_task(agent.has_same_environment())
    try:
        return await agent.has_forked() and (environment is None or await environment)
    finally:
        if environment:
            environment.cancel()


async def _relay(
    agent: KeptAgent, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, is_new: bool, only_reads: bool
) -> None:
    """Join a command to its agent until one of them has gone. A kept agent's replies wait until it has proved fit."""

    async def answer() -> None:
        if not is_new:
            fit = await _with_beats(_is_fit(agent, only_reads), reader, writer)
            writer.write(messages.line(messages.Confirmed() if fit else messages.Declined()))
            if not fit:
                return
        await agent.pass_replies(writer, confirmed=not is_new)

    requests, replies = asyncio.create_task(agent.pass_requests(reader)), asyncio.create_task(answer())
    await asyncio.wait([requests, replies], return_when=asyncio.FIRST_COMPLETED)
    last_bytes = requests.result() if requests.done() and not replies.done() else None
    requests.cancel()
    replies.cancel()
    await asyncio.wait([requests, replies])
    if last_bytes:
        agent.rest(last_bytes)
    else:
        agent.close()


def _is_reachable(lock: int) -> bool:
    """If someone has cleaned /tmp, neither a command nor `disconnect` can find this process."""
    return kept_socket.has_folder(lock) and kept_socket.socket_path().exists()


def main(lock: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.umask(0o077)
    try:
        asyncio.run(_Process().serve(lock))
    finally:
        kept_socket.remove_folder(lock)


if __name__ == "__main__":
    main(int(sys.argv[1]))
