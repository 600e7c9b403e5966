"""The life of one seed: faults, recovery, and the checks that need a fleet at rest."""

import asyncio
import contextlib
import functools
import os
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from fleetctl import files, inventory
from tests.sim import agent, ending, laptop, queue, rentals, spawning, sweep
from tests.sim.clock import Loop, Time
from tests.sim.controller import STATE_FOLDER
from tests.sim.observer import SECRET
from tests.sim.world import LONGEST_COMMAND_S, World


async def _with_own_hosts(world):
    await (world.fill() if world.outages.alone else world.suffer())
    await world.recover()
    stages = (ending.settle, sweep.run, lambda _: world.releases.after_the_faults())
    for stage in [sweep.run] if world.outages.alone else stages:
        async with asyncio.timeout(LONGEST_COMMAND_S):
            if not world.observer.broken:
                await stage(world)


async def _with_rentals(world):
    with world.vast.serving():
        await world.suffer()
        await world.recover()
        if not world.observer.broken:
            await world.settle()


async def _with_a_queue(world):
    async with asyncio.timeout(LONGEST_COMMAND_S):
        await (world.race() if world.chance.random() < 0.25 else world.suffer())
        await world.recover()
        if not world.observer.broken:
            await world.settle()


async def _live(world, story):
    try:
        await story(world)
    except Exception:
        world.observer.check("no crash", False, traceback.format_exc())
    for path in (path for path in world.folder.rglob("*") if path.is_file()):
        world.observer.check("secrets stay secret", SECRET.encode() not in path.read_bytes(), path)
    for controller in world.processes:
        controller.kill()
    for host in world.hosts.values():
        host.halt()
    await asyncio.sleep(1)


@contextlib.contextmanager
def _reading_once():
    """Parsing the inventory and resolving its path again for each command would take much of the time."""
    load, loaded = inventory.load, {}

    def load_once(path):
        if (key := (path, path.read_bytes())) not in loaded:
            loaded[key] = load(path)
        return loaded[key]

    resolve_once = functools.cache(Path.resolve)  # There are no links in the project or in the state folders.
    with mock.patch.object(inventory, "load", load_once), mock.patch.object(Path, "resolve", resolve_once):
        yield


def simulate(seed, without=None, plain=False, outages="some", rented="some", queued="some"):
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner(loop_factory=Loop) as runner:
        os.environ.update(HOME=folder, XDG_STATE_HOME=folder, XDG_CACHE_HOME=folder, TOKEN=SECRET)
        Time.loop = runner.get_loop()
        basis = seed, Time.loop, Path(folder), agent.load(without)
        if rentals.is_drawn(seed, rented):
            world, story = rentals.RentedWorld(*basis), _with_rentals
        elif queue.is_drawn(seed, queued):
            world, story = queue.QueueWorld(*basis), _with_a_queue
        else:
            world, story = World(*basis, plain, outages), _with_own_hosts
        Time.loop.set_exception_handler(lambda _, context: world.observer.check("no crash", False, context))
        laptops = mock.patch.object(files, "state_folder", STATE_FOLDER.get)
        chance = mock.patch.object(os, "urandom", world.timing.randbytes)
        with chance, laptops, _reading_once(), laptop.modelled(world), spawning.modelled(world):
            runner.run(_live(world, story))
    return world


def outcome(seed, **kind):
    observer = simulate(seed, **kind).observer
    return seed, observer.broken[:1], observer.seen
