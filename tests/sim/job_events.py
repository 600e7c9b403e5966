"""What people do with a job whose code changes: edits, interruptions, `run`, `retry` and `cancel`."""

import asyncio

from tests.sim.versions import CRASHES, GOOD, QUITS


class JobEvents:
    def __init__(self, world, releases, chance):
        self._world, self._project, self._releases, self._chance = world, world.project, releases, chance
        jobs = self._project.jobs
        jobs["j"] |= chance.choice(({}, {"workdir": "work"}))
        if chance.random() < 0.35:
            # A file from outside the project keeps only its name, so both jobs want `j.py` in one folder.
            jobs["k"] = {key: value for key, value in jobs["j"].items() if key != "then"}
            jobs["k"] |= {"command": jobs["j"]["command"].replace("j.{task}", "k.{task}"), "shards": 2}
            releases.give_files("k", ["../elsewhere/j.py"])
        releases.give_files("j", ["j.py", "j.cfg"][: chance.choice((1, 2))])
        for name, job in jobs.items():
            job |= {"expect": f"{name}.{{task}}.out"} if chance.random() < 0.4 else {}

    def _some_job(self):
        return self._chance.choice(list(self._project.jobs))

    def release_a_job(self):
        name = self._some_job()
        if self._chance.random() < 0.1:
            self._project.delete_file(self._chance.choice(self._project.jobs[name]["files"]))
            self._project.save()
            return
        # Without `expect`, nothing could tell a task that does no work from one that does.
        idle = QUITS if "expect" in self._project.jobs[name] else GOOD
        self._releases.release(name, self._chance.choice((GOOD, GOOD, GOOD, CRASHES, idle)))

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

    def among_the_faults(self):
        weights = {self.release_a_job: 2, self.run: 3, self.interrupt: 1, self.edit_and_resume: 3}
        weights |= {self.retry: 3, self.cancel: 2, self.list_jobs: 1}
        return self._chance.choices(list(weights), list(weights.values()), k=self._chance.randint(3, 8))

    async def after_the_faults(self):
        """Some tasks are run again and fail. The code is mended, and then requests come close on each other's heels."""
        world, chance, name = self._world, self._chance, self._some_job()
        if chance.random() < 0.4:
            return
        self._releases.release(name, CRASHES)
        await world.command("retry", name, person=0, tasks=[f"{name}.0", f"{name}.1"])
        self._releases.release(name, GOOD)
        commands = []
        for command in chance.choices(("run", "retry", "retry", "cancel"), k=chance.randint(2, 4)):
            commands.append(world.command(command, name, person=0))
            await asyncio.sleep(chance.choice((0.05, 0.4, 1.5)) * chance.random())
        await asyncio.gather(*commands)
        await world.command("jobs", person=0)
