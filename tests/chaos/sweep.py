"""The job, and the ledger in which its tasks say what they did. Every host sees the ledger, and no fault touches it."""

import collections
from typing import NamedTuple

# Task N waits for gate N, so that the job lasts as long as the faults do and tasks end in the midst of them.
# A forgetful task exits 0 without its output, once.
SCRIPT = """\
echo "$1 {version} $(cat built || echo nothing) $(uname -n) $(date +%s.%N)" >>/run/ledger/starts
until [ -e "/run/ledger/gates/$1" ]; do sleep 0.1; done
if [ -e "/run/ledger/forgetful/$1" ]; then mv "/run/ledger/forgetful/$1" /run/ledger/forgot/; exit 0; fi
echo done >"/run/ledger/outputs/$1"
"""
FROZEN = "first"


class Start(NamedTuple):
    task: int
    version: str
    """Of the script that ran."""
    built: str
    """What the setup had left on that host."""
    host: str
    time: float


class Sweep:
    def __init__(self, ledger, tasks):
        self.ledger, self.tasks, self.gates = ledger, tasks, 0
        for part in ("gates", "forgetful", "forgot", "outputs"):
            (ledger / part).mkdir(parents=True)
        (ledger / "starts").touch()
        self.mount = f"mkdir /run/ledger; mount --bind {ledger} /run/ledger\n"
        self.job = {
            "command": "sh task.sh {task}",
            "shards": tasks,
            "vram": 1000,
            "workdir": "/root/job",
            "files": ["task.sh"],
            "setup": "echo built >built.new; mv built.new built",
            "expect": "/run/ledger/outputs/{task}",
            "retries": 1,
        }

    def write_script(self, folder, version=FROZEN):
        (folder / "task.sh").write_text(SCRIPT.format(version=version))

    def make_forgetful(self, tasks):
        for task in tasks:
            (self.ledger / f"forgetful/{task}").touch()

    def open_gates(self, count):
        """Let the first `count` tasks end."""
        for task in range(self.gates, count):
            (self.ledger / f"gates/{task}").touch()
        self.gates = max(self.gates, count)

    def starts(self):
        lines = (self.ledger / "starts").read_text().splitlines()
        return [Start(int(task), *words, float(time)) for task, *words, time in map(str.split, lines)]

    def outputs(self):
        return {int(path.name) for path in (self.ledger / "outputs").iterdir() if path.read_text()}

    def audit(self, excused):
        """The tasks that broke each promise. `excused` counts, by a task's name, the times that it lost its keeper."""
        starts = self.starts()
        times = collections.Counter(start.task for start in starts)
        times.subtract(int(path.name) for path in (self.ledger / "forgot").iterdir())
        return {
            "tasks lost": set(range(self.tasks)) - self.outputs(),
            "tasks repeated": {task for task in times if times[task] > 1 + excused.get(f"j.{task}", 0)},
            "tasks on edited code": {start.task for start in starts if start.version != FROZEN},
            "starts before the setup": {start.task for start in starts if start.built != "built"},
        }
