"""Drivers and cards as they really are. The cards are simulated, and nvidia-ml-py is the real one."""

import pytest

from fleetctl.agent import smi
from tests.driver import acted, codes, pool, steps
from tests.lab import L40S, RTX_4090, until


def card_of(report, index=0):
    return report["hosts"][0]["gpus"][index]


def quirk(host, name):
    host.path(f"/run/lab/{name}").touch()


def own_smi(host, script, folder="/usr/local/bin"):
    host.run(f"mount -t tmpfs tmpfs /usr/local/bin; mount -t tmpfs tmpfs /mnt; mkdir -p {folder}")
    host.path(f"{folder}/nvidia-smi").write_text("#!/bin/sh\n" + script)
    host.path(f"{folder}/nvidia-smi").chmod(0o755)


def test_a_card_that_needs_a_reset_looks_idle_and_gets_nothing(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 2)
    host.set_card(0, health="reset")
    ctl.write(host, encode=pool(per_gpu=1))
    report = ctl.json("top-up", status=1)
    assert [step["gpus"] for step in steps(report, "start")] == [[1]]
    assert "GPU requires restart" in card_of(report)["problem"]


def test_cards_are_asked_one_by_one_when_a_lost_one_hides_all_rows(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 3, nvml=False)
    host.set_card(1, health="lost")
    lost = "echo 'Unable to determine the device handle for GPU0000:02:00.0: Unknown Error'; exit 15"
    own_smi(host, f'case "$*" in *" -i "*|*compute-apps*) exec /run/tools/bin/nvidia-smi "$@";; esac; {lost}')
    ctl.write(host, encode=pool(per_gpu=1))
    report = ctl.json("top-up", status=1)
    assert [step["gpus"] for step in steps(report, "start")] == [[0], [2]]


def test_workers_run_on_while_nvml_is_down_and_none_is_stopped(lab, ctl):
    host = lab.add(nvml=False)
    ctl.write(host, encode=pool())
    ctl("top-up")
    own_smi(host, "echo 'Failed to initialize NVML: Unknown Error'; exit 255")
    ctl.write(host, encode=pool(per_gpu=1))
    report = ctl.json("rebalance", status=1)
    assert "restart the container" in report["errors"][0]["fix"]
    assert (report["summary"][0]["running"], steps(report, "stop"), len(host.workers())) == (2, [], 2)


def test_a_pid_that_comes_from_the_driver_is_never_signalled_or_counted(lab, ctl):
    host = lab.add(nvml=False)
    host.by_hand("sleep 1000")
    bystander = until(lambda: [p.pid for p in host.processes() if p.argv == ["sleep", "1000"]])[0]
    listed = f"{host.cards()[0].split('|')[1]}, {bystander}, 9120"
    own_smi(host, f'case "$*" in *compute-apps*) echo "{listed}";; *) exec /run/tools/bin/nvidia-smi "$@";; esac')
    ctl.write(host, encode=pool())
    assert acted(ctl.json("top-up"), "start") == ["nc-048a", "nc-048b"]
    ctl("stop", "--all", "--adopted")
    assert bystander in [process.pid for process in host.processes()]


def test_workers_follow_their_card_when_the_indices_shift(lab, ctl):
    host = lab.add(gpus=[RTX_4090, L40S])
    ctl.write(host, encode=pool(per_gpu={"L40S": 2, "4090": 0}))
    assert steps(ctl.json("top-up"), "start")[0]["gpus"] == [1]
    until(lambda: len(list(host.path("/run/lab/claims").iterdir())) == 2)
    host.path("/run/lab/gpus").write_text(host.cards()[1] + "\n")
    report = ctl.json("rebalance")
    assert (report["hosts"][0]["steps"], [w["gpus"] for w in report["hosts"][0]["workers"]]) == ([], [[0], [0]])


@pytest.mark.parametrize("nvml", [True, False], ids=["nvml", "nvidia-smi"])
def test_unified_memory_is_the_cpus_but_a_discrete_cards_is_unknown(lab, ctl, nvml):
    host = lab.add(gpus=[("NVIDIA GB10", 0), ("NVIDIA L4", 0)], nvml=nvml)
    ctl.write(host, encode=pool(per_gpu=1, vram=200))
    report = ctl.json("top-up", status=1)
    total_kib = int(host.run("awk '/MemTotal/ {print $2}' /proc/meminfo"))
    assert [gpu["total_mib"] for gpu in report["hosts"][0]["gpus"]] == [total_kib // 1024, None]
    assert [step["gpus"] for step in steps(report, "start")] == [[0]]
    assert "shared with the CPU" in ctl("gpus").stdout
    ctl.write(host, encode=pool(per_gpu=1))
    assert [step["gpus"] for step in steps(ctl.json("top-up"), "start")] == [[1]]


def test_the_drivers_reserve_is_neither_used_nor_free(lab, ctl):
    host = lab.add(gpus=[("NVIDIA L4", 10_500)])
    quirk(host, "reserve")
    ctl.write(host, encode=pool(per_gpu="auto", vram=5000))
    report = ctl.json("top-up", "--dry-run")
    assert (card_of(report)["used_mib"], len(steps(report, "start"))) == (0, 1)
    quirk(host, "old-driver")
    assert card_of(ctl.json("gpus"))["used_mib"] == 600


def test_under_wsl_a_broken_name_falls_back_to_the_nvidia_smi_there(lab, ctl):
    overlay = "mount -t overlay overlay -o lowerdir=/usr/lib,upperdir=/mnt/up,workdir=/mnt/work /usr/lib"
    host = lab.add(early=f"mount -t tmpfs tmpfs /mnt; mkdir /mnt/up /mnt/work; {overlay}")
    quirk(host, "broken-name")
    host.run("mount -t tmpfs tmpfs /usr/local/bin")
    ctl.write(host)
    assert codes(ctl.json("gpus", status=1)) == [("nc-048", "gpu_driver")]
    host.run("mkdir -p /usr/lib/wsl/lib; cp /run/tools/bin/nvidia-smi /usr/lib/wsl/lib")
    assert card_of(ctl.json("gpus"))["model"] == "RTX 4090"


def test_the_reason_says_which_key_matched(lab, ctl):
    host = lab.add(gpus=[("NVIDIA H100 80GB HBM3", 81559), ("NVIDIA A10G", 23028), RTX_4090])
    ctl.write(host, encode=pool(per_gpu={"H100 SXM": 1, "H100": 2, "A10": 3, "RTX 4090": 1}))
    assert [step["reason"] for step in ctl.json("top-up", "--dry-run")["hosts"][0]["steps"]] == [
        "0 of 1 running (H100 SXM)",
        "per_gpu has no key for A10G, and no default",
        "0 of 1 running",
    ]
    assert "per_gpu has no key for A10G" in ctl("doctor").stdout


def test_unreadable_memory_is_a_fault_and_a_denied_gpu_is_none(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 3)
    host.set_card(0, health="denied")
    host.set_card(1, health="no-memory")
    ctl.write(host, encode=pool(per_gpu=1))
    report = ctl.json("top-up", status=1)
    assert [step["gpus"] for step in steps(report, "start")] == [[2]]
    assert [error["message"] for error in report["errors"]] == [
        "a GPU is faulty: its memory cannot be read (Unknown Error)"
    ]
    host.set_card(1, health="ok")
    report = ctl.json("top-up")
    assert card_of(report)["problem"] == "this account has no permission to use the GPU"
    # CUDA does not count the denied GPU, so an index would name the wrong one.
    until(lambda: set(host.layout()) == {line.split("|")[1] for line in host.cards()[1:]})


def test_nvidia_smis_words_for_a_denied_gpu_and_unreadable_memory():
    denied, unreadable = smi.parse_gpus(
        "Unable to determine the device handle for GPU0: 0000:01:00.0: Insufficient Permissions\n"
        "1, GPU-1, [Unknown Error], [Unknown Error], [Unknown Error], 0, 30, Default, [N/A], 1, 2, 3, 0x0, NVIDIA L4\n"
    )
    assert denied == {"index": 0, "denied": True}
    assert unreadable["fault"] == "its memory cannot be read (Unknown Error)"
