"""Short runs of tests/chaos. Each has a process of its own, which keeps its mounts to itself."""

import subprocess
import sys

import pytest

from tests.chaos.mutants import MUTANTS, without
from tests.driver import ROOT


def chaos(*arguments):
    command = [sys.executable, "-m", "tests.chaos", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.heavy
def test_a_short_chaos_run_breaks_no_promise(lab_tools):
    done = chaos("--faults", "50", "--seed", "1")
    assert done.returncode == 0, done.stdout


@pytest.mark.heavy
def test_the_chaos_run_notices_a_task_that_is_done_without_its_output(lab_tools):
    done = chaos("--faults", "6", "--without", "expected-outputs")
    assert done.returncode == 1 and "tasks lost: 5\n" in done.stdout, done.stdout


@pytest.mark.parametrize("safeguard", MUTANTS)
def test_each_safeguard_can_be_taken_out(tmp_path, safeguard):
    without(safeguard, tmp_path)
    for patch in MUTANTS[safeguard]:
        assert patch.instead in (tmp_path / "mutant/fleetctl" / patch.file).read_text()
