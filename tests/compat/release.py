"""Release 0.1.0 itself, taken from git and run with today's Python and libraries."""

import compileall
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.driver import ROOT, Driver, require

COMMIT = "c91070e"
PYTHON = (sys.executable, "-P")
FIXTURES = Path(__file__).parent / "v0_1_0"


def extract(folder):
    archive = subprocess.run(["git", "archive", COMMIT, "fleetctl", "examples"], cwd=ROOT, capture_output=True)
    require(archive.returncode == 0, f"this test needs a clone with the commit {COMMIT}: run `git fetch --unshallow`")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    compileall.compile_dir(folder / "fleetctl", quiet=2)
    where = [*PYTHON, "-c", "import fleetctl; print(fleetctl.__path__[0], end='')"]
    found = subprocess.check_output(where, env={**os.environ, "PYTHONPATH": str(folder)}, text=True)
    assert found == str(folder / "fleetctl"), "today's code hides the release"
    return folder


def release_driver(release, folder, key):
    """A driver for the release that `extract` put in the folder `release`."""
    driver = Driver(folder, key, program=(*PYTHON, "-m", "fleetctl"))
    driver.env["PYTHONPATH"] = str(release)
    return driver
