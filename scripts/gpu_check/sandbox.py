"""The real fleetctl command on the host `local`, with a home that lasts as long as the check."""

import fcntl
import json
import os
import signal
import site
import subprocess
import sys
import tempfile
from pathlib import Path

from verdicts import Failure

TIMEOUT_S = 120


def run(name, argv, **options):
    try:
        return subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=TIMEOUT_S, **options
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"{name} gave no answer in {TIMEOUT_S} s") from None


def last_words(done):
    return (done.stderr.strip() or done.stdout.strip() or f"exit status {done.returncode}").splitlines()[-1]


class Sandbox:
    def __enter__(self):
        self._home = tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True)
        self.folder = Path(self._home.name)
        # Workers wait for this lock and then leave, so they end even if the check is killed.
        self.lifeline = (self.folder / "lifeline").open("w")
        fcntl.flock(self.lifeline, fcntl.LOCK_EX)
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "FLEETCTL_"))}
        self._env |= {"HOME": str(self.folder), "PYTHONUSERBASE": site.getuserbase()}
        self.write()
        return self

    def __exit__(self, *_):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        with self._home, self.lifeline:
            if self._has_pool:
                self.fleetctl("stop", "--all")

    def write(self, pool=None, **host):
        self._has_pool = pool is not None
        document = {"hosts": [{"name": "gpu-check", "address": "local", **host}], "ssh": {"timeout": 60}}
        (self.folder / "inventory.yaml").write_text(json.dumps(document | ({"pools": {"cuda": pool}} if pool else {})))

    def fleetctl(self, *arguments):
        name = f"`fleetctl {arguments[0]}`"
        inventory = self.folder / "inventory.yaml"
        done = run(name, [sys.executable, "-P", "-m", "fleetctl", "-i", inventory, *arguments, "--json"], env=self._env)
        if done.returncode > 1 or not done.stdout:
            raise Failure(f"{name} failed: {last_words(done)}")
        return json.loads(done.stdout)
