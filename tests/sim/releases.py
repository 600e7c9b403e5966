"""Code that changes: the files, setups and outputs that a seed adds to its fleet, and the releases that follow.

All of it is drawn from a stream of its own, so a seed has the same hosts, targets and faults with it as without.
"""

from tests.sim import programs
from tests.sim.job_events import JobEvents
from tests.sim.pool_events import PoolEvents
from tests.sim.versions import GOOD


class Releases:
    def __init__(self, world, chance, plain):
        self._project, self._chance = world.project, chance
        self.of_pools = not plain and chance.random() < (0.15 if self._project.jobs else 0.4)
        self.of_jobs = not plain and bool(self._project.jobs) and chance.random() < 0.85
        self.two_laptops = self.of_pools and chance.random() < 0.7
        """Then what one person's controller has stored is unknown to the other's."""
        kinds = [PoolEvents] * self.of_pools + [JobEvents] * self.of_jobs
        self._kinds = [kind(world, self, chance) for kind in kinds]

    def give_files(self, name, paths):
        program = self._project.program(name)
        program["files"] = paths
        for path in paths:
            self._project.write_file(path)
        if self._chance.random() < 0.3:
            program["setup"] = programs.setup_command(name)

    def release(self, name, behaviour):
        """A new version of a pool or a job, by an edit to a file, to its command or to its environment."""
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
        if self._kinds:
            for name in (*self._project.pools, *self._project.jobs):
                self._project.mend(name)
            self._project.save()

    def mix_into(self, events):
        """Add what people do to the seed's other events, anywhere after the first."""
        mixed = list(events)
        for event in (event for kind in self._kinds for event in kind.among_the_faults()):
            mixed.insert(self._chance.randint(1, len(mixed)), event)
        return mixed

    def pause_s(self):
        return self._chance.choice((0, 0.05, 0.4, 1, 3, 6)) * self._chance.random()

    async def after_the_faults(self):
        """With no fault, the observer can say exactly what each command must leave behind."""
        for kind in self._kinds:
            await kind.after_the_faults()
