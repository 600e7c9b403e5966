"""Real torchrun across two hosts, in a network that has only loopback. `scripts/torchrun-check` runs it."""

import subprocess

import pytest

from tests.driver import ROOT, job_of
from tests.lab import RTX_4090, network

ACTIVATE = "export PATH=/root/torch:$PATH PYTHONPATH=/mnt/site LD_LIBRARY_PATH=/mnt/python/lib GLOO_SOCKET_IFNAME=lo"
TORCHRUN = (
    "torchrun --nnodes {node_count} --node-rank {node_rank} --nproc-per-node {gpu_count}"
    " --master-addr {master_addr} --master-port {master_port} train.py"
)
TRAIN = """
import json, os, socket, sys, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
rank, hosts = dist.get_rank(), [None] * dist.get_world_size()
total = torch.tensor([10**rank])
dist.all_reduce(total)
dist.all_gather_object(hosts, socket.gethostname())
if "crash" in sys.argv and rank == 3:
    raise RuntimeError("the last process has crashed")
if "crash" in sys.argv:
    time.sleep(3600)
if os.environ["LOCAL_RANK"] == "0":
    with open(os.environ["FLEETCTL_RESULT"], "w") as file:
        json.dump({f"sum_on_{hosts[rank]}": total.item(), "hosts": hosts, "torch": torch.__version__}, file)
dist.destroy_process_group()
"""


@pytest.fixture
def isolated(lab_tools):
    with network.loopback_only():
        yield


@pytest.fixture
def hosts(isolated, lab):
    """~/torch stands for a venv, made of the Python that has PyTorch."""
    ask = "import sys, sysconfig as s; print(s.get_path('purelib'), sys.base_prefix, s.get_python_version(), sep='\\n')"
    found = subprocess.check_output([ROOT / ".venv-torch/bin/python", "-c", ask], text=True)
    site, prefix, version = found.splitlines()
    mounts = "mount -t tmpfs tmpfs /mnt; mkdir /mnt/site /mnt/python\n"
    mounts += f"mount --bind '{site}' /mnt/site; mount --rbind '{prefix}' /mnt/python\n"
    hosts = lab.add_many(["a", "b"], gpus=[RTX_4090] * 2, early=mounts)
    for host in hosts:
        programs = host.path("/root/torch")
        programs.mkdir()
        (programs / "python").symlink_to(f"/mnt/python/bin/python{version}")
        (programs / "torchrun").write_text("#!/root/torch/python\nfrom torch.distributed.run import main\nmain()\n")
        (programs / "torchrun").chmod(0o755)
    return hosts


def test_torchrun_sums_across_two_hosts_and_a_crash_stops_both(hosts, ctl):
    ctl.write(*hosts, queue={"defaults": {"activate": ACTIVATE, "timeout": "3m"}})
    (ctl.folder / "train.py").write_text(TRAIN)
    submit = ["submit", "--nodes", "2", "--gpu-count", "2", "--wait", "--", *TORCHRUN.split()]
    (task,) = job_of(ctl.json(*submit))["tasks"]
    print(task["result"])
    assert task["result"].items() >= {"sum_on_a": 1111, "sum_on_b": 1111, "hosts": ["a", "a", "b", "b"]}.items()

    report = ctl.json(*submit, "crash", status=1)
    (task,) = job_of(report)["tasks"]
    print(task["reason"], task["parts"])
    assert (task["host"], [part["state"] for part in task["parts"]]) == ("b", ["stopped", "failed"])
    assert "the last process has crashed" in ctl("logs", job_of(report)["name"], "--failed", "-n", "200").stdout
    assert not [process for host in hosts for process in host.processes() if "train.py" in process.argv]
