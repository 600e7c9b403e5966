"""Running the real `fleetctl` command as a user would."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parent.parent
FLEETCTL = str(Path(sys.executable).with_name("fleetctl"))
WORKER = "python3 worker.py --worker-id {worker}"
# For a test that waits for `ssh.timeout` to run out. That also bounds a healthy login, which a busy machine slows.
SHORT_TIMEOUT_S = 12


def require(condition, reason):
    """A contributor may lack root or a tool. CI may not."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_programs(*names):
    for name in names:
        require(shutil.which(name), f"this test needs {name}")


def pool(arguments="", **keys):
    target = {} if "per_host" in keys else {"per_gpu": 2}
    return {"command": f"{WORKER} {arguments}".strip(), "workdir": "/srv/app", **target, "settle": 0.2, **keys}


def states(report):
    return {worker["name"]: worker["state"] for host in report["hosts"] for worker in host["workers"] or ()}


def steps(report, action):
    return [step for host in report["hosts"] for step in host["steps"] if step["action"] == action]


def acted(report, action):
    return sorted(step["worker"] for step in steps(report, action))


def up(report):
    return [host["state"] for host in report["hosts"]]


def job_of(report):
    (job,) = report["jobs"]
    return job


def task_states(report):
    return [task["state"] for task in job_of(report)["tasks"]]


def codes(report):
    return [(error["host"], error["code"]) for error in report["errors"]]


def schedulers(state_folder):
    """The process ids of the background schedulers that hold a lock in this folder. 0 is one that is starting."""
    found = []
    for path in Path(state_folder).glob("locks/scheduler-*"):
        with path.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                # Until a new scheduler has signed the lock, that names the command which started it.
                pid = int((lock.read().split() or [0])[-1])
                found.append(0)
                with contextlib.suppress(OSError):
                    found[-1] = pid * (b"\0scheduler\0" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return found


def kill_schedulers(state_folder):
    deadline = time.monotonic() + 60
    while (pids := schedulers(state_folder)) and time.monotonic() < deadline:
        for pid in filter(None, pids):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


class Driver:
    def __init__(self, folder, key, program=(FLEETCTL,), forker=None):
        """With a `forker` from tests/forking, the commands that are waited for skip Python's start and the imports."""
        self.folder, self.key, self.program, self.forker = folder, key, program, forker
        self.env = {}
        self.via = None
        self._started = []

    def write(self, *hosts, ssh=None, **sections):
        """An inventory. A section `encode` is short for a pool of that name."""
        pools = {"pools": {"encode": sections.pop("encode")}} if "encode" in sections else {}
        entries = {"hosts": [getattr(host, "entry", host) for host in hosts]} if hosts else {}
        document = {
            "ssh": {"user": "root", "key": str(self.key), "via": self.via, **(ssh or {})},
            **entries,
            **pools,
            **sections,
        }
        draft = self.folder / "inventory.draft"
        draft.write_text(yaml.safe_dump(document, sort_keys=False))
        draft.replace(self.folder / "inventory.yaml")

    def __call__(self, *arguments, status=0, input="", env=None, limits=None):
        """`limits` are options of `ulimit`."""
        limiting = ["bash", "-c", f'ulimit {limits}; exec "$@"', "bash"] if limits else []
        command = [*limiting, *self.program, *map(str, arguments)]
        env = {**os.environ, **self.env, **(env or {})}
        options = {"input": input, "cwd": self.folder, "env": env, "timeout": 200}
        if self.forker and command[0] == FLEETCTL and self.forker.suits(env):
            done = self.forker.run(command, **options)
        else:
            done = subprocess.run(command, capture_output=True, text=True, **options)
        done.output = done.stdout + done.stderr
        assert "Traceback" not in done.stderr.replace("       Traceback", ""), done.output
        assert "fleetctl failed with" not in done.output, done.output
        assert "Warning" not in done.stderr and "FAKE-SECRET" not in done.output, done.output
        assert status is None or done.returncode == status, done.output
        return done

    def json(self, *arguments, status=0, **options):
        end = arguments.index("--") if "--" in arguments else len(arguments)
        done = self(*arguments[:end], "--json", *arguments[end:], status=status, **options)
        report = json.loads(done.stdout)
        assert report["version"] == 1
        assert report["ok"] is (done.returncode == 0)
        return report

    def states(self, *selectors):
        return states(self.json("ps", *selectors, status=None))

    def start(self, *arguments):
        """In the background. `output()` is what it has printed so far."""
        log = self.folder.parent / f"output-{len(self._started)}"
        with log.open("w") as file:
            process = subprocess.Popen(
                [*self.program, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                cwd=self.folder,
                env={**os.environ, **self.env},
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        process.output = log.read_text
        self._started.append(process)
        return process

    def close(self):
        for process in self._started:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
