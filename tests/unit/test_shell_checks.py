"""The checks that are added to a script. How commands end with them is in integration/test_shell_failures.py."""

import subprocess

import pytest
from msgspec.structs import replace

from fleetctl.inventory.pool import Pool
from fleetctl.model import Host, Snapshot
from fleetctl.remote.launch_spec import program_spec, setup_spec

HOST = Host(name="h")


def checks_of(command, values=(), **keys):
    return program_spec(Pool(name="p", command=command, **keys), "w", HOST, Snapshot(gpus=()), (), dict(values))[
        "checks"
    ]


def run(checks):
    done = subprocess.run(["bash", "--norc", "-c", checks["script"]], capture_output=True, text=True)
    return done.returncode, done.stdout


def test_revisions_are_those_from_before_strict_until_it_is_set():
    pool = Pool(name="p", command="a | b", activate="c\nd", setup="e && f {host}\ng")
    pools = [replace(pool, strict=strict) for strict in (None, True, False)]
    assert pool.revision() == "29723bb3185fe8ea"
    assert len({pool.revision() for pool in pools}) == 3
    assert {setup_spec(pool, HOST, [])["revision"] for pool in pools} == {"e3b5147b97e3e075"}


@pytest.mark.parametrize("command", ["python train.py", "cd x && A=1 exec python train.py >log 2>&1 # a | b"])
def test_a_command_whose_status_tells_everything_runs_as_it_is(command):
    assert checks_of(command, activate="source venv/bin/activate", strict=True) is None


def test_a_placeholder_may_be_a_whole_line_or_stand_for_nothing():
    checks = checks_of("{first}\n{second}\necho c", {"first": (), "second": ("echo", "a; b")}, strict=True)
    assert run(checks) == (0, "a; b\nc\n")


@pytest.mark.parametrize("start", ["coproc NAME { true; }\n", "true\n" * 2000], ids=["unknown syntax", "too long"])
def test_a_script_that_cannot_be_checked_says_so_and_strict_still_stops_it(start):
    lenient, strict = (checks_of(start + "false | cat\necho on", strict=strict) for strict in (None, True))
    assert run(lenient) == (0, "on\n") and "are not checked" in lenient["notes"][0]
    assert run(strict) == (1, "") and "set -eo pipefail" in strict["notes"][0]
