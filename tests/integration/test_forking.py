"""The forks that stand in for the executable in the other tests behave as it does."""

import signal
import sys

import pytest

from tests.driver import Driver, require

pytestmark = pytest.mark.usefixtures("forks")


@pytest.fixture
def forks(forker):
    require(forker, "this test needs commands to be forked")


@pytest.mark.parametrize("arguments", [["--help"], ["nonsense"], ["hosts", "é"], ["secret", "list", "--json"]])
def test_a_fork_prints_and_exits_as_the_executable_does(ctl, arguments):
    ctl.write({"name": "here", "address": "local"})
    real, forked = (driver(*arguments, status=None) for driver in (Driver(ctl.folder, ctl.key), ctl))
    assert real.output
    assert (forked.returncode, forked.stdout, forked.stderr) == (real.returncode, real.stdout, real.stderr)


@pytest.mark.parametrize(("env", "program"), [({}, "server.py"), ({"PYTHONUTF8": "0"}, "bin/fleetctl")])
def test_a_command_has_its_own_surroundings_and_can_die_of_a_signal(ctl, env, program):
    script = (
        "import os, sys; top = int(sys.argv[1]);"
        "print(os.environ['MARK'], open(f'/proc/{top}/cmdline').read(), file=open('seen', 'w'), flush=True);"
        "os.kill(top, 9)"
    )
    ctl.write(sources=[{"type": "command", "command": f'{sys.executable} -c "{script}" $PPID'}])
    ctl("hosts", env={"MARK": "marked", **env}, status=-signal.SIGKILL)
    seen = (ctl.folder / "seen").read_text()
    assert seen.startswith("marked ") and program in seen
