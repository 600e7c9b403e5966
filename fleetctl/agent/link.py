"""The agent's end of the connection. It reads lines of JSON, and writes lines of JSON prefixed with a token.

Every wait goes through `pause`, which sends heartbeats to the controller and exits if the controller has gone.
"""

from __future__ import annotations

import json
import os
import select
import signal
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from . import Json

# After this long without input, SIGALRM kills the agent. The signal has no handler, so it frees the host lock wherever
# the agent is stuck.
SILENCE_S = 60


class Link:
    def __init__(self, token: str, early: bytes, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._token = token
        self._input = bytearray(early.lstrip(b"\n"))
        self._sent_at = time.monotonic()
        signal.alarm(SILENCE_S)

    def send(self, kind: str, body: object) -> None:
        data = memoryview(f"\n{self._token}{json.dumps({kind: body}, separators=(',', ':'))}\n".encode())
        try:
            while data:
                data = data[os.write(1, data) :]
        except OSError:
            raise SystemExit from None
        self._sent_at = time.monotonic()

    def receive(self) -> Json:
        while not self.interrupted:
            self._read()
            # A large request may take a while to arrive, so keep sending heartbeats.
            if self._input and not self.interrupted and time.monotonic() - self._sent_at >= self.timeout_s / 4:
                self.send("beat", 1)
        line, _, rest = self._input.partition(b"\n")
        self._input = rest.lstrip(b"\n")
        self._sent_at = time.monotonic()
        request: Json = json.loads(line)
        return request

    def start_afresh(self) -> None:
        """Forget the input that a fork has dealt with, and begin to count the silence again."""
        self._input = bytearray()
        signal.alarm(SILENCE_S)

    @property
    def interrupted(self) -> bool:
        """Whether another complete request is waiting to be read."""
        return b"\n" in self._input

    def pause(self, seconds: float, *watched: int) -> list[int]:
        """Wait up to `seconds`, or until there is input or a watched descriptor is readable.

        Return the readable ones.
        """
        beat_s = self.timeout_s / 4
        ready = select.select([0, *watched], [], [], max(0, min(seconds, beat_s)))[0]
        if 0 in ready:
            ready.remove(0)
            self._read()
        if time.monotonic() - self._sent_at >= beat_s:
            self.send("beat", 1)
        return ready

    def polls(self, limit_s: float, longest_s: float = 0.1) -> Iterator[None]:
        """Yield now, and again at growing intervals until the time is up."""
        deadline, interval = time.monotonic() + limit_s, 0.004
        while True:
            yield
            left = deadline - time.monotonic()
            if left <= 0:
                return
            self.pause(min(interval, left))
            interval = min(interval * 1.5, longest_s)

    def _read(self) -> None:
        data = os.read(0, 1 << 18)
        if not data:
            raise SystemExit
        # An empty line is the controller's heartbeat.
        self._input += data if self._input else data.lstrip(b"\n")
        signal.alarm(SILENCE_S)


class NoLink(Link):
    """Waiting, for a process that has no controller."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._input = bytearray()

    def pause(self, seconds: float, *watched: int) -> list[int]:
        return select.select(list(watched), [], [], max(0, seconds))[0]
