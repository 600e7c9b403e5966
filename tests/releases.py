"""Good and bad releases of a small program, for tests of rollouts."""

import collections

from tests.driver import pool
from tests.lab import until

_SOURCE = """import os, sys, time
with open(f"ran-{{os.getpid()}}", "w") as file:
    file.write({version!r} + os.environ.get("MODE", ""))
print("listening")
{body}
time.sleep(1000)
"""
CRASH = "time.sleep(0.1); sys.exit('out of luck')"


def release(ctl, version, body="", name="app.py"):
    """Write a version of the program into the project. `body` runs after its `ready` line."""
    (ctl.folder / name).write_text(_SOURCE.format(version=version, body=body))


def app(name="app.py", **keys):
    defaults = {"command": f"python3 {name} --worker-id {{worker}}", "files": [name], "ready": "listening"}
    return pool(**{**defaults, "settle": 0.8, **keys})


def versions(*hosts, name="app.py", folder="/srv/app"):
    """How many workers run each version, as the processes themselves have written it."""

    def read():
        files = (host.path(f"{folder}/ran-{worker.pid}") for host in hosts for worker in host.workers(name))
        written = [file.exists() and file.read_text() for file in files]
        return all(written) and [dict(collections.Counter(written))]

    # `top-up` waits for no `ready` line, so a new worker may not have written its file yet.
    return until(read)[0]
