"""The folder that people edit: an inventory for each of them, and the files of the pools and the jobs."""

import collections
import copy
import itertools
import json

from tests.sim import programs
from tests.sim.versions import GOOD, Version


class Project:
    def __init__(self, world, folder, pools, jobs):
        self._world, self.folder = world, folder
        self.pools, self.jobs = pools, jobs
        """Each edit makes new ones, so that a command keeps those that it was given."""
        self.editions = collections.defaultdict(list)
        """By pool or job: each version that the folder has held, with the moment at which it was written."""
        self._contents = {}
        self._numbers = itertools.count(1)
        folder.mkdir()

    def inventory(self, person):
        return self.folder / f"inventory-{person}.yaml"

    def program(self, name):
        return self.pools.get(name) or self.jobs[name]

    def version(self, name):
        program = self.program(name)
        files = tuple(self._contents[path] for path in program.get("files", ()))
        return Version(programs.parse(program["command"]).argument, program.get("env", {}).get("VERSION"), files)

    def editable(self, name):
        """A pool's or a job's keys. Change them, and then call `save`."""
        self.pools, self.jobs = copy.deepcopy((self.pools, self.jobs))
        return self.program(name)

    def write_file(self, path, behaviour=GOOD):
        self._contents[path] = f"{next(self._numbers)}-{behaviour}"
        (self.folder / path).parent.mkdir(exist_ok=True)
        (self.folder / path).write_text(self._contents[path])

    def delete_file(self, path):
        self._contents[path] = None
        (self.folder / path).unlink(missing_ok=True)

    def write_command(self, name, behaviour=GOOD):
        program = self.editable(name)
        words = program["command"].split()[:6]
        program["command"] = " ".join([*words, f"{next(self._numbers)}-{behaviour}"])

    def write_variable(self, name):
        self.editable(name)["env"] = {"VERSION": str(next(self._numbers))}

    def mend(self, name):
        """Replace whatever is bad in a pool or a job with a new, good release."""
        for path in self.program(name).get("files", ()):
            if not (self._contents[path] or "").endswith(GOOD):
                self.write_file(path)
        if self.version(name).behaviour != GOOD:
            self.write_command(name)

    def save(self):
        world = self._world
        world.note(json.dumps({"pools": self.pools, "jobs": self.jobs, "files": self._contents}))
        for name in (*self.pools, *self.jobs):
            editions = self.editions[name]
            if not editions or editions[-1][1] != self.version(name):
                editions.append((world.observer.moment(), self.version(name)))
        for person, prefix in enumerate(world.prefixes):
            hosts = [{"name": prefix + name, "address": name} for name in (*world.hosts, *world.absent)]
            jobs = {"jobs": self.jobs} if self.jobs else {}
            document = {**world.outages.keys(person, hosts, self.pools), "secret_stores": ["env"], **jobs}
            self.inventory(person).write_text(json.dumps(document))

    def versions_between(self, name, first, last):
        """The versions that the folder held at any time between two moments."""
        editions = self.editions[name]
        before = [version for moment, version in editions if moment <= first]
        return before[-1:] + [version for moment, version in editions if first < moment <= last]
