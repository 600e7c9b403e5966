"""scripts/gpu-check on a lab host, offline, against the simulated NVML, nvidia-smi and libcuda."""

import fcntl
import re
import subprocess
import sys

import pytest

from tests.driver import ROOT, pool
from tests.lab import HERE, L40S, RTX_4090, until

READINGS = ["NVML reading", "nvidia-smi reading"]
CHECKS = [*READINGS, "top-up", "pinning", "card memory", "worker memory", "second top-up", "stop", "freed memory"]
PASSED = dict.fromkeys(CHECKS, "ok")


@pytest.fixture(scope="module")
def libcuda(lab_tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", HERE / "cuda.c"], check=True)
    return folder


@pytest.fixture
def machine(lab, libcuda):
    mounts = f"mkdir /mnt/scripts /mnt/cuda; mount --bind '{ROOT}/scripts' /mnt/scripts\n"
    mounts += f"mount --bind '{libcuda}' /mnt/cuda\n"
    return lambda *gpus, **options: lab.add(gpus=gpus, with_fleetctl=True, early=mounts, **options)


def command(host, *arguments, env=()):
    python = "PYTHON=/mnt/python/bin/python{}.{}".format(*sys.version_info)
    settings = [python, "PYTHONPATH=/mnt/site", "LD_LIBRARY_PATH=/mnt/python/lib:/mnt/cuda", *env]
    return host.inside("env", *settings, "/mnt/scripts/gpu-check", *arguments)


def cuda_workers(host):
    return host.running("/mnt/scripts/gpu_check/cuda_worker.py")


def finish(host, process, status):
    """The verdicts by name, and all that was printed."""
    output = process.communicate(timeout=200)[0]
    assert process.returncode == status and "Traceback" not in output, output
    assert not cuda_workers(host) and not list(host.path("/tmp").glob("gpu-check*"))
    return {name: word for word, name in re.findall(r"^(ok|FAIL|skip|n/a) +(.+?): ", output, re.MULTILINE)}, output


def start(host, *arguments, **options):
    argv = command(host, *arguments, **options)
    return subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def check(host, *arguments, status, **options):
    return finish(host, start(host, *arguments, **options), status)


def test_it_passes_and_leaves_the_users_card_workers_and_home_alone(machine, ctl):
    host = machine(RTX_4090, L40S, RTX_4090)
    ctl.write(host.entry | {"gpus": [0]}, encode=pool("--vram 500 --every 1000", per_gpu=1))
    ctl("top-up")
    until(lambda: list(host.path("/run/lab/claims").iterdir()))
    theirs, files = host.workers(), sorted(host.path("/root").rglob("*"))
    verdicts, output = check(host, status=0, env=["XDG_STATE_HOME=/root/state"])
    assert verdicts == PASSED | {"GPU 0": "skip"}
    assert "4 CUDA workers run, 2 on each card (GPU 1, 2)" in output and "rose by 1112, 1112 MiB" in output
    assert "2 x NVIDIA GeForce RTX 4090, 1 x NVIDIA L40S, driver 570.86.15" in output and "9 passed, 0 failed" in output
    assert host.workers() == theirs and sorted(host.path("/root").rglob("*")) == files


def test_in_a_container_a_workers_memory_cannot_be_measured(machine):
    verdicts, _ = check(machine((*RTX_4090, 9000), container=True), "--gpus", "0", status=0)
    assert verdicts == PASSED | {"worker memory": "n/a"}


def test_a_libcuda_that_ignores_the_pinning_fails_and_no_other_card_is_touched(machine):
    host = machine((*RTX_4090, 9000), RTX_4090)
    host.path("/run/lab/cuda-unpinned").touch()
    verdicts, _ = check(host, status=1)
    assert (verdicts["pinning"], verdicts["card memory"]) == ("FAIL", "FAIL")
    assert not list(host.path("/run/lab/claims").iterdir())


def test_memory_that_is_not_taken_or_not_given_back_fails(machine):
    host = machine(RTX_4090)
    host.path("/run/lab/cuda-stingy").touch()
    process = start(host)
    until(lambda: cuda_workers(host), 60)
    with host.path("/run/lab/claims/leak").open("w") as leak:
        fcntl.flock(leak, fcntl.LOCK_EX)
        print("0 100 1", file=leak, flush=True)
        verdicts, _ = finish(host, process, 1)
    assert verdicts == PASSED | dict.fromkeys(["card memory", "worker memory", "freed memory"], "FAIL")


def test_readings_that_differ_and_a_worker_that_dies_fail(machine):
    host = machine(RTX_4090)
    # Under this pair of quirks NVML counts the driver's reserve as used, and the stand-in for nvidia-smi does not.
    for quirk in ("reserve", "old-driver", "cuda-full"):
        host.path(f"/run/lab/{quirk}").touch()
    verdicts, output = check(host, status=1)
    assert verdicts == {"NVML reading": "FAIL", "nvidia-smi reading": "ok", "top-up": "FAIL"}
    assert "used_mib 600, and nvidia-smi says 0" in output and "CUDA_ERROR_OUT_OF_MEMORY" in output


def test_with_no_free_card_nothing_is_started(machine):
    host = machine((*RTX_4090, 9000), (*RTX_4090, 0, 0, "mig"), RTX_4090)
    verdicts, output = check(host, status=1, env=["CUDA_VISIBLE_DEVICES=0,1"])
    skipped = {f"GPU {index}": "skip" for index in range(3)}
    assert verdicts == dict.fromkeys(READINGS, "ok") | skipped | {"cannot go on": "FAIL"} and "--gpus" in output
    assert "there is no GPU 3" in check(host, "--gpus", "3", status=2)[1]


def test_no_card_is_status_2_and_a_broken_driver_is_a_failure(machine):
    host = machine(RTX_4090)
    host.set_card(0, health="mismatch")
    assert "version mismatch" in check(host, status=1)[1]
    host.path("/run/lab/gpus").write_text("")
    assert "no NVIDIA card" in check(host, status=2)[1]
    host.run("mount -t tmpfs tmpfs /usr/local/bin; mount -t tmpfs tmpfs /usr/local/lib")
    assert "no NVIDIA card" in check(host, status=2)[1]


@pytest.mark.parametrize("signal_name", ["TERM", "KILL"])
def test_its_workers_end_when_it_is_interrupted(machine, signal_name):
    host = machine(RTX_4090)
    host.path("/run/lab/cuda-stingy").touch()  # It will wait for the rest of the memory.
    with start(host) as process:
        until(lambda: len(cuda_workers(host)) == 2, 60)
        (checker,) = host.workers("/mnt/scripts/gpu_check")
        host.kill(checker.pid, signal_name=signal_name)
        if signal_name == "TERM":
            finish(host, process, 143)
        until(lambda: not cuda_workers(host) and not host.keepers())
