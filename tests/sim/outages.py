"""What fails around the fleet for a while: listings, the controller's disk and databases, and the hosts' disks.

All of it is drawn from a stream of its own, so a seed has the same hosts, targets, faults and releases with it as
without.
"""

import asyncio
import contextlib
import random

from tests.sim import laptop
from tests.sim.source import MACHINES, RENTALS, TAGS, Source

_SHARE_WITH_A_SWEEP = 0.6
_AMONG_THE_FAULTS_S = (0.3, 1, 4, 15, 40)
"""Too short for a rental to count as gone. A controller that has no connection to it could only believe the listing."""
_NEW_KEEPER = -1
"""In place of a number of calls: at the first call of a keeper that has not started its command yet."""
_CALLS = (*range(1, 15), *[_NEW_KEEPER] * 6)


@contextlib.contextmanager
def _read_only(host, calls):
    """It begins now, or in the midst of what an agent or a keeper does, this many system calls from now."""
    left = calls

    def trap(process):
        nonlocal left
        left -= 1
        host.read_only |= (process.role == "keeper" and not process.run) if calls == _NEW_KEEPER else left <= 0

    if calls:
        host.trap = trap
    host.read_only = not calls
    yield
    host.read_only, host.trap = False, None if host.trap is trap else host.trap


class Outages:
    def __init__(self, world, seed, wanted):
        """`wanted` is `none`, `some` or `only`."""
        self._world, self._seed, self.alone = world, seed, wanted == "only"
        self.chance = chance = random.Random(f"outages {seed}")
        self.enabled = chance.random() < {"none": 0, "some": 0.5 if world.has_job else 0.2, "only": 1}[wanted]
        kind = self.enabled and chance.choice((None, RENTALS, RENTALS, RENTALS, MACHINES, TAGS))
        self.source = Source(world, kind) if kind else None
        self._under_way = {}
        self.last_end = 0
        """By what is out, the task that ends that outage."""

    def keys(self, person, hosts, pools):
        """The part of a person's inventory that says where the hosts come from and who is notified."""
        keys = self.source.keys(person, hosts, pools) if self.source else {"hosts": hosts, "pools": pools}
        return keys | {"notify": {"command": laptop.NOTIFY}} if self.enabled else keys

    def draw_a_sweep(self):
        """Whether the seed has one. The stream begins anew, so that the sweep does not depend on what came before."""
        self.chance = random.Random(f"sweep {self._seed}")
        return self.enabled and (self.chance.random() < _SHARE_WITH_A_SWEEP or self.alone)

    def detaches(self):
        """Whether a `run` or `retry` that is given among the faults has `--detach`."""
        return self.enabled and not self._world.calm and self.chance.random() < 0.4

    def before_an_event(self):
        if self.enabled and self.chance.random() < 0.2:
            self.begin(self.chance.choice(_AMONG_THE_FAULTS_S), self.chance.choice((0, 0.5, 2)) * self.chance.random())

    def begin(self, seconds, delay_s, before_the_end=None):
        """Draw an outage. Nothing happens if that thing is out already.

        `before_the_end` is called with the moment since which it has kept the job store from being written, or None.
        """
        world, chance = self._world, self.chance
        host, machine = chance.choice(list(world.hosts.values())), world.laptops[chance.random() < 0.2]
        kinds = ["read-only", "read-only", "full", laptop.JOB_STORE, laptop.JOURNAL]
        kind = chance.choice(kinds + ["listing"] * 4 * bool(self.source))
        if kind == "listing":
            fault = chance.choice(self.source.faults)
            key, name, outage = kind, f"listing {fault}", self.source.failing(fault, host.name)
        elif kind == "read-only":
            calls = chance.choice(_CALLS) if world.calm and chance.random() < 0.6 else 0
            key, name, outage = host, "host read-only", _read_only(host, calls)
        elif kind == "full":
            key, name, outage = kind, "controller's disk full", machine.full()
        else:
            key, name, outage = kind, f"{kind} locked", machine.locked(kind, chance.choice(laptop.LOCKS))
        if key not in self._under_way:
            of_the_store = kind in ("full", laptop.JOB_STORE) and machine is world.laptops[0]
            lasting = self._last(key, name, outage, delay_s, seconds, of_the_store, before_the_end)
            self._under_way[key] = asyncio.create_task(lasting)

    async def _last(self, key, name, outage, delay_s, seconds, of_the_store, before_the_end):
        world = self._world
        await asyncio.sleep(delay_s)
        world.note(f"{name} for {seconds} s ({getattr(key, 'name', key)})")
        world.observer.seen[f"outages of kind {name}"] += 1
        with outage:
            since = world.observer.moment()
            await asyncio.sleep(seconds)
            if before_the_end:
                await before_the_end(since if of_the_store else None)
        world.note(f"{name} no more")
        del self._under_way[key]
        self.last_end = world.loop.now

    async def ended(self):
        await asyncio.gather(*self._under_way.values())
