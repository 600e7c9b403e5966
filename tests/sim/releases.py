"""Code that changes: the files, setups and outputs that a seed adds to its fleet, and what people then do with them.

All of it is drawn from a stream of its own, so a seed has the same hosts, targets and faults with it as without.
"""

import asyncio
from signal import SIGKILL

from fleetctl import Fleet
from tests.sim import programs
from tests.sim.versions import CRASHES, CRASHES_LATE, GOOD, QUITS

SETTLE_S = 1


class Releases:
    def __init__(self, world, chance, plain):
        self._world, self._project, self._chance = world, world.project, chance
        self.of_pools = not plain and chance.random() < (0.15 if self._project.jobs else 0.4)
        self.of_jobs = not plain and bool(self._project.jobs) and chance.random() < 0.85
        if self.of_pools:
            for name in self._project.pools:
                self._equip_pool(name)
        if self.of_jobs:
            self._equip_jobs()

    def _equip_pool(self, name):
        chance, pool = self._chance, self._project.pools[name]
        pool["settle"] = SETTLE_S
        pool |= {"ready": programs.READY} if chance.random() < 0.5 else {}
        if chance.random() < 0.85:
            self._give_files(name, [f"{name}.py"])

    def _equip_jobs(self):
        chance, jobs = self._chance, self._project.jobs
        jobs["j"] |= chance.choice(({}, {"workdir": "work"}))
        if chance.random() < 0.35:
            # A file from outside the project keeps only its name, so both jobs want `j.py` in one folder.
            jobs["k"] = {key: value for key, value in jobs["j"].items() if key != "then"}
            jobs["k"] |= {"command": jobs["j"]["command"].replace("j.{task}", "k.{task}"), "shards": 2}
            self._give_files("k", ["../elsewhere/j.py"])
        self._give_files("j", ["j.py", "j.cfg"][: chance.choice((1, 2))])
        for name, job in jobs.items():
            job |= {"expect": f"{name}.{{task}}.out"} if chance.random() < 0.4 else {}

    def _give_files(self, name, paths):
        program = self._project.program(name)
        program["files"] = paths
        for path in paths:
            self._project.write_file(path)
        if self._chance.random() < 0.3:
            program["setup"] = programs.setup_command(name)

    def _release(self, name, behaviour):
        project, chance = self._project, self._chance
        project.mend(name)
        files, where = project.program(name).get("files"), chance.random()
        if files and where < 0.75:
            project.write_file(chance.choice(files), behaviour)
        elif behaviour == GOOD and where > 0.87:
            project.write_variable(name)
        else:
            project.write_command(name, behaviour)
        project.save()

    def mend(self):
        if self.of_pools or self.of_jobs:
            for name in (*self._project.pools, *self._project.jobs):
                self._project.mend(name)
            self._project.save()

    def _command(self, *words, **options):
        return self._world.command(*words, person=self._chance.randrange(2), **options)

    # Pools.

    def release_a_pool(self):
        behaviour = self._chance.choice((GOOD, GOOD, CRASHES, CRASHES_LATE, QUITS))
        self._release(self._chance.choice(list(self._project.pools)), behaviour)

    def roll_out(self):
        if self._chance.random() < 0.9:
            self.release_a_pool()
        return self._command("restart", outdated=True, batch=self._chance.choice((None, None, 2)))

    def roll_back(self):
        if not hasattr(Fleet, "rollback"):
            return self._command("ps")
        return self._command("rollback", pool=self._chance.choice(list(self._project.pools)))

    def _some_worker(self):
        workers = [process for host in self._world.hosts.values() for process in host.living("worker")]
        return self._chance.choice(workers) if workers else None

    def stop_a_worker(self):
        if worker := self._some_worker():
            self._command("stop", worker.run.name)

    # Jobs.

    def _some_job(self):
        return self._chance.choice(list(self._project.jobs))

    def release_a_job(self):
        name = self._some_job()
        # Without `expect`, nothing could tell a task that does no work from one that does.
        idle = QUITS if "expect" in self._project.jobs[name] else GOOD
        self._release(name, self._chance.choice((GOOD, GOOD, GOOD, CRASHES, idle)))

    def run(self):
        self._world.command("run", self._some_job(), person=0)

    def interrupt(self):
        """As Ctrl-C does. The tasks go on."""
        busy = [c for c in self._world.controllers if c.busy and c.order.command in ("run", "retry")]
        if busy:
            self._chance.choice(busy).kill()

    def edit_and_resume(self):
        self.interrupt()
        self.release_a_job()
        self.run()

    def retry(self):
        name = self._some_job()
        tasks = [f"{name}.{self._chance.randrange(2)}"] if self._chance.random() < 0.4 else []
        self._world.command("retry", name, person=0, tasks=tasks)

    def cancel(self):
        self._world.command("cancel", self._some_job(), person=0)

    def list_jobs(self):
        self._world.command("jobs", person=0)

    def mix_into(self, others):
        """Add what people do to the seed's other events, anywhere after the first."""
        events, chance = [], self._chance
        if self.of_pools:
            weights = {self.release_a_pool: 1, self.roll_out: 4, self.roll_back: 1, self.stop_a_worker: 2}
            events += chance.choices(list(weights), list(weights.values()), k=chance.randint(0, 4))
        if self.of_jobs:
            weights = {self.release_a_job: 2, self.run: 3, self.interrupt: 1, self.edit_and_resume: 3}
            weights |= {self.retry: 3, self.cancel: 2, self.list_jobs: 1}
            events += chance.choices(list(weights), list(weights.values()), k=chance.randint(3, 8))
        mixed = list(others)
        for event in events:
            mixed.insert(chance.randint(1, len(mixed)), event)
        return mixed

    def pause_s(self):
        return self._chance.choice((0, 0.05, 0.4, 1, 3, 6)) * self._chance.random()

    # With no fault and one command at a time, the observer can say exactly what a rollout must leave.

    async def roll_out_in_peace(self):
        steps = (self.roll_out, self.roll_out, self.roll_back, self._stop_during_a_rollout, self._release_to_a_timer)
        for step in self._chance.choices(steps, k=self._chance.randint(1, 2)) if self.of_pools else ():
            await step()
            if self._chance.random() < 0.5:
                await self._lose_workers()

    async def _stop_during_a_rollout(self):
        rollout = self.roll_out()
        await asyncio.sleep(self.pause_s())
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
