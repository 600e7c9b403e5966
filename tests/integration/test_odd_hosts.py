"""Hosts that are not as one would wish."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from tests.driver import FLEETCTL, SHORT_TIMEOUT_S, acted, codes, pool, up
from tests.lab import RTX_4090, until


@pytest.mark.parametrize("nvml", [True, False], ids=["nvml", "nvidia-smi"])
def test_the_agent_runs_under_python_38(lab, ctl, python38, nvml):
    host = lab.add(nvml=nvml, gpus=[RTX_4090] * 2, early=f"mount --bind {python38} /mnt")
    if nvml:
        host.run("mount -t tmpfs tmpfs /usr/local/bin")  # No nvidia-smi to fall back on.
    host.by_hand("python3 worker.py --worker-id nc-048")
    until(host.workers)
    ctl.env["TOKEN"] = "FAKE-SECRET"
    ctl.write(host, ssh={"python": "/mnt/bin/python3.8"}, encode=pool("--say TOKEN --port {port}", secrets=["TOKEN"]))
    assert next(c for c in ctl.json("doctor")["checks"] if c["name"] == "python")["detail"].startswith("3.8.")
    assert ctl.json("top-up")["summary"][0]["running"] == 4
    assert host.path(f"/proc/{host.keepers()['nc-048b']}/exe").readlink().name == "python3.8"
    until(lambda: "TOKEN=***" in ctl("logs", "nc-048b").stdout)
    old = host.worker("nc-048b").pid
    host.kill(old)
    until(lambda: (worker := host.worker("nc-048b")) and worker.pid != old)
    ctl("stop", "--all", "--adopted")
    assert host.running() == []


def test_python_is_found_under_conda_and_its_absence_is_explained(lab, ctl, python38):
    hide = "for p in /usr/bin/python3*; do mount --bind /dev/null $p; done; mount -t tmpfs tmpfs /opt"
    conda = lab.add("nc-001", early=f"mount --bind {python38} /mnt; {hide}; ln -s /mnt /opt/conda")
    ctl.write(conda, lab.add("nc-002", early=hide))
    report = ctl.json("ps", status=1)
    assert codes(report) == [("nc-002", "python")]
    assert report["hosts"][0]["gpus"][0]["model"] == "RTX 4090"


def test_the_cache_is_used_only_if_it_is_whole_and_the_users_own(lab, ctl):
    host = lab.add(cached_agent=False)
    ctl.write(host)
    ctl("ps")
    (cached,) = host.path("/root/.cache/fleetctl/agent").iterdir()
    good, inode = cached.read_bytes(), cached.stat().st_ino
    ctl("ps")
    assert cached.stat().st_ino == inode
    for spoil in (
        lambda: cached.write_bytes(good[:999]),
        lambda: cached.chmod(0o666),
        lambda: os.chown(cached, 4243, 0),
    ):
        spoil()
        with contextlib.closing(cached.open()) as spoiled:
            assert up(ctl.json("ps")) == ["up"]
            assert os.fstat(spoiled.fileno()).st_nlink == 0


def test_looking_needs_no_write_on_the_host(lab, ctl):
    host = lab.add(late="mount -t tmpfs -o ro tmpfs /root; mount -t tmpfs -o ro tmpfs /tmp")
    host.by_hand("python3 worker.py --worker-id nc-048")
    until(host.workers)
    ctl.write(host, encode=pool())
    assert ctl.states() == {"nc-048a": "running"}
    assert codes(ctl.json("top-up", status=1)) == [("nc-048", "not_writable")]
    ctl("stop", "nc-048a")
    assert host.workers() == []


def test_hosts_that_share_a_home_keep_their_own_records(lab, ctl):
    first = lab.add("lab1")
    second = lab.add("lab2", early=f"mount --bind {first.folder}/root /run/host/root")
    ctl.write(first, second, encode=pool())
    ctl("top-up")
    assert list(ctl.states()) == ["lab1a", "lab1b", "lab2a", "lab2b"]
    assert len(list(first.path("/root/.local/state/fleetctl/hosts").iterdir())) == 2


def test_a_host_with_no_ps_and_no_bash(lab, ctl):
    host = lab.add(shell="/bin/dash", late="for p in ps pgrep pkill bash; do mount --bind /dev/null /usr/bin/$p; done")
    ctl.write(host, encode=pool())
    assert ctl.json("top-up")["summary"][0]["running"] == 2
    ctl("stop", "--all")
    assert host.workers() == []


def test_a_python_that_is_too_old_is_passed_over(lab, ctl):
    host = lab.add()
    # A stand-in: it answers as the first stage does under Python 3.7.
    host.run("mount -t tmpfs tmpfs /usr/local/bin; cd /usr/local/bin; echo 'exit 97' >python3; chmod +x python3")
    ctl.write(host)
    assert up(ctl.json("ps")) == ["up"]


def test_a_worker_that_rewrites_its_title_and_environment_still_counts_once(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(command="exec -a 'ray::Worker' env -i sh -c 'sleep 1000 & sleep 1000'"))
    ctl("top-up")
    assert (acted(ctl.json("top-up"), "start"), len(ctl.states())) == ([], 2)
    ctl("stop", "--all")
    assert not [process for process in host.processes() if process.argv == ["sleep", "1000"]]


def test_a_worker_inherits_no_descriptor_and_no_ignored_signal(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(command="sleep 1000", per_gpu=1))
    pid = ctl.json("top-up")["hosts"][0]["workers"][0]["pid"]
    status = dict(line.split(":\t") for line in host.path(f"/proc/{pid}/status").read_text().splitlines())
    assert (int(status["SigIgn"], 16) & 0x7FFFFFFF, int(status["SigBlk"], 16)) == (0, 0)
    assert sorted(os.listdir(host.path(f"/proc/{pid}/fd"))) == ["0", "1", "2"]


def test_values_beyond_ascii_arrive_whatever_the_locales(lab, ctl):
    host = lab.add(sshd="SetEnv LC_ALL=POSIX PYTHONUTF8=0")
    ctl.env |= {"LC_ALL": "POSIX", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    ctl.write(host, encode=pool("--say WORD", env={"WORD": "café"}, per_gpu=1))
    ctl("top-up")
    assert until(lambda: host.worker("nc-048a")).env["WORD"] == "café"
    until(lambda: "WORD=caf?" in ctl("logs", "nc-048a").stdout)
    assert ctl("ps").stdout.isascii()


def test_locks_stay_off_a_home_that_is_not_local(lab, ctl):
    host = lab.add(late="mount -t ramfs ramfs /root")
    ctl.write(host, encode=pool())
    ctl("top-up")
    names = sorted(path.name for path in host.path("/tmp").glob("fleetctl-0-*/*"))
    assert host.state("locks") == [] and names == ["host", "nc-048a.name", "nc-048b.name", "pools+history"]


def test_a_progress_bar_of_many_megabytes_shows_as_its_last_state(lab, ctl):
    host = lab.add()
    bar = "python3 -c \"print(''.join('\\r%d' % n for n in range(1500000)), end='')\"; sleep 1000"
    ctl.write(host, encode=pool(command=bar, per_gpu=1))
    ctl("top-up")
    until(lambda: ctl("logs", "nc-048a", "-n", "1").stdout == "1499999\n")


def test_sixteen_logs_are_followed_through_one_channel(lab, ctl):
    host = lab.add(sshd="MaxSessions 1")
    ctl.write(host, encode=pool(command="while :; do echo tick; sleep 0.5; done", per_gpu=16))
    ctl("top-up")
    following = ctl.start("logs", "nc-048", "-f", "-n", "0")
    until(lambda: len({line for line in following.output().splitlines() if line.endswith("| tick")}) == 16)


@pytest.mark.heavy
def test_the_host_lock_goes_when_its_controller_falls_silent(lab, ctl):
    host = lab.add()
    ctl.write(host)
    hold = (
        "import asyncio, os, signal\n"
        "from fleetctl import inventory\n"
        "from fleetctl.session import controller, fanout, selection, session\n"
        "async def freeze(visit, agent):\n"
        "    async with agent.lock():\n"
        "        print(flush=True)\n"
        "        os.kill(os.getpid(), signal.SIGSTOP)\n"
        "async def main():\n"
        "    ours = controller.Controller(inventory.load(None))\n"
        "    async with session.open_session(ours, selection.Selection()) as s:\n"
        "        await fanout.on_each_host(s, freeze)\n"
        "asyncio.run(main())"
    )
    with subprocess.Popen([sys.executable, "-c", hold], stdout=subprocess.PIPE) as frozen:
        try:
            frozen.stdout.readline()
            ctl.write(host, ssh={"timeout": SHORT_TIMEOUT_S}, encode=pool())
            assert codes(ctl.json("top-up", status=1)) == [("nc-048", "busy")]
            ctl.write(host, ssh={"timeout": 100}, encode=pool())
            assert len(acted(ctl.json("top-up"), "start")) == 2
        finally:
            frozen.kill()


def test_doctor_finds_what_logind_a_full_disk_and_a_broken_activate_would_do(lab, ctl):
    logind = (
        "mkdir -p /run/systemd/system; mount -t tmpfs tmpfs /etc/systemd; mount -t tmpfs -o size=1m tmpfs /home/dev"
    )
    host = lab.add(late=f"{logind}; printf '[Login]\\nKillUserProcesses=yes\\n' >/etc/systemd/logind.conf")
    pools = {
        "conda": pool(activate="conda activate x"),
        "path": pool(activate="PATH=/nowhere"),
        "fine": pool(activate="true"),
    }
    ctl.env["TOKEN"] = "FAKE-SECRET"
    jobs = {
        "j": {"command": "python3 x.py", "workdir": "/nowhere", "secrets": ["TOKEN"]},
        "big": {"command": "true", "vram": "1 TB"},
    }
    ctl.write(host, ssh={"user": "dev"}, pools=pools, jobs=jobs)
    report = ctl.json("doctor", status=1)
    found = {error["code"]: error for error in report["errors"]}
    assert found.keys() == {"killed_at_logout", "disk_full", "activate_failed", "no_program", "no_workdir", "no_place"}
    assert (
        "conda: command not found" in found["activate_failed"]["log"][-1]
        and "conda.sh" in found["activate_failed"]["fix"]
    )
    assert [any(words in note for note in report["notes"]) for words in ("enable-linger", "cron")] == [True, True]


def test_an_encrypted_keys_passphrase_is_asked_for_once_on_a_terminal(lab, ctl):
    ctl.write(*lab.add_many(["nc-001", "nc-002"]))
    subprocess.run(["ssh-keygen", "-q", "-p", "-a", "1", "-P", "", "-N", "open sesame", "-f", lab.key], check=True)
    ours, theirs = os.openpty()
    command = ["setsid", "--ctty", "--wait", FLEETCTL, "ps", "--json"]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, stderr=theirs) as process:
        shown = b""
        while b"Passphrase for" not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, b"open sesame\n")
        assert up(json.load(process.stdout)) == ["up", "up"]
    os.close(ours)
    os.close(theirs)
