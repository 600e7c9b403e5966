"""The schedule, with Debian's real cron. It runs in namespaces with an empty spool, never on this machine's crontab."""

import os
import plistlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fleetctl import UsageError
from fleetctl.timers.crontab import times
from fleetctl.timers.launchd import LaunchAgent
from tests.driver import FLEETCTL, pool, require_programs
from tests.lab import until

BOOT = """
set -e
for folder in /var/spool/cron /run /etc/cron.d; do mount -t tmpfs tmpfs $folder; done
mkdir -m 1730 /var/spool/cron/crontabs
mount --bind "$1/nothing" /etc/crontab
mount --bind "$1/passwd" /etc/passwd
/usr/sbin/cron -f &
echo $! >/run/test-cron.pid
echo ready
exec sleep infinity
"""
THEIRS = b'# caf\xe9  \nMAILTO=""\n\n@yearly true # fleetctl:someone-elses\n'


@pytest.fixture
def inside(lab, home, tmp_path):
    """Runs a command where the private cron is."""
    require_programs("/usr/sbin/cron", "crontab")
    (tmp_path / "nothing").touch()
    (tmp_path / "passwd").write_text(f"root:x:0:0::{home}:/bin/sh\n")
    unshare = [
        "setpriv",
        "--pdeathsig",
        "KILL",
        "unshare",
        "--mount",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]
    with subprocess.Popen([*unshare, "sh", "-c", BOOT, "sh", tmp_path], stdout=subprocess.PIPE) as outer:
        try:
            assert outer.stdout.readline() == b"ready\n"
            init = Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text().strip()

            def run(*command, status=0, input=b"", env=None):
                argv = [*run.prefix, *command]
                done = subprocess.run(argv, input=input, capture_output=True, env={**os.environ, **(env or {})})
                assert done.returncode == status and b"Traceback" not in done.stderr, done.stdout + done.stderr
                return done.stdout + done.stderr

            run.prefix = ["nsenter", "-t", init, "-m", "-p"]
            yield run
        finally:
            outer.kill()


def test_cron_runs_the_installed_line_and_the_fleet_fills(lab, ctl, inside):
    host = lab.add()
    ctl.folder = ctl.folder / "my 100% 'fleet'"
    ctl.folder.mkdir()
    ctl.write(host, encode=pool(secrets=["TOKEN", "STORED", "ALSO"]))
    cron = [FLEETCTL, "-i", ctl.folder / "inventory.yaml", "cron"]
    inside("crontab", "-", input=THEIRS)

    ctl("secret", "set", "STORED", "--store", "file", input="FAKE-SECRET")
    said = inside(*cron, "install", status=1, env={"TOKEN": "only in this shell"})
    advice = re.findall(rb"secret (\w+) was not found.*?a timer .*?secret set (\w+) --store file", said, re.DOTALL)
    assert advice == [(b"TOKEN", b"TOKEN"), (b"ALSO", b"ALSO")]
    ctl("secret", "import", "-", "--store", "file", input="TOKEN=FAKE-SECRET\nALSO=FAKE-SECRET\n")
    inside(*cron, "install", "--every", "7m", status=2)
    inside(*cron, "install", "--dry-run")
    assert inside("crontab", "-l") == THEIRS
    assert b"No pass has run" in inside(*cron, "show")

    inside(*cron, "install", "--every", "1h")
    inside(*cron, "install", "--every", "1m")
    installed = inside("crontab", "-l")
    assert installed.startswith(THEIRS + b"* * * * * /") and installed.count(b"\n") == THEIRS.count(b"\n") + 1
    assert b"FAKE-SECRET" not in installed
    until(lambda: len(host.workers()) == 2, 150)
    until(lambda: b"ended well: 1 host up" in inside(*cron, "show"))
    inside(*cron, "remove")
    assert inside("crontab", "-l") == THEIRS


def test_the_line_carries_a_selector(lab, ctl, inside):
    ours, theirs = lab.add_many(["eu001", "us001"])
    ctl.write(ours.entry | {"tags": ["eu"]}, theirs.entry | {"tags": ["us"]}, encode=pool())
    install = [FLEETCTL, "-i", ctl.folder / "inventory.yaml", "cron", "install", "--every", "24h"]
    assert b"no host matches tag:asia" in inside(*install, "tag:asia", status=1)
    inside(*install, "tag:us", "--dry-run")
    before = theirs.sshd_log().count("Accepted")
    inside(*install, "tag:eu")
    (line,) = inside("crontab", "-l").decode().splitlines()
    inside("env", "-i", "sh", "-c", line.split(" ", 5)[5])
    assert len(ours.workers()) == 2
    assert not theirs.workers() and theirs.sshd_log().count("Accepted") == before == 1


def test_a_key_that_needs_an_ssh_agent_is_found_out_before_installing(lab, ctl, inside):
    ctl.write(lab.add(), encode=pool())
    subprocess.run(["ssh-keygen", "-q", "-p", "-a", "1", "-P", "", "-N", "passphrase", "-f", lab.key], check=True)
    said = inside(FLEETCTL, "-i", ctl.folder / "inventory.yaml", "cron", "install", status=1)
    assert b"is encrypted" in said and b"a key without a passphrase" in said
    inside("crontab", "-l", status=1)


@pytest.mark.parametrize(
    ("seconds", "fields"),
    [(60, "* * * * *"), (300, "*/5 * * * *"), (3600, "0 * * * *"), (21600, "0 */6 * * *"), (86400, "0 0 * * *")],
)
def test_even_intervals(seconds, fields):
    assert times(seconds) == fields
    with pytest.raises(UsageError):
        times(seconds * 7)


def test_the_launch_agents_plist(home):
    agent, argv = LaunchAgent("abc"), [sys.executable, "-i", "/Users/me/a & <b> 100%/inventory.yaml"]
    assert agent.path == home / "Library/LaunchAgents/fleetctl.rebalance.abc.plist"
    assert plistlib.loads(agent.entry(argv, {"PATH": "/usr/bin"}, 420).encode()) == {
        "Label": "fleetctl.rebalance.abc",
        "ProgramArguments": argv,
        "EnvironmentVariables": {"PATH": "/usr/bin"},
        "StartInterval": 420,
        "RunAtLoad": True,
        "LimitLoadToSessionType": "Aqua",
    }


def test_a_missing_cron_daemon_is_reported_and_the_line_is_still_installed(lab, ctl, inside):
    ctl.write(lab.add(), encode=pool())
    cron, warning = [FLEETCTL, "-i", ctl.folder / "inventory.yaml", "cron"], b"No cron daemon is running"
    assert warning not in inside(*cron, "install", "--dry-run")
    inside("sh", "-c", "kill -KILL $(cat /run/test-cron.pid)")
    assert warning in inside(*cron, "install", "--every", "24h")
    assert b"rebalance" in inside("crontab", "-l")
    assert warning in inside(*cron, "show") and warning in inside(*cron, "show", "--json")


LAUNCHCTL = """
import pathlib, plistlib, shutil, subprocess, sys
loaded = pathlib.Path(__file__).with_name("loaded")
if sys.argv[1] == "bootstrap":
    shutil.copy(sys.argv[3], loaded)
    sys.exit()
job = plistlib.loads(loaded.read_bytes())
assert sys.argv[-1].endswith("/" + job["Label"])
if sys.argv[1] == "bootout":
    loaded.unlink()
else:
    streams = {"stdout": open(job["StandardOutPath"], "a"), "stderr": open(job["StandardErrorPath"], "a")}
    env = {"PARENT": "launchd", **job["EnvironmentVariables"]}
    child = subprocess.Popen(job["ProgramArguments"], env=env, **streams)
    child.wait()
    print("service spawned with pid:", child.pid)
"""


def test_the_trial_on_macos_is_a_launch_agent_that_is_removed_again(tmp_path, monkeypatch):
    """launchctl is a stand-in, so this checks our requests and not launchd's answers."""
    (tmp_path / "launchctl").write_text(f"#!{sys.executable}{LAUNCHCTL}")
    (tmp_path / "launchctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    said = LaunchAgent("abc").try_out(["/bin/sh", "-c", "echo $PARENT; echo $EXTRA >&2"], {"EXTRA": "given"})
    assert said == (b"launchd\n", b"given\n")
    assert not (tmp_path / "loaded").exists()
