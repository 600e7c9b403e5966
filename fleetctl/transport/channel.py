"""The controller's side of the conversation with one host's agent.

Requests go one at a time, and each is either answered or times out. A request that changes something is never resent.
"""

import asyncio
import collections
import contextlib
import json
import os
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from fleetctl.errors import FleetError
from fleetctl.report import Problem
from fleetctl.text import excerpt
from fleetctl.transport import bootstrap
from fleetctl.transport.frames import Frames, garbled
from fleetctl.transport.pipes import Pipes, Unreachable

T = TypeVar("T")

GOODBYE = b'{"op":"leave","args":{},"reply":false}\n'
_PING_S = 15.0
_LOST_FIX = "run the command again: it counts afresh, and starts nothing twice"


class Refused(FleetError):
    """The agent refused a request. The channel is still usable."""


class Channel:
    def __init__(self, pipes: Pipes, timeout_s: float) -> None:
        self.route = pipes.route
        self.closed = False
        self.reconnect: Callable[[], Awaitable[Pipes]] | None = None
        """Set when an idle connection is reused. If it turns out to be dead, the next request reconnects."""
        self._timeout_s = timeout_s
        self._attach(pipes)

    def _attach(self, pipes: Pipes) -> None:
        self._pipes = pipes
        self.token = pipes.loan.token if pipes.loan else f"fleetctl-{os.urandom(8).hex()}"
        self._frames = Frames(self.token)
        self._inbox: collections.deque[tuple[str, Any]] = collections.deque()
        self._agent_started = pipes.loan is not None
        self._compiles = False
        self._confirm = pipes.loan.confirm if pipes.loan else None
        self._unconfirmed: list[tuple[bytes, bool]] = []
        """The requests made before a kept agent was confirmed, each with whether it has been sent."""
        # The loader goes out with the first request, so a warm host answers in one round trip.
        self._unsent_loader = b"" if pipes.loan else bootstrap.loader(self.token, self._timeout_s)
        self._pinger = asyncio.get_running_loop().call_later(_PING_S, self._ping)

    def _ping(self) -> None:
        if not self._unsent_loader:
            self._write(b"\n")
        self._pinger = asyncio.get_running_loop().call_later(_PING_S, self._ping)

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # The next read reports the failure.
            self._pipes.stdin.write(data)

    def _send(self, op: str, args: dict[str, Any], reply: bool) -> None:
        request = json.dumps({"op": op, "args": args, "reply": reply}, separators=(",", ":")).encode() + b"\n"
        if self._confirm:
            # A count is safe to send twice, so it need not wait a round trip to learn that a kept agent is there.
            early = op == "observe" and not self._unconfirmed
            self._unconfirmed.append((request, early))
            if not early:
                return
        self._write(self._unsent_loader + request)
        self._unsent_loader = b""

    async def confirm(self) -> None:
        """Wait to hear from a kept agent, and send the requests that were held back.

        If that agent is of no use, all the requests so far go to the one that replaces it.
        """
        if self.closed:
            return  # The caller has been told that its requests failed, so they must not be sent after all.
        requests = self._unconfirmed
        while self._confirm:
            try:
                other = await self._confirm()
            except BaseException:
                self.close()
                raise
            self._confirm = None
            if other:
                self._pinger.cancel()
                self._attach(other)
                self.route, requests = other.route, [(request, False) for request, _ in requests]
        if requests:
            self._write(self._unsent_loader + b"".join(request for request, sent in requests if not sent))
            self._unsent_loader, self._unconfirmed = b"", []

    def tell(self, op: str, **args: Any) -> None:
        """Send a request without waiting for a reply."""
        if not self.closed:
            self._send(op, args, reply=False)

    async def do(self, op: str, **args: Any) -> None:
        """Send a request whose reply carries no data, and wait for that reply."""
        await self.call(op, type(None), **args)

    async def call(self, op: str, kind: type[T], takes_s: float = 0, **args: Any) -> T:
        """Send a request, and return its reply converted to `kind`.

        `takes_s` is how long the work itself may take, on top of the time allowed for the host lock and the GPU driver.
        """
        reconnect, self.reconnect = self.reconnect, None
        try:
            return await self._call(op, kind, takes_s, args)
        except Unreachable:
            # Only the first request on a reused connection can reconnect. It only reads, so it is safe to send again.
            if reconnect is None:
                raise
        self._attach(await reconnect())
        self.closed, self.route = False, self._pipes.route
        return await self._call(op, kind, takes_s, args)

    async def _call(self, op: str, kind: type[T], takes_s: float, args: dict[str, Any]) -> T:
        self._send(op, args, reply=True)
        frame, body = await self._next_in_time(takes_s)
        if frame != "ok":
            self.close()
            raise garbled("is not the one asked for")
        return _convert(body, kind)

    async def _next_in_time(self, takes_s: float | None) -> tuple[str, Any]:
        """Wait for the next reply or event. The deadline holds even if heartbeats keep arriving."""
        await self.confirm()
        try:
            async with asyncio.timeout(None if takes_s is None else takes_s + 4 * self._timeout_s + 10):
                return await self._next()
        except TimeoutError:
            raise Unreachable("the host did not finish in time", _LOST_FIX) from None

    async def events(self, op: str, kind: type[T], gap_s: float | None = 60, **args: Any) -> AsyncGenerator[T]:
        """Send a request, and yield the events that it produces, which may be at most `gap_s` apart.

        If the caller stops early, the channel is closed.
        """
        self._send(op, args, reply=True)
        while True:
            frame, body = await self._next_in_time(gap_s)
            if frame == "ok":
                return
            try:
                yield _convert(body, kind)
            except BaseException:
                self.close()
                raise

    async def _next(self) -> tuple[str, Any]:
        try:
            while True:
                while not self._inbox:
                    self._inbox.extend(self._frames.feed(await self._read()))
                frame, body = self._inbox.popleft()
                if frame == "need" and not self._agent_started:
                    self._write(bootstrap.payload())
                    self._compiles = True
                self._agent_started = True
                if turn := self._pipes.turn:
                    turn.heard()
                    if frame == "beat" and not self._compiles:
                        turn.end(answered=False)  # The agent runs, and waits for the host lock, the driver or a task.
                if frame not in ("need", "beat"):
                    break
            if turn:
                turn.end(answered=True)
        except BaseException:
            self.close()  # A late reply would be mistaken for the reply to the next request.
            raise
        if frame == "refused":
            problem = _convert(body, Problem)
            raise Refused(problem.code, problem.message[:500], problem.fix and problem.fix[:500])
        return frame, body

    async def _read(self) -> bytes:
        try:
            async with asyncio.timeout(self._timeout_s):
                data = await self._pipes.read()
        except TimeoutError:
            if self._agent_started or not self._frames.noise:
                raise Unreachable(f"the host fell silent for {self._timeout_s:g} s", _LOST_FIX) from None
            data = b""
        except Exception as error:  # Each SSH backend raises its own errors for a lost connection.
            raise Unreachable("the connection was lost", _LOST_FIX) from error
        if not data:
            raise await self._why_it_ended()
        return data

    async def _why_it_ended(self) -> FleetError:
        """Work out from the host's output why the stream ended."""
        stderr_tail = await self._pipes.stderr_tail()
        if self._agent_started:
            crashed = b"Traceback" in stderr_tail
            output = excerpt(stderr_tail.strip().rpartition(b"\n")[2])
            if crashed:
                return FleetError("agent", f"the agent failed: {output}", "set `python:` to a complete Python 3.8+")
            return Unreachable("the connection was lost", _LOST_FIX)
        if bootstrap.NO_PYTHON.encode() in self._frames.noise:
            fix = "install python3 there, or give its path as `python:` under `ssh`"
            return FleetError("python", "the host has no Python 3.8 or newer that we could find", fix)
        output = excerpt(self._frames.noise + b" " + stderr_tail)
        if not output:
            return Unreachable("the connection closed before the agent began", _LOST_FIX)
        if "PTY" in output:
            fix = "this proxy runs no commands: expose the pod's TCP port 22, and use that address"
        elif "tmux" in output or "terminal" in output:
            fix = "keep tmux out of non-interactive logins; on Vast, `touch ~/.no_auto_tmux`"
        else:
            fix = "check that `ssh HOST true` works: the login shell and its rc files must let a command run"
        return FleetError("login", f"the login did not run our command, and said: {output}", fix)

    def detach(self) -> None:
        """Stop using the pipes, and leave them open."""
        self.closed = True
        self._pinger.cancel()

    def finish(self) -> None:
        """Close the channel between two requests. Only after this can a kept connection serve another command."""
        if self._pipes.loan and not self.closed:
            self._write(GOODBYE)
        self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._pinger.cancel()
            self._pipes.close()


def _convert(body: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        raise garbled(f"is not what an agent sends ({excerpt(str(error))})") from None
