"""The background scheduler as a modelled process. Its lock, its FIFO and its `Bell` are the real ones."""

import asyncio
import contextlib
import functools
import os
import subprocess
from types import SimpleNamespace
from unittest import mock

from fleetctl.jobs import queueing
from fleetctl.jobs.bell import Bell
from fleetctl.jobs.service import serve_queue
from tests.sim.controller import CONTROLLER, Controller

_DAY_S = 86400


class Scheduler(Controller):
    def __init__(self, world, person, descriptors):
        super().__init__(world, person)
        self._descriptors = [os.dup(descriptor) for descriptor in descriptors]
        self.start("scheduler").add_done_callback(self._exit)

    async def _call(self, _):
        ours = self.fleet._controller
        await asyncio.sleep(self.world.timing.choice((0.01, 0.5)))  # Python starts.
        await serve_queue(ours, Bell(ours.inventory.path, *self._descriptors), self.world.note)

    def _exit(self, _):
        self.world.note("the scheduler is gone")
        self.world.loop.remove_reader(self._descriptors[1])
        for descriptor in self._descriptors:
            os.close(descriptor)

    def let_a_day_pass(self):
        """By its own clock alone. To simulate all that it does in a day would take too long."""
        self.slept_s -= _DAY_S


def _spawn(world, _command, pass_fds, **_):
    world.observer.seen["schedulers started"] += 1
    world.schedulers.append(Scheduler(world, CONTROLLER.get().person, pass_fds))


@contextlib.contextmanager
def modelled(world):
    bell_path = queueing.bell_path

    def path_to_ring(inventory):
        world.loop.may_be_readable = True
        return bell_path(inventory)

    spawning = SimpleNamespace(run=functools.partial(_spawn, world), DEVNULL=subprocess.DEVNULL)
    with mock.patch.object(queueing, "subprocess", spawning), mock.patch.object(queueing, "bell_path", path_to_ring):
        yield
