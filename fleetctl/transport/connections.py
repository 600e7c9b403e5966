"""One channel to each host's agent. The number open is limited, and idle channels are kept for the next pass."""

import asyncio
import contextlib
import importlib
import resource
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fleetctl import shell
from fleetctl.errors import FleetError
from fleetctl.model import Host, Route
from fleetctl.transport import bootstrap
from fleetctl.transport.channel import Channel
from fleetctl.transport.early_socket import EarlySocket
from fleetctl.transport.pace import Pace
from fleetctl.transport.pipes import Pipes, Unreachable, out_of_descriptors, spawn
from fleetctl.transport.ssh_config import Endpoint, Resolver

if TYPE_CHECKING:
    from fleetctl.transport.asyncssh_backend import AsyncsshBackend
    from fleetctl.transport.kept_client import KeptConnections
    from fleetctl.transport.openssh_backend import OpensshBackend

MAX_OPEN = 4096
_FIRST_ROUTE_S = 5.0
_DESCRIPTORS_PER_HOST = 3


def _capacity() -> int:
    """Raise the limit on open files as far as needed, and return how many hosts can be connected at once."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if sys.platform == "darwin" else MAX_OPEN * _DESCRIPTORS_PER_HOST + 64
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return MAX_OPEN if soft < 0 else max(1, min(MAX_OPEN, (soft - 64) // _DESCRIPTORS_PER_HOST))


class Connections:
    def __init__(self, raise_limit: bool = True) -> None:
        self.resolver = Resolver()
        self.ask_passphrase: Callable[[str], str | None] | None = None
        self.kept: KeptConnections | None = None
        """If this is set, the hosts that have `persist` are reached through it."""
        self._transports: dict[str, AsyncsshBackend | OpensshBackend] = {}
        self._idle: dict[tuple[object, str], Channel] = {}
        self._capacity = _capacity() if raise_limit else 1
        self._in_use = 0
        self._slots = asyncio.Semaphore(self._capacity)
        self._pace = Pace()
        self._importing: asyncio.Task[ModuleType] | None = None

    def begin_pass(self, hosts: tuple[Host, ...], forget: bool) -> None:
        """Prepare for another pass over the hosts. With `forget`, close the channels of hosts that are not listed."""
        if forget:
            listed = {_key(host) for host in hosts}
            for key in [key for key in self._idle if key[0] not in listed]:
                self._idle.pop(key).close()
        for transport in self._transports.values():
            transport.begin_pass()
        if self.kept:
            self.kept.begin_pass(hosts if forget else None)

    async def whereabouts(self, host: Host, answered: Route | None = None) -> tuple[str | None, int | None, str | None]:
        """The address, port and user that were used to connect to a host, or that would be."""
        if host.local:
            return "local", None, shell.user_name()
        if not host.routes:
            return None, None, None
        route = answered or host.routes[0]
        try:
            endpoint = await self.resolver.resolve(route, host.login)
        except FleetError:
            return route.address, route.port, host.login.user
        return endpoint.address, endpoint.port, endpoint.user

    @contextlib.asynccontextmanager
    async def visit(self, host: Host, lane: str = "") -> AsyncIterator[Channel]:
        """Lend the caller the channel to a host's agent, connecting if necessary.

        The first request must only read, because it is sent again if a reused connection turns out to be dead.
        Work that goes on beside other work on the host names a `lane`, and has that lane's own channel.
        """
        key = _key(host), lane
        async with self._slots:
            agent = self._idle.pop(key, None)
            self._in_use += 1
            try:
                while self._idle and self._in_use + len(self._idle) > self._capacity:
                    self._idle.pop(next(iter(self._idle))).close()
                if agent:
                    agent.reconnect = lambda: self._dial(host)
                else:
                    agent = Channel(await self._dial(host), host.login.timeout_s)
                yield agent
                await agent.confirm()
            except BaseException:
                if agent:
                    agent.close()  # The agent may hold the host lock, and closing releases it.
                raise
            finally:
                self._in_use -= 1
            if agent.closed or key in self._idle:
                agent.close()
            else:
                self._idle[key] = agent

    async def _dial(self, host: Host) -> Pipes:
        return await self._in_turn(host, lambda: self._open(host))

    async def start_in_turn(self, host: Host, command: str) -> Pipes:
        """Start another command than the usual agent, at the pace of all logins."""
        return await self._in_turn(host, lambda: self._start_over_ssh(host, command))

    async def _in_turn(self, host: Host, connect: Callable[[], Coroutine[Any, Any, Pipes]]) -> Pipes:
        turn, pipes = await self._pace.take(host.login.timeout_s), None
        try:
            pipes = await asyncio.create_task(connect(), context=turn.context())
            pipes.turn = turn
            turn.heard()
            return pipes
        except OSError as error:
            raise out_of_descriptors(error) or FleetError(
                "controller", f"cannot connect: {error}", "check this machine"
            ) from None
        finally:
            if pipes is None or pipes.loan:
                turn.end(answered=False)

    async def _open(self, host: Host) -> Pipes:
        if host.local:
            if sys.platform != "linux":
                raise FleetError("not_linux", "`local` needs Linux, and this machine is not", "list Linux hosts")
            return await spawn("sh", "-c", bootstrap.script(host.login.python or sys.executable))
        borrowed = await self.kept.borrow(host, lambda: self._dial(host)) if self.kept else None
        return borrowed or await self._start_over_ssh(host, bootstrap.command(host.login.python))

    async def _start_over_ssh(self, host: Host, command: str) -> Pipes:
        """Log in by the first route that answers, and start a command."""
        timeout_s = host.login.timeout_s
        for route in host.routes:
            last = route is host.routes[-1]
            endpoint = await self.resolver.resolve(route, host.login)
            try:
                limit_s = timeout_s if last else min(timeout_s, _FIRST_ROUTE_S)
                pipes = await self._start(host, endpoint, command, limit_s)
            except Unreachable:
                if last:
                    raise
            else:
                pipes.route = route
                return pipes
        raise Unreachable("it has no SSH address")

    async def _start(self, host: Host, endpoint: Endpoint, command: str, timeout_s: float) -> Pipes:
        via = host.login.via or "asyncssh"
        if via == "openssh" and via not in self._transports:
            from fleetctl.transport.openssh_backend import OpensshBackend

            self._transports[via] = OpensshBackend(self.resolver, may_prompt=self.ask_passphrase is not None)
        if via in self._transports:
            return await self._transports[via].start(host, endpoint, command, timeout_s)
        early = None if endpoint.jump or endpoint.proxy_command else EarlySocket(endpoint.address, endpoint.port)
        try:
            return await (await self._load_asyncssh()).start(host, endpoint, command, timeout_s, early)
        finally:
            if early:
                early.close()

    async def _load_asyncssh(self) -> "AsyncsshBackend":
        """The import runs in a thread, so that the first hosts can be dialled meanwhile."""
        name = "fleetctl.transport.asyncssh_backend"
        if self._importing is None:
            self._importing = asyncio.ensure_future(asyncio.to_thread(importlib.import_module, name))
        await asyncio.shield(self._importing)
        from fleetctl.transport.asyncssh_backend import AsyncsshBackend

        if not isinstance(backend := self._transports.get("asyncssh"), AsyncsshBackend):
            backend = self._transports["asyncssh"] = AsyncsshBackend(self.resolver, self.ask_passphrase)
        return backend

    async def ssh_arguments(self, host: Host, terminal: bool) -> list[str]:
        """The ssh command for an interactive login. If the host has several routes, it uses the one that answers."""
        from fleetctl.transport.openssh_backend import OpensshBackend

        route = host.routes[0]
        if len(host.routes) > 1:
            with contextlib.closing(await self._dial(host)) as pipes:
                route = pipes.route or route
        endpoint = await self.resolver.resolve(route, host.login)
        argv = await OpensshBackend(self.resolver, may_prompt=True).arguments(endpoint, host.login, host.instance)
        return [*argv, *(["-t"] if terminal else []), "--", endpoint.alias]

    async def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].finish()
        if self.kept:
            self.kept.close()
        while self._transports:
            self._transports.popitem()[1].close()
        # Let the transports finish closing before the loop does.
        await asyncio.sleep(0.005)
        await shell.await_released()


def _key(host: Host) -> object:
    return host.name, host.instance, host.routes, host.login
