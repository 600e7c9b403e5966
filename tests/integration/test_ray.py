"""The pools of examples/ray.yaml with real Ray, in a network namespace that has only loopback."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from tests.driver import ROOT, acted, require
from tests.lab import HERE, network, until

ACTIVATE = """
export PATH=/root/ray/bin:$PATH PYTHONPATH=/mnt/site:/root/ray LD_LIBRARY_PATH=/mnt/python/lib
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_START_HOOK=ray_hook.stay_on_loopback RAY_USAGE_STATS_ENABLED=0
# The head reports that reporting is off. Nothing listens here.
export RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
# Small nodes, whatever the size of this machine.
export RAY_OVERRIDE_RESOURCES='{"CPU": 1}' RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES=100000000
# A dead node is given up in seconds.
export RAY_health_check_initial_delay_ms=0 RAY_health_check_period_ms=500
"""


@pytest.fixture
def isolated(lab_tools):
    with network.loopback_only():
        yield


@pytest.fixture
def ray_hosts(isolated, lab):
    """A head and two hosts with a card each. ~/ray stands for a venv, made of the Python that has Ray."""
    python = os.environ.get("TEST_RAY_PYTHON") or ROOT / ".venv-ray/bin/python"
    require(shutil.which(python), "set TEST_RAY_PYTHON to a Python that has Ray")
    ask = "import ray, sys; print(ray.__path__[0] + '/..', sys.base_prefix, '%d.%d' % sys.version_info[:2], sep='\\n')"
    site, prefix, version = subprocess.check_output([python, "-c", ask], text=True).splitlines()
    mounts = "mount -t tmpfs tmpfs /mnt; mkdir /mnt/site /mnt/python\n"
    mounts += f"mount --bind '{site}' /mnt/site; mount --rbind '{prefix}' /mnt/python\n"
    hosts = [lab.add("ray-head", gpus=[], early=mounts), *lab.add_many(["gpu01", "gpu02"], early=mounts)]
    for host in hosts:
        programs = host.path("/root/ray/bin")
        programs.mkdir(parents=True)
        (programs / "activate").write_text(ACTIVATE)
        (programs / "python").symlink_to(f"/mnt/python/bin/python{version}")
        (programs / "ray").write_text("#!/root/ray/bin/python\nfrom ray.scripts.scripts import main\nmain()\n")
        (programs / "ray").chmod(0o755)
        shutil.copy(HERE / "ray_hook.py", programs.parent)
        # Without this file the head asks the clouds' metadata services where it is, even with usage reporting off.
        host.path("/root/ray_bootstrap_config.yaml").write_text("{}\n")
    return hosts


def raylets(host):
    return [process.pid for process in host.processes() if process.argv[0].endswith("/raylet")]


def of_ray(host):
    """Ray renames its workers, so this is whatever the host did not boot with."""
    return [p.argv for p in host.processes() if p.pid != 1 and "sshd" not in p.argv[0]]


@pytest.mark.heavy
def test_a_pool_keeps_rays_nodes_running(ray_hosts, ctl):
    head, first, second = ray_hosts
    pools = yaml.safe_load((ROOT / "examples/ray.yaml").read_text().replace("10.0.0.10", "127.0.0.1"))["pools"]
    shutil.copy(ROOT / "examples/ray_tasks.py", ctl.folder)
    ctl.write(head, *(host.entry | {"tags": ["ray"]} for host in (first, second)), pools=pools)
    ctl("secret", "set", "RAY_AUTH_TOKEN", "--store", "file", input="FAKE-SECRET")

    def tasks_run_on_both():
        done = ctl("exec", "--pool", "head", "--timeout", "1m", "--json", "--", "python", "ray_tasks.py", status=None)
        said = json.loads(done.stdout)["results"][0]["lines"]
        print(*said, sep="\n")
        return [line for line in said if line.startswith("gpu")] == ["gpu01 GPU 0", "gpu02 GPU 0"]

    def joined(host, times):
        return "".join(log.read_text() for log in host.state("logs/*")).count("Ray runtime started") >= times

    assert acted(ctl.json("top-up"), "start") == ["gpu01a", "gpu02a", "ray-head-a"]
    until(lambda: joined(first, 1) and joined(second, 1), 90)
    until(tasks_run_on_both, 90)
    assert acted(ctl.json("top-up"), "start") == []

    # No controller is needed for this. `ray start --block` would notice the SIGKILL, and not the SIGTERM.
    killed = {first: raylets(first), second: raylets(second)}
    first.kill(*killed[first])
    second.kill(*killed[second], signal_name="TERM")
    until(lambda: joined(first, 2) and joined(second, 2), 90)
    for host, old in killed.items():
        assert len(raylets(host)) == 1 and raylets(host) != old
    until(tasks_run_on_both, 90)

    second.reboot()
    assert ctl.states()["gpu02a"] == "lost"
    assert acted(ctl.json("rebalance"), "start") == ["gpu02a"]
    until(lambda: joined(second, 3), 90)
    until(tasks_run_on_both, 90)

    assert all(map(of_ray, ray_hosts))
    assert {address.is_loopback for address in network.listening_addresses()} == {True}
    ctl("stop", "--all")
    until(lambda: not any(map(of_ray, ray_hosts)))
    assert network.attempts_to_leave() == 0
