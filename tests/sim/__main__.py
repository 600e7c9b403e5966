"""Run the simulation for many seeds. It prints each seed that breaks a promise."""

import argparse
import asyncio
import collections
import contextlib
import functools
import gc
import multiprocessing
import os
import sqlite3
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from fleetctl import inventory
from tests.safeguards import SAFEGUARDS
from tests.sim import agent, ending
from tests.sim.clock import Loop, Time
from tests.sim.observer import SECRET
from tests.sim.world import LONGEST_COMMAND_S, World


async def _live(world):
    try:
        await world.suffer()
        await world.recover()
        async with asyncio.timeout(LONGEST_COMMAND_S):
            if not world.observer.broken:
                await ending.settle(world)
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


def simulate(seed, without=None):
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=memory) as folder, asyncio.Runner(loop_factory=Loop) as runner:
        os.environ.update(HOME=folder, XDG_STATE_HOME=folder, TOKEN=SECRET)
        Time.loop = runner.get_loop()
        world = World(seed, Time.loop, Path(folder), agent.load(without))
        Time.loop.set_exception_handler(lambda _, context: world.observer.check("no crash", False, context))
        with mock.patch.object(os, "urandom", world.timing.randbytes), _reading_once():
            runner.run(_live(world))
    return world


def _outcome(without, seed):
    observer = simulate(seed, without).observer
    return seed, observer.broken[:1], observer.seen


def _seeds(text):
    first, _, last = text.partition("..")
    return range(int(first), int(last or first) + 1)


def main():
    parser = argparse.ArgumentParser("scripts/simulate", description=__doc__)
    parser.add_argument(
        "seeds", nargs="*", type=_seeds, default=[range(100_000)], help="7, or 0..299; default: 100,000"
    )
    parser.add_argument("--without", choices=SAFEGUARDS, help="take a safeguard out of the agent")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    seeds = [seed for span in options.seeds for seed in span]
    gc.freeze()
    gc.set_threshold(50_000)
    for seed in seeds if options.trace else ():
        for at, text in simulate(seed, options.without).trace:
            print(f"{at - 1000:9.3f}  {text}")
    seen, broken, one = collections.Counter(), collections.Counter(), functools.partial(_outcome, options.without)
    with contextlib.closing(multiprocessing.get_context("fork").Pool(options.processes)) as pool:
        for seed, first, counts in pool.imap(one, seeds, chunksize=10):
            seen += counts
            for promise, how in first:
                broken[promise] += 1
                print(f"seed {seed} breaks `{promise}`: {how}", flush=True)
    print(", ".join(f"{number:,} {what}" for what, number in sorted(seen.items())))
    print(f"{len(seeds):,} seeds, {broken.total():,} broke a promise {dict(broken) or ''}")
    return bool(broken)


if __name__ == "__main__":
    # The order of a set of names follows their hashes, and a seed must replay.
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    sys.exit(main())
