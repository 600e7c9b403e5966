"""Hosts that are not as one would wish."""

import contextlib
import os

import pytest

from tests.driver import codes, pool, up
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
    host = lab.add()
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
