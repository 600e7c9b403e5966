"""Every test gets a home of its own, so that none can reach this machine's keys, keyring or inventory."""

import compileall
import contextlib
import os
import re
import subprocess
import sys

import pytest
from hypothesis import settings

from tests import lab as labs
from tests.driver import ROOT, Driver, kill_schedulers, require
from tests.forking import Forker
from tests.lab.provider import Provider
from tests.lab.relay import Relay

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Compile the package once. Under PYTHONDONTWRITEBYTECODE, each of thousands of commands would compile it again."""
    if not hasattr(config, "workerinput"):
        for folder in ("fleetctl", "tests/sim"):
            compileall.compile_dir(ROOT / folder, quiet=2)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """xdist gives each process one stretch of the list. Each begins with heavy tests and ends with short ones."""
    if count := getattr(config, "workerinput", {}).get("workercount"):
        items.sort(key=lambda item: (not item.get_closest_marker("heavy"), item.path.parent.name == "unit"))
        # If the stretches differ in length, the last ones are the longer.
        items[:] = [item for first in reversed(range(count)) for item in items[first::count]]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    outside = r"(FLEETCTL|XDG|SSH|VAST|RUNPOD|LAMBDA|DBUS|CUDA)_.*|.*_proxy|(WAYLAND_)?DISPLAY|COLUMNS|(NO|FORCE)_COLOR"
    for name in [name for name in os.environ if re.fullmatch(outside, name, re.IGNORECASE)]:
        monkeypatch.delenv(name)
    for folder in ("home", "work"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "keyring.backends.fail.Keyring")
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "home"
    kill_schedulers(tmp_path / "home/.local/state/fleetctl")


@pytest.fixture(scope="session")
def lab_tools(tmp_path_factory):
    """It also moves the tests to a mount namespace of their own, so that they can mount disks."""
    require(not labs.unavailable(), labs.unavailable())
    labs.keep_mounts_private()
    tools = labs.build_tools(tmp_path_factory.mktemp("tools"))
    labs.compile_agent(tools)
    return tools


@pytest.fixture
def lab(tmp_path, lab_tools):
    with contextlib.closing(labs.Lab(tmp_path / "lab", lab_tools)) as raised:
        yield raised


@pytest.fixture(scope="session")
def forker():
    """macOS's system libraries do not survive a fork, so there every command starts afresh."""
    with contextlib.closing(Forker()) as made:
        yield made if sys.platform == "linux" and not os.environ.get("TEST_NO_FORK") else None


@pytest.fixture
def ctl(tmp_path, forker):
    with contextlib.closing(Driver(tmp_path / "work", tmp_path / "lab/id_ed25519", forker=forker)) as driver:
        yield driver


@pytest.fixture
def provider():
    with contextlib.closing(Provider()) as server:
        yield server


@pytest.fixture
def relay():
    with contextlib.ExitStack() as stack:
        yield lambda *hosts, rtt_s=0.0: stack.enter_context(contextlib.closing(Relay([h.port for h in hosts], rtt_s)))


@pytest.fixture
def dead_port():
    with labs.reserve_port() as held:
        yield held.getsockname()[1]


@pytest.fixture(scope="session")
def python38():
    """The folder of a real Python 3.8."""
    path = os.environ.get("TEST_PYTHON38") or "python3.8"
    ask = "import sys; assert sys.version_info[:2] == (3, 8); print(sys.base_prefix)"
    found = subprocess.run(["sh", "-c", '"$0" -c "$1"', path, ask], capture_output=True, text=True)
    require(found.returncode == 0 and sys.platform == "linux", "set TEST_PYTHON38 to a Python 3.8")
    return found.stdout.strip()
