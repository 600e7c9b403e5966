"""Two controllers, which know the hosts by different names, keep one pool filled. The first also runs the job."""

import collections
import shutil
import sys

from tests.chaos.observer import TARGET
from tests.driver import pool
from tests.lab import RIG

# The real command, except that a job lists its hosts every second. Otherwise it would miss most of the bad listings.
HURRIED = """\
from fleetctl.cli import main
from fleetctl.jobs import loop_group
loop_group.RELIST_S /= 30
main()
"""
JOB = (0, "run", "j")


class Controllers:
    def __init__(self, site, observer, env):
        encode = pool(
            "--children 1 --say TOKEN --every 1000",
            per_gpu=TARGET,
            secrets=["TOKEN"],
            settle=0,
            adopt=False,
            workdir="/root/pool",
            files=["worker.py"],
            setup="touch built",
        )
        sections = {"encode": encode, "jobs": {"j": site.sweep.job}}
        self.drivers = [
            site.controller("first", r"nc-\d+", env, (sys.executable, "-c", HURRIED), **sections),
            site.controller("second", r"codec-nc-\d+", env, **sections),
        ]
        for driver in self.drivers:
            shutil.copy(RIG / "worker.py", driver.folder)
        self.processes = dict.fromkeys([JOB, *((number, "rebalance", "--every", "0.3") for number in (0, 1))])
        self.gave_up = collections.Counter()
        """The last errors of the commands that ended by themselves with an error."""
        self._observer = observer

    def keep_running(self):
        """Start again what was killed or has failed, as a person or a timer would."""
        for (number, *command), process in self.processes.items():
            if process is None or process.poll() not in (None, 0):
                if process:
                    self._observer.read_output(process.output())
                if process and process.returncode > 0:
                    errors = [line for line in process.output().splitlines() if line.startswith(("✗", "error:"))]
                    self.gave_up[f"`{command[0]}` said: {' | '.join(errors[-4:])}"] += 1
                self.processes[number, *command] = self.drivers[number].start(*command)

    def job_is_done(self):
        return self.processes[JOB].poll() == 0

    def kill_all(self):
        for process in self.processes.values():
            process.kill()
            process.wait()
            self._observer.read_output(process.output())
