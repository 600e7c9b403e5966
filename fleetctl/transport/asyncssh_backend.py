"""The default SSH backend, which runs asyncssh inside the controller's process."""

import asyncio
import contextlib
import functools
import itertools
import os
import socket

import asyncssh

from fleetctl.errors import FleetError
from fleetctl.model import Host, Login
from fleetctl.text import excerpt
from fleetctl.transport import logins, pace
from fleetctl.transport.early_socket import EarlySocket
from fleetctl.transport.fast_auth import FastAuthClient
from fleetctl.transport.identities import AskPassphrase, Identities
from fleetctl.transport.pipes import Pipes, Unreachable, out_of_descriptors
from fleetctl.transport.ssh_config import Endpoint, Resolver
from fleetctl.transport.trust import Trust

Connection = asyncssh.SSHClientConnection
_SLOWEST_LOGIN = 4


class _Session(asyncssh.SSHClientSession[bytes]):
    def __init__(self) -> None:
        self.stdout, self.stderr = asyncio.StreamReader(1 << 20), asyncio.StreamReader()

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        # With this, the reader pauses the SSH channel when its buffer is full.
        self.stdout.set_transport(chan)  # type: ignore[arg-type]

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        (self.stderr if datatype else self.stdout).feed_data(data)

    def eof_received(self) -> bool:
        self.connection_lost(None)
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self.stdout.feed_eof()
        self.stderr.feed_eof()


class AsyncsshBackend:
    def __init__(self, resolver: Resolver, ask: AskPassphrase | None) -> None:
        self._resolver = resolver
        self._ask = ask
        self._trust = Trust()
        self._identities = Identities(ask)
        self._jumps: dict[tuple[str, Login], asyncio.Task[Connection]] = {}

    def begin_pass(self) -> None:
        """Give jump hosts and keys that failed another chance, and read known_hosts again."""
        self._trust = Trust()
        self._identities.forget_failures()
        self._jumps = {key: task for key, task in self._jumps.items() if not task.done() or _usable(task)}

    async def start(
        self, host: Host, endpoint: Endpoint, command: str, timeout_s: float, early: EarlySocket | None = None
    ) -> Pipes:
        tunnel = await self._jump(endpoint.jump, host.login, 0) if endpoint.jump else None
        connection = await self._log_in(endpoint, tunnel, host.instance, host.name, timeout_s, early)
        try:
            # Sending input early would save no time, because OpenSSH accepts none until it has answered this request.
            async with asyncio.timeout(host.login.timeout_s):
                stdin, channel = await connection.create_session(_Session, command, encoding=None, request_pty=False)
        except BaseException as error:
            connection.abort()
            if isinstance(error, asyncssh.ChannelOpenError) and error.code != asyncssh.OPEN_CONNECT_FAILED:
                message = f"the server refuses to run a command: {excerpt(error.reason)}"
                raise FleetError("login", message, "check that `ssh HOST true` works") from None
            if isinstance(error, asyncssh.Error | OSError):
                raise Unreachable("the connection was lost after the login") from None
            raise
        assert isinstance(channel, _Session)
        pipes = Pipes(stdin, channel.stdout, channel.stderr, connection.close)
        pipes.run_beside = functools.partial(_end_of_output, connection)
        return pipes

    async def _jump(self, chain: str, login: Login, hops: int) -> Connection:
        """Return the connection to a jump host. All hosts behind that jump host share it."""
        key = logins.jump_key(chain, login)
        task = self._jumps.get(key)
        if task is None or (task.done() and not task.cancelled() and not task.exception() and not _usable(task)):
            task = self._jumps[key] = asyncio.create_task(self._open_jump(*key, hops))
        try:
            return await asyncio.shield(task)
        except FleetError as error:
            raise logins.at_jump_host(chain, error) from None

    async def _open_jump(self, chain: str, login: Login, hops: int) -> Connection:
        endpoint = further = await logins.jump_endpoint(self._resolver, chain, login, hops)
        # Follow the chain to its end first, because jump hosts that form a loop would wait for each other forever.
        for depth in itertools.count(hops + 1):
            if not further.jump:
                break
            further = await logins.jump_endpoint(self._resolver, further.jump, login, depth)
        tunnel = await self._jump(endpoint.jump, login, hops + 1) if endpoint.jump else None
        return await self._log_in(endpoint, tunnel, None, chain.rpartition(",")[2], login.timeout_s)

    async def _log_in(
        self,
        endpoint: Endpoint,
        tunnel: Connection | None,
        instance: str | None,
        name: str,
        timeout_s: float,
        early: EarlySocket | None = None,
    ) -> Connection:
        """`timeout_s` limits the server's silence. A login that is slow, and moves, has some times as long."""
        try:
            keys, no_key = await self._identities.offer(endpoint), None
        except FleetError as error:
            if endpoint.key:
                raise
            keys, no_key = [], error  # The server may need none, as with Tailscale SSH.
        expected = self._trust.expect(endpoint, instance, name)

        async def connect(client: FastAuthClient) -> Connection:
            return await asyncssh.connect(
                endpoint.address,
                endpoint.port,
                username=endpoint.user,
                config=None,
                tunnel=tunnel,
                sock=await early.take() if early else None,
                # asyncssh treats a proxy command's stderr as SSH data, and disconnects when it closes. So the command's
                # stderr is discarded, and the shell keeps its own open.
                proxy_command=endpoint.proxy_command and ["sh", "-c", f"({endpoint.proxy_command}\n) 2>/dev/null; :"],
                client_keys=keys or None,  # An empty list would make asyncssh load its own default keys.
                client_factory=lambda: client,
                known_hosts=(expected.keys, expected.authorities, expected.revoked),
                server_host_key_algs=expected.algorithms(),
                # AES-GCM runs in one call to OpenSSL, where asyncssh's ChaCha20 takes several a packet.
                encryption_algs="^aes256-gcm@openssh.com",
                compression_algs=["none"],
                preferred_auth=["publickey"],
                agent_path=None,
                gss_host=None,
                x509_trusted_certs=None,
                keepalive_interval=30,
            )

        loop, turn, waiting = asyncio.get_running_loop(), pace.current(), True
        latest = loop.time() + _SLOWEST_LOGIN * timeout_s

        def note_data() -> None:
            if turn:
                turn.heard()
            if waiting and not limit.expired():
                limit.reschedule(min(latest, loop.time() + timeout_s))

        try:
            async with asyncio.timeout(timeout_s) as limit:
                for attempt_number in range(1, logins.ATTEMPTS + 1):
                    client = FastAuthClient(expected.accepts, keys, note_data)
                    try:
                        connection = await connect(client)
                        break
                    except (asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError):
                        if attempt_number == logins.ATTEMPTS:
                            raise
                    await logins.wait_before_retry(attempt_number)
        except asyncssh.HostKeyNotVerifiable as error:
            raise expected.refusal(error) from None
        except (asyncssh.Error, OSError, ValueError) as error:
            refused = isinstance(error, asyncssh.PermissionDenied)
            failure = no_key if no_key and refused else self._explain(error, endpoint, timeout_s)
            raise logins.with_banner(failure, client.banner, isinstance(error, TimeoutError)) from None
        finally:
            waiting = False
        try:
            expected.confirm()
        except FleetError:
            connection.abort()
            raise
        return connection

    def _explain(self, error: Exception, endpoint: Endpoint, timeout_s: float) -> FleetError:
        if isinstance(error, asyncssh.PermissionDenied) or "authentication failures" in str(error):
            return logins.refused(endpoint.user, next(iter(self._identities.encrypted_keys(endpoint)), None))
        if isinstance(error, TimeoutError):
            return logins.no_answer(timeout_s)
        if isinstance(error, socket.gaierror | UnicodeError):
            return logins.unresolved()
        if isinstance(error, asyncssh.ChannelOpenError):
            return Unreachable(f"the jump host cannot reach it: {excerpt(error.reason)}")
        if isinstance(error, asyncssh.ConnectionLost | ConnectionResetError | BrokenPipeError):
            return logins.Dropped()
        if isinstance(error, OSError):
            # When a name has several addresses, asyncio combines their errors into one without an errno.
            reason = os.strerror(error.errno).lower() if error.errno else "connection refused, or no route"
            return out_of_descriptors(error) or Unreachable(reason)
        return FleetError("ssh", f"SSH failed: {excerpt(str(error))}", "check that `ssh HOST true` works")

    def close(self) -> None:
        self._identities.close()
        for task in self._jumps.values():
            if task.done() and _usable(task):
                task.result().close()
            task.cancel()


async def _end_of_output(connection: Connection, command: str) -> bytes:
    channel, session = await connection.create_session(_Session, command, encoding=None, request_pty=False)
    assert isinstance(session, _Session)
    with contextlib.closing(channel):
        output = b""
        while data := await session.stdout.read(1 << 16):
            output = (output + data)[-4096:]
        return output


def _usable(task: asyncio.Task[Connection]) -> bool:
    return not task.cancelled() and not task.exception() and not task.result().is_closed()
