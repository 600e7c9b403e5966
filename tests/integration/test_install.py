"""The package as users get it, and the demo."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fleetctl import __version__
from tests.driver import FLEETCTL, ROOT, pool, require, require_programs, states
from tests.lab import A100, until

pytestmark = pytest.mark.usefixtures("linux")
# Taken before each test's home is replaced: pip needs the user's own settings to find its index.
OUTER_ENV = dict(os.environ)


@pytest.fixture
def linux():
    require(sys.platform == "linux", "hosts need Linux")


def mentioning(folder):
    found = []
    for entry in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [entry.parent.name] if os.fsencode(folder) in entry.read_bytes() else []
        except OSError:
            continue
    return found


def check_tour(done):
    assert done.returncode == 0, done.stdout + done.stderr
    # Only `tune` writes to stderr: its plan, and then its progress.
    expected = ("POOL ", "encode ", "It stops and starts workers")
    assert [line for line in done.stderr.splitlines() if line and not line.startswith(expected)] == []
    assert "simulated" in done.stdout and "20/20" in done.stdout and "DATABASE_URL=***" in done.stdout
    assert "8/8" in done.stdout.rpartition("jobs sweep")[2]
    assert re.findall(r"^lr\.\d +(\S+) +done ", done.stdout.rpartition("results lr")[2], re.M) == ["0.1", "0.01", "0.5"]
    assert "RTX 4090 (nc-048): 4 -> 5" in done.stdout and "RTX 3090 (nc-049): 3 -> 2" in done.stdout
    assert "not-a-real-password" not in done.stdout


def check_shell(demo, **options):
    """Much quicker than the tour. It returns what the commands printed."""
    typed = "fleetctl top-up && fleetctl gpus\n"
    done = subprocess.run([*demo, "--shell"], input=typed, capture_output=True, text=True, **options)
    assert (done.returncode, done.stderr) == (0, "")
    assert "simulated" in done.stdout and "20/20" in done.stdout and "RTX 3090" in done.stdout
    return done.stdout


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_works_once_installed_and_leaves_nothing_behind(tmp_path, home, origin):
    require_programs("git")
    source, scratch, venv = tmp_path / "source", tmp_path / "scratch", tmp_path / "venv"
    shutil.copytree(ROOT / "fleetctl", source / "fleetctl", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)

    def run(*command):
        done = subprocess.run(command, cwd=source, env=OUTER_ENV, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    if origin == "wheel":
        run(sys.executable, "-m", "build", "--wheel")
        (package,) = source.glob("dist/*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for step in (["init"], ["add", "."], ["commit", "-m", "all"]):
            run(*git, *step)
        package = f"git+file://{source}"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-compile", package)
    shutil.rmtree(source)
    assert list(venv.glob(f"lib/*/site-packages/fleetctl-{__version__}.dist-info"))
    scratch.mkdir()
    env = {**os.environ, "TMPDIR": str(scratch)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # The first command compiles what is used, for the others.
    demo = [venv / "bin/fleetctl", "demo"]
    if origin == "wheel":
        # Its workers use CPU for as long as it lasts. Linux shares the CPU by session, so in its own it ends sooner.
        check_tour(subprocess.run(demo, env=env, capture_output=True, text=True, start_new_session=True))
    else:
        check_shell(demo, env=env)
    assert (mentioning(scratch), list(scratch.iterdir()), list(home.iterdir())) == ([], [], [])


def test_the_demo_needs_no_root_and_ignores_the_machines_own_gpu(lab):
    host = lab.add(gpus=[A100], with_fleetctl=True)
    command = host.fleetctl("demo", user="dev")
    before = host.processes()
    assert "A100" not in check_shell(command)
    assert host.processes() == before


def test_an_interrupted_demo_leaves_nothing_running(ctl, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    ctl.env["TMPDIR"] = str(scratch)
    touring = ctl.start("demo")
    until(lambda: "Started 16" in touring.output(), 120)
    touring.terminate()
    assert touring.wait() == 130
    assert (mentioning(scratch), list(scratch.iterdir())) == ([], [])


def test_local_needs_no_ssh(ctl):
    ctl.write({"name": "here", "address": "local"}, encode=pool(command="sleep 1000", workdir="~", per_host=2))
    try:
        assert states(ctl.json("top-up", status=None)) == {"here-a": "running", "here-b": "running"}
    finally:
        stopped = subprocess.run([FLEETCTL, "stop", "--all"], capture_output=True, text=True)
    assert "Stopped 2 workers" in stopped.stdout
