"""What people do with a pool whose code changes: good and bad releases, rollouts, rollbacks and stops."""

import asyncio
from signal import SIGKILL

from tests.sim import programs
from tests.sim.versions import CRASHES, CRASHES_LATE, GOOD, QUITS

SETTLE_S = 1
"""Long enough for every bad release to show itself."""


class PoolEvents:
    def __init__(self, world, releases, chance):
        self._world, self._project, self._releases, self._chance = world, world.project, releases, chance
        for name, pool in self._project.pools.items():
            pool["settle"] = SETTLE_S
            pool |= {"ready": programs.READY} if chance.random() < 0.5 else {}
            if "ready" in pool:
                # One host then has revisions of its own, and must still obey what the others have found out.
                pool["overrides"] = [{"hosts": [f"*{next(iter(world.hosts))}"], "env": {"SITE": "first"}}]
            if chance.random() < 0.85:
                releases.give_files(name, [f"{name}.py"])

    def _command(self, *words, **options):
        return self._world.command(*words, person=self._chance.randrange(2), **options)

    def release_a_pool(self):
        behaviour = self._chance.choice((GOOD, GOOD, CRASHES, CRASHES_LATE, QUITS))
        self._releases.release(self._chance.choice(list(self._project.pools)), behaviour)

    def roll_out(self):
        if self._chance.random() < 0.9:
            self.release_a_pool()
        return self._command("restart", outdated=True, batch=self._chance.choice((None, None, 2)))

    def roll_back(self):
        return self._command("rollback", pool=self._chance.choice(list(self._project.pools)))

    def _some_worker(self):
        workers = [process for host in self._world.hosts.values() for process in host.living("worker")]
        return self._chance.choice(workers) if workers else None

    def stop_a_worker(self):
        if worker := self._some_worker():
            self._command("stop", worker.run.name)

    def among_the_faults(self):
        weights = {self.release_a_pool: 1, self.roll_out: 4, self.roll_back: 1, self.stop_a_worker: 2}
        return self._chance.choices(list(weights), list(weights.values()), k=self._chance.randint(0, 4))

    async def after_the_faults(self):
        steps = (self.roll_out, self.roll_out, self.roll_back, self._stop_during_a_rollout, self._release_to_a_timer)
        for step in self._chance.choices(steps, k=self._chance.randint(1, 2)):
            await step()
            if self._chance.random() < 0.5:
                await self._lose_workers()

    async def _stop_during_a_rollout(self):
        rollout = self.roll_out()
        await asyncio.sleep(self._releases.pause_s())
        self.stop_a_worker()
        await asyncio.gather(rollout, self._world.controllers[-1].task)

    async def _release_to_a_timer(self):
        """A timer meets the new release before anyone rolls it out."""
        self.release_a_pool()
        await self._lose_workers()
        await self._command("restart", outdated=True)

    async def _lose_workers(self):
        if worker := self._some_worker():
            if self._chance.random() < 0.5:
                self._world.reboot(worker.machine)
            else:
                worker.signal(SIGKILL)
        await asyncio.sleep(5)
        await self._command("rebalance")
        await asyncio.sleep(5)
