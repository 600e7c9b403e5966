"""One connection from a controller to an agent, and the ways in which it fails."""

import ast
import asyncio
import collections
import functools
from types import SimpleNamespace

from fleetctl.transport.pipes import Pipes
from tests.sim import programs
from tests.sim.kernel import End, Process, Reader


class Wire(End):
    """The agent's stdout. `pipes` is the controller's end."""

    def __init__(self, host, serve, controller, meant):
        self.host, self._loop, self._serve, self.controller = host, host.loop, serve, controller
        self.meant = meant
        """The instance that the controller takes this host for."""
        self._delay_s = host.chance.choice((0.001, 0.04))
        self._agent = None
        self._stdin, self._stdout, stderr = Reader(), asyncio.StreamReader(), asyncio.StreamReader()
        stderr.feed_eof()
        self._queue, self._held_until, self._cut, self._ended = collections.deque(), 0, False, False
        self.pipes = Pipes(SimpleNamespace(write=self._ask), self._stdout, stderr, lambda: self._ask(b""))

    def __repr__(self):
        return f"the connection of {self.controller.order.command} to {self.host.name}"

    def _send(self, deliver, data):
        if data.strip() and self.controller.trap:
            self.controller.trap(self)
        if not self._cut:
            self._queue.append((deliver, data))
            self._loop.call_at(max(self._loop.now, self._held_until) + self._delay_s, self._deliver)

    def _deliver(self):
        if self._queue:
            deliver, data = self._queue.popleft()
            deliver(data)

    def _ask(self, data):
        self._send(functools.partial(self._arrive, self.controller.order, self.host.observer.moment()), data)

    def _arrive(self, order, asked, data):
        if self._agent is None and data:
            size, _, rest = data.partition(b"\n")
            loader, data = rest[: int(size)], rest[int(size) :]
            token, _, timeout_s = ast.literal_eval(loader.rpartition(b"\nboot")[2].decode())
            self._agent = Process(self.host, "agent", body=lambda: self._serve(token, b"", timeout_s))
            for number, end in enumerate((self._stdin, self, End())):
                self._agent.hold(end, number)
        if data.strip():
            self._agent.order = order
        if programs.has_command(data):
            self._agent.asked = asked
        self._stdin.feed(data)

    def write(self, data):
        self._send(self._answer, data)

    def release(self):
        self._send(self._answer, b"")

    def _answer(self, data):
        if self._ended:
            return
        if data:
            self._stdout.feed_data(data)
        else:
            self._ended = True
            self._stdout.feed_eof()

    def hold(self, seconds):
        """What is sent from now on arrives late, perhaps after its sender has given up."""
        self._held_until = max(self._held_until, self._loop.now + seconds)

    def cut(self, host_notices=True):
        """What is on its way is lost. A host that does not notice keeps its agent, and that agent's lock."""
        self._cut = True
        self._queue.clear()
        self._answer(b"")
        if host_notices:
            self._stdin.feed(b"")
