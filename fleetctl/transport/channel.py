"""The controller's end of one agent: requests, one at a time, each answered or given up on. Nothing is ever resent."""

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

_PING_S = 15.0
_LOST_FIX = "run the command again: it counts afresh, and starts nothing twice"


class Refused(FleetError):
    """The agent said no, and is still there."""


class Channel:
    def __init__(self, pipes: Pipes, timeout_s: float) -> None:
        token = f"fleetctl-{os.urandom(8).hex()}"
        self.route = pipes.route
        self.closed = False
        self.redial: Callable[[], Awaitable[Pipes]] | None = None
        """Set on a connection that has lain idle: if it turns out dead, the next request may use a new one."""
        self._token = token
        self._timeout_s = timeout_s
        self._attach(pipes)

    def _attach(self, pipes: Pipes) -> None:
        self._pipes = pipes
        self._frames = Frames(self._token)
        self._inbox: collections.deque[tuple[str, Any]] = collections.deque()
        self._heard = False
        # The loader goes out with the first request, so a warm host answers in one round trip.
        self._unsent = bootstrap.loader(self._token, self._timeout_s)
        self._pinger = asyncio.get_running_loop().call_later(_PING_S, self._ping)

    def _ping(self) -> None:
        if not self._unsent:
            self._write(b"\n")
        self._pinger = asyncio.get_running_loop().call_later(_PING_S, self._ping)

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # The next read tells why.
            self._pipes.stdin.write(data)

    def _send(self, op: str, args: dict[str, Any], reply: bool) -> None:
        request = json.dumps({"op": op, "args": args, "reply": reply}, separators=(",", ":"))
        self._write(self._unsent + request.encode() + b"\n")
        self._unsent = b""

    def tell(self, op: str, **args: Any) -> None:
        """A request that gets no reply."""
        if not self.closed:
            self._send(op, args, reply=False)

    async def do(self, op: str, **args: Any) -> None:
        """A request whose reply says only that it is done."""
        await self.call(op, type(None), **args)

    async def call(self, op: str, kind: type[T], takes_s: float = 0, **args: Any) -> T:
        """`takes_s` is how long the request may rightly take, beyond waiting for the lock and the driver."""
        redial, self.redial = self.redial, None
        try:
            return await self._call(op, kind, takes_s, args)
        except Unreachable:
            # Only the first request of a visit gets here, and that one only reads.
            if redial is None:
                raise
        self._attach(await redial())
        self.closed, self.route = False, self._pipes.route
        return await self._call(op, kind, takes_s, args)

    async def _call(self, op: str, kind: type[T], takes_s: float, args: dict[str, Any]) -> T:
        self._send(op, args, reply=True)
        frame, body = await self._answer(takes_s)
        if frame != "ok":
            self.close()
            raise garbled("is not the one asked for")
        return _convert(body, kind)

    async def _answer(self, takes_s: float | None) -> tuple[str, Any]:
        """Signs of life alone do not keep us waiting for ever."""
        try:
            async with asyncio.timeout(None if takes_s is None else takes_s + 4 * self._timeout_s + 10):
                return await self._next()
        except TimeoutError:
            raise Unreachable("the host did not finish in time", _LOST_FIX) from None

    async def events(self, op: str, kind: type[T], gap_s: float | None = 60, **args: Any) -> AsyncGenerator[T]:
        """A request that sends things as they happen, `gap_s` at most apart. Leaving early closes the connection."""
        self._send(op, args, reply=True)
        while True:
            frame, body = await self._answer(gap_s)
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
                if frame == "need" and not self._heard:
                    self._write(bootstrap.payload())
                self._heard = True
                if frame not in ("need", "beat"):
                    break
        except BaseException:
            self.close()  # Whatever it says next would be taken for the answer to another question.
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
            if self._heard or not self._frames.noise:
                raise Unreachable(f"the host fell silent for {self._timeout_s:g} s", _LOST_FIX) from None
            data = b""
        except Exception as error:  # Each transport has its own ways to say that the line is gone.
            raise Unreachable("the connection was lost", _LOST_FIX) from error
        if not data:
            raise await self._why_it_ended()
        return data

    async def _why_it_ended(self) -> FleetError:
        complaint = await self._pipes.complaint()
        if self._heard:
            crashed = b"Traceback" in complaint
            said = excerpt(complaint.strip().rpartition(b"\n")[2])
            if crashed:
                return FleetError("agent", f"the agent failed: {said}", "set `python:` to a complete Python 3.8+")
            return Unreachable("the connection was lost", _LOST_FIX)
        if bootstrap.NO_PYTHON.encode() in self._frames.noise:
            fix = "install python3 there, or give its path as `python:` under `ssh`"
            return FleetError("python", "the host has no Python 3.8 or newer that we could find", fix)
        said = excerpt(self._frames.noise + b" " + complaint)
        if not said:
            return Unreachable("the connection closed before the agent began", _LOST_FIX)
        if "PTY" in said:
            fix = "this proxy runs no commands: expose the pod's TCP port 22, and use that address"
        elif "tmux" in said or "terminal" in said:
            fix = "keep tmux out of non-interactive logins; on Vast, `touch ~/.no_auto_tmux`"
        else:
            fix = "check that `ssh HOST true` works: the login shell and its rc files must let a command run"
        return FleetError("login", f"the login did not run our command, and said: {said}", fix)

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
