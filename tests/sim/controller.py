"""A fleetctl process: the real `Fleet`, whose connections are modelled wires."""

import asyncio
import contextvars
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

from fleetctl import Fleet, FleetError
from fleetctl.commands.retry import retry
from fleetctl.commands.run import run
from fleetctl.jobs.progress import Hooks
from fleetctl.session import controller
from fleetctl.transport.connections import Connections
from fleetctl.transport.pipes import Unreachable
from tests.sim.clock import Time
from tests.sim.kernel import Process
from tests.sim.wire import Wire

STATE_FOLDER = contextvars.ContextVar("state_folder")
"""Of the laptop on which the present command runs."""
ORDER = contextvars.ContextVar("order")
"""The present command."""
CONTROLLER = contextvars.ContextVar("controller")


@dataclass(eq=False)
class Order:
    """A command as it was given, and the inventory's pools at that time."""

    command: str
    arguments: tuple
    options: dict
    pools: dict = field(repr=False)
    began: float
    calm: bool
    """The faults had ended when it was given."""
    ended: float = math.inf
    result: object = field(default=None, repr=False)
    """A report or a FleetError. It stays None if the controller is killed, or is a scheduler that leaves."""

    @property
    def succeeded(self):
        return bool(getattr(self.result, "ok", False))

    @property
    def settled(self):
        """A request that got no answer may still be carried out at any time."""
        return math.inf if self.result is None else self.ended

    @property
    def only_looks(self):
        return self.command in ("ps", "jobs") or self.options.get("dry_run", False)


class _Network(Connections):
    def __init__(self, controller):
        super().__init__()
        self._controller = controller

    async def whereabouts(self, host, agent=None):
        return (host.routes[0].address, 22, "me") if host.routes else (None, None, None)

    async def _open(self, entry):
        controller, world = self._controller, self._controller.world
        host = world.hosts.get(entry.routes[0].address)
        await asyncio.sleep(world.timing.choice((0.01, 0.3)) if host else entry.login.timeout_s)
        if not (host and host.up):
            raise Unreachable("no answer")
        wire = Wire(host, world.serve, controller, entry.instance)
        if controller.killed:
            wire.cut()
        controller.wires.append(wire)
        return wire.pipes


class Controller:
    def __init__(self, world, person):
        self.world, self.wires, self.killed = world, [], False
        self.person, self.slept_s, self.wakes_at = person, 0, 0
        self._state_folder = world.laptops[person].folder
        self.order = self.task = None
        self.trap = None
        """Called with a wire before that takes a message in either direction, and before a request to a provider."""
        self.done_at = []
        """When each host of the last pass was done."""
        self.fleet = Fleet(world.project.inventory(person))
        clock = SimpleNamespace(time=Time.time, monotonic=lambda: Time.monotonic() - self.slept_s)
        self.fleet._controller = controller.Controller(
            self.fleet._controller.inventory, self._progress, clock=clock, connections=_Network(self)
        )

    def _progress(self, done, _):
        self.done_at[done:] = [self.world.loop.now]

    @property
    def busy(self):
        return self.task is not None and not self.task.done()

    @property
    def is_asleep(self):
        return self.wakes_at >= self.world.loop.now

    def start(self, command, *arguments, stay=False, **options):
        """With `stay` it keeps its connections for another command, as `rebalance --every` does."""
        if self.order:
            self.fleet._controller.reload()
        world = self.world
        self.order = Order(command, arguments, options, world.pools, world.observer.moment(), world.calm)
        world.observer.ordered(self.order)
        self.task = asyncio.create_task(self._run(self.order, stay))
        return self.task

    async def _run(self, order, stay):
        STATE_FOLDER.set(self._state_folder)
        ORDER.set(order)
        CONTROLLER.set(self)
        self.world.note(f"{order.command} {order.arguments} {order.options}")
        try:
            result = await self._call(order)
        except FleetError as error:
            result = error
        finally:
            if not stay:
                await self.fleet.close()
        order.ended, order.result = self.world.observer.moment(), result
        if result is not None:
            self.world.observer.reported(order, result)
        return result

    def _call(self, order):
        if not order.options.get("detach"):
            return getattr(self.fleet, order.command)(*order.arguments, **order.options)
        # `Fleet` has no `detach`, so this is what the command line calls.
        ours, (job,) = self.fleet._controller, order.arguments
        hooks = Hooks(detach=True)
        if order.command == "run":
            return run(ours, job, {}, fresh=False, dry_run=False, hooks=hooks)
        return retry(ours, job, {}, order.options.get("tasks", ()), lost=False, dry_run=False, hooks=hooks)

    def sleep(self, seconds):
        """Its monotonic clock stands still, and the hosts go on. Returns False if it sleeps already."""

        def is_mine(handle):
            owner = getattr(handle._callback, "__self__", None)
            return handle._context.get(CONTROLLER) is self and not isinstance(owner, Wire | Process)

        loop = self.world.loop
        if self.is_asleep:
            return False
        self.world.note(f"{self.order.command} sleeps for {seconds} s")
        self.wakes_at, self.slept_s = loop.now + seconds, self.slept_s + seconds
        loop.suspend(is_mine, seconds)
        return True

    def kill(self):
        """Nothing that it does while it unwinds reaches a host. A second kill must not cut that short."""
        was_killed, self.killed = self.killed, True
        for wire in self.wires:
            wire.cut()
        if self.busy and not was_killed:
            self.task.add_done_callback(self._note_the_end)
            self.task.cancel()

    def _note_the_end(self, _):
        self.order.ended = min(self.order.ended, self.world.observer.moment())
