"""The life of one seed: faults, recovery, and the checks that need a fleet at rest."""

import asyncio
import contextlib
import os
import sqlite3
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from fleetctl import files, inventory
from tests.sim import agent, ending
from tests.sim.clock import Loop, Time
from tests.sim.controller import STATE_FOLDER
from tests.sim.observer import SECRET
from tests.sim.world import LONGEST_COMMAND_S, World


async def _live(world):
    try:
        await world.suffer()
        await world.recover()
        async with asyncio.timeout(LONGEST_COMMAND_S):
            if not world.observer.broken:
                await ending.settle(world)
        async with asyncio.timeout(LONGEST_COMMAND_S):
            if not world.observer.broken:
                await world.releases.after_the_faults()
    except Exception:
        world.observer.check("no crash", False, traceback.format_exc())
    for path in (path for path in world.folder.rglob("*") if path.is_file()):
        world.observer.check("secrets stay secret", SECRET.encode() not in path.read_bytes(), path)
    for controller in world.controllers:
        controller.kill()
    for host in world.hosts.values():
        host.halt()
    await asyncio.sleep(1)


class _Kept(sqlite3.Connection):
    def close(self):
        pass


@contextlib.contextmanager
def _reading_once():
    """Opening the databases and parsing the inventory again for each command would take a quarter of the time."""
    connect, load, databases, loaded = sqlite3.connect, inventory.load, {}, {}

    def connect_once(path, **options):
        if path not in databases:
            databases[path] = connect(path, factory=_Kept, **options)
        return databases[path]

    def load_once(path):
        if (key := (path, path.read_bytes())) not in loaded:
            loaded[key] = load(path)
        return loaded[key]

    with mock.patch.object(sqlite3, "connect", connect_once), mock.patch.object(inventory, "load", load_once):
        yield
    for database in databases.values():
        sqlite3.Connection.close(database)


def simulate(seed, without=None, plain=False):
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=memory) as folder, asyncio.Runner(loop_factory=Loop) as runner:
        os.environ.update(HOME=folder, XDG_STATE_HOME=folder, XDG_CACHE_HOME=folder, TOKEN=SECRET)
        Time.loop = runner.get_loop()
        world = World(seed, Time.loop, Path(folder), agent.load(without), plain)
        Time.loop.set_exception_handler(lambda _, context: world.observer.check("no crash", False, context))
        laptops = mock.patch.object(files, "state_folder", STATE_FOLDER.get)
        with mock.patch.object(os, "urandom", world.timing.randbytes), laptops, _reading_once():
            runner.run(_live(world))
    return world


def outcome(seed, without, plain):
    observer = simulate(seed, without, plain).observer
    return seed, observer.broken[:1], observer.seen
