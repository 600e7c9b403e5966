"""The real command, where it needs no host."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fleetctl import inventory
from tests.driver import FLEETCTL, require, require_programs


def test_help_imports_none_of_the_slow_libraries():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fleetctl", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "top-up" in done.stdout and "click" in imported
    assert not imported & {"asyncssh", "keyring", "httpx", "rich", "yaml", "asyncio", "msgspec"}


def test_init_writes_an_inventory_that_loads_and_never_overwrites_one(ctl):
    ctl("init", "--hosts", "gpu[1,3],me@box:23", "[2001:db8::4]:23", "--vast", "*x*", "--command", "run: {worker} # it")
    loaded = inventory.load()
    assert [host.name for host in loaded.hosts] == ["gpu1", "gpu3", "box-23", "2001-db8-4-23"]
    assert (loaded.sources[0].label, loaded.pools[0].command) == ("*x*", "run: {worker} # it")
    assert "exists already" in ctl("init", "--vast", status=2).stderr
    assert inventory.load() == loaded
    ctl("init", "--hosts", "not/a/host", "--force", status=2)
    assert inventory.load() == loaded


def test_the_inventory_may_be_named_before_or_after_the_command(ctl):
    Path("other.yaml").write_text("hosts: [me@gpu1:23]")
    assert ctl("-i", "other.yaml", "hosts").stdout == ctl("hosts", "-i", "other.yaml").stdout
    assert "me@gpu1:23" in ctl("hosts", "-i", "other.yaml").stdout
    assert "cannot read nothing.yaml" in ctl("hosts", "-i", "nothing.yaml", status=2).stderr


def test_a_tilde_in_the_inventorys_path_means_the_same_to_every_command(ctl, home):
    ctl("init", "--hosts", "gpu1", "--inventory=~/fleet.yaml")
    assert (home / "fleet.yaml").exists() and "gpu1" in ctl("hosts", "--inventory=~/fleet.yaml").stdout
    assert "cannot read ~no-such-user/a.yaml" in ctl("hosts", "-i", "~no-such-user/a.yaml", status=2).stderr


def test_an_argument_that_is_not_utf_8_is_refused_like_any_other(ctl):
    latin_1 = os.fsdecode(b"caf\xe9")
    assert "not UTF-8" in ctl("init", "--command", latin_1, status=2).stderr
    ctl("init", "--hosts", "gpu1")
    assert ctl.json("hosts", latin_1, status=2)["errors"][0]["message"] == "no host matches caf?"
    assert "cannot read caf?" in ctl.json("hosts", "-i", latin_1, status=2)["errors"][0]["message"]


def test_a_host_is_not_called_local_when_sshs_config_cannot_be_read(ctl):
    ctl.write("gpu1", "me@gpu2:23", ssh={"config": "missing", "user": None})
    logins = [line.split()[1] for line in ctl("hosts").stdout.splitlines()[1:3]]
    assert logins == ["gpu1", "me@gpu2:23"]


def test_what_this_machine_refuses_is_told_without_a_traceback(ctl):
    require(sys.platform == "linux", "this test needs /dev/full and `local`")
    ctl.write("local", jobs={"j": {"command": "true"}})
    Path("a-file").touch()
    detached = ctl.json("run", "j", "--detach", env={"XDG_STATE_HOME": str(Path("a-file").absolute())}, status=1)
    assert "Not a directory" in detached["errors"][0]["message"]
    assert "/no/shell" in ctl("ssh", "*", env={"SHELL": "/no/shell"}, status=1).stderr
    for flags in ([], ["--json"]):
        with open("/dev/full", "w") as full:
            done = subprocess.run([FLEETCTL, "hosts", *flags], stdout=full, stderr=subprocess.PIPE, text=True)
        assert (done.returncode, done.stderr.splitlines()[0]) == (1, "error: No space left on device")


@pytest.mark.parametrize(
    ("words", "expected"),
    [("top-", "top-up"), ("logs gp", "gpu1 gpu2"), ("ps --pool ''", "work"), ('stop "\'!gp"', "!gpu1 !gpu2")],
)
def test_completion_in_bash(ctl, words, expected):
    require_programs("bash")
    ctl("init", "--hosts", "gpu[1-2]")
    script = f"""eval "$({FLEETCTL} completion bash)"; COMP_WORDS=(fleetctl {words})
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _fleetctl_completion {FLEETCTL}; echo "${{COMPREPLY[@]}}" """
    assert (
        subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=os.environ).stdout.strip()
        == expected
    )
