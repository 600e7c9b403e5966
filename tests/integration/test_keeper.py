"""Keepers: restarts, stops, logs and the worker's environment, with real processes."""

import json
import re

import pytest

from tests.driver import acted, pool, states, steps
from tests.lab import RTX_4090, until


def worker_of(report):
    return report["hosts"][0]["workers"][0]


def test_a_crashed_worker_comes_back_once_its_orphans_are_gone(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool("--children 2 --vram 20000", per_gpu=1))
    ctl("top-up")
    until(lambda: len(host.running()) == 3)
    old = {process.pid for process in host.running()}
    host.kill(host.worker("nc-048a").pid)
    until(lambda: len({process.pid for process in host.running()} - old) == 3)
    assert len(host.running()) == 3
    assert worker_of(ctl.json("ps"))["restarts"] == 1
    log = ctl("logs", "nc-048a").stdout
    assert "exited with status 137" in log and "out of memory" not in log


@pytest.mark.parametrize(
    ("status", "keys", "state", "runs"),
    [
        (0, {}, "finished", 1),
        (3, {"restart": "never"}, "failed", 1),
        (3, {"max_restarts": 1}, "failed", 2),
        (0, {"restart": "always", "max_restarts": 1}, "finished", 2),
    ],
)
def test_restart_policies(lab, ctl, status, keys, state, runs):
    host = lab.add()
    ctl.write(host, encode=pool(command=f"echo run >>runs; exit {status}", per_gpu=1, **keys))
    ctl("top-up", status=None)
    until(lambda: not host.keepers())
    worker = worker_of(ctl.json("ps"))
    assert (worker["state"], worker["exit_code"], worker["pid"]) == (state, status, None)
    assert host.path("/srv/app/runs").read_text() == "run\n" * runs
    assert acted(ctl.json("top-up", status=None), "start") == ["nc-048a"]


STUBBORN = """
import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: print("ignoring it"))
if not os.fork():
    os.setsid()
    if os.fork():
        os._exit(0)
    os.execve("/bin/sleep", ["escaped", "1000"], {})
print("ready")
time.sleep(1e6)
"""


def test_stop_ends_the_whole_tree_with_sigterm_and_then_sigkill(lab, ctl):
    host = lab.add()
    host.path("/srv/app/stubborn.py").write_text(STUBBORN)
    ctl.write(host, encode=pool(command="python3 stubborn.py; true", per_gpu=1, stop_timeout=1))
    ctl("top-up")
    until(lambda: any(process.argv[0] == "escaped" for process in host.processes()))
    assert states(ctl.json("stop", "nc-048a")) == {"nc-048a": "stopped"}
    assert not [p for p in host.processes() if p.argv[0] == "escaped" or "stubborn.py" in " ".join(p.argv)]
    assert "ignoring it" in ctl("logs", "nc-048a").stdout


def test_a_stopping_worker_keeps_its_place_and_top_up_waits_for_it(lab, ctl):
    host = lab.add()
    slow = "trap 'until [ -e go ]; do sleep 0.05; done; exit' TERM; echo $$ >>pids; while :; do sleep 1; done"
    ctl.write(host, encode=pool(command=slow, per_gpu=1))
    ctl("top-up")
    until(host.path("/srv/app/pids").exists)
    stopping = ctl.start("stop", "nc-048a")
    until(lambda: ctl.states() == {"nc-048a": "stopping"})
    stopping.kill()
    assert steps(ctl.json("top-up", "--dry-run", status=1), "start") == []
    filling = ctl.start("top-up", "--json")
    until(host.agents)
    assert len(host.path("/srv/app/pids").read_text().split()) == 1
    host.path("/srv/app/go").touch()
    assert filling.wait() == 0
    assert acted(json.loads(filling.output()), "start") == ["nc-048a"]


def test_a_worker_whose_keeper_was_killed_still_counts_and_can_be_stopped(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool("--children 1 --every 1000", per_gpu=1))
    ctl("top-up")
    until(lambda: len(host.running()) == 2)
    host.kill(host.keepers()["nc-048a"])
    report = ctl.json("top-up")
    assert (steps(report, "start"), states(report)) == ([], {"nc-048a": "running"})
    assert not worker_of(report)["adopted"]
    assert states(ctl.json("stop", "nc-048")) == {"nc-048a": "stopped"}
    assert host.running() == []


def test_the_leftovers_of_a_dead_worker_are_ended_before_it_is_replaced(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool("--children 2 --vram 20000", per_gpu=1, vram=20000))
    ctl("top-up")
    until(lambda: len(host.running()) == 3)
    old = {process.pid for process in host.running()}
    host.kill(host.keepers()["nc-048a"], host.worker("nc-048a").pid)
    assert ctl.states() == {"nc-048a": "lost"}
    report = ctl.json("top-up")
    assert [step["action"] for step in report["hosts"][0]["steps"]] == ["stop", "start"]
    until(lambda: len(host.running()) == 3)
    assert not old & {process.pid for process in host.running()}


def test_after_a_reboot_a_reused_pid_is_not_the_worker_and_gets_no_signal(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(per_gpu=1))
    pid = worker_of(ctl.json("top-up"))["pid"]
    host.reboot()
    host.run(f"for i in $(seq {pid}); do sleep 1000 >/dev/null 2>&1 & done")
    bystanders = until(
        lambda: len(found := [p for p in host.processes() if p.argv == ["sleep", "1000"]]) == pid and found
    )
    assert pid in {process.pid for process in bystanders}
    assert ctl.states() == {"nc-048a": "lost"}
    ctl("stop", "--all")
    assert acted(ctl.json("top-up"), "start") == ["nc-048a"]
    assert [p for p in host.processes() if p.argv == ["sleep", "1000"]] == bystanders


def test_the_environment_folder_and_placeholders(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 2, env={"FROM_IMAGE": "yes", "PATH": "/opt/image/bin:/usr/sbin:/usr/bin"})
    arguments = """--text '{host} {pool}' --on {gpus} --as "{devices}" --port {port} '{{host}}' ${HOME} '{"a": 1}'"""
    keys = {"activate": "export ACTIVATED=1", "env": {"OUT": "out/{worker}", "CODE": "0123"}, "per_gpu": 1}
    pools = {"encode": pool(arguments, **keys), "bare": pool("--vram 1", per_gpu=1, pin=False, container_env=False)}
    ctl.write(host.entry | {"gpus": [1]}, ssh={"user": "root"}, pools=pools)
    port = worker_of(ctl.json("top-up"))["port"]
    first, second = until(lambda: host.worker("nc-048a")), until(lambda: host.worker("nc-048b"))
    assert first.argv[4:] == [
        "--text",
        "nc-048 encode",
        "--on",
        "1",
        "--as",
        "0",
        "--port",
        str(port),
        "{host}",
        "/root",
        '{"a": 1}',
    ]
    assert first.env.items() >= {
        "ACTIVATED": "1", "OUT": "out/nc-048a", "CODE": "0123", "FROM_IMAGE": "yes", "PWD": "/srv/app",
        "PYTHONUNBUFFERED": "1", "FLEETCTL_WORKER": "nc-048a", "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": "1",
    }.items()  # fmt: skip
    assert first.env["PATH"].split(":").index("/opt/image/bin") < first.env["PATH"].split(":").index("/usr/bin")
    assert not {"FROM_IMAGE", "CUDA_VISIBLE_DEVICES", "SSH_CONNECTION"} & second.env.keys()
    ctl("stop", "nc-048a")
    assert worker_of(ctl.json("top-up"))["port"] == port


def test_a_failing_activate_fails_the_start(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(activate="source venv/bin/activate", settle=60))
    assert "venv/bin/activate: No such file" in ctl("top-up", status=1).stderr
    assert host.workers() == []


def test_staggered_workers_wait_their_turn_and_already_count(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(per_gpu=3, stagger="1h"))
    filling = ctl.start("top-up")
    until(lambda: list(ctl.states().values()) == ["running", "starting", "starting"])
    assert steps(ctl.json("top-up"), "start") == []
    filling.kill()
    assert until(host.layout) == {"0": ["nc-048a"]}
    assert set(states(ctl.json("stop", "--all")).values()) == {"stopped"}


@pytest.mark.parametrize("container", [False, True], ids=["measured", "unmeasured"])
def test_memory_is_promised_to_workers_that_are_still_loading(lab, ctl, container):
    host = lab.add(container=container)
    host.set_card(0, used=10000)
    ctl.write(host, encode=pool("--load 1000", per_gpu="auto", vram="4 GiB"))
    assert len(acted(ctl.json("top-up"), "start")) == 3
    ctl.write(host, encode=pool("--load 1000", per_gpu=5, vram="4 GiB"))
    report = ctl.json("top-up", status=1)
    assert "a worker needs 4 GiB, and there is room for 2.22 GiB" in steps(report, "hold")[0]["reason"]
    assert len(host.workers()) == 3


def test_a_keeper_is_small_holds_no_gpu_and_does_not_show_the_workers_command(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(per_gpu=1))
    ctl("top-up")
    keeper = host.path(f"/proc/{host.keepers()['nc-048a']}")
    assert int(re.search(r"VmRSS:\s*(\d+)", (keeper / "status").read_text())[1]) * 1024 < 12_000_000
    assert "nvidia" not in (keeper / "maps").read_text()
    assert (keeper / "cmdline").read_bytes().rstrip(b"\0") == b"fleetctl-keeper nc-048a"


def test_logs_are_rotated_and_followed_through_it(lab, ctl):
    host = lab.add()
    noisy = (
        "echo first; until [ -e go ]; do sleep 0.05; done; for n in 1 2 3; do "
        "yes $(printf %0999d 0) | head -c 15000000; echo mark $n; until [ -e seen$n ]; do sleep 0.05; done; done"
    )
    ctl.write(host, encode=pool(command=noisy, per_gpu=1))
    ctl("top-up")
    following = ctl.start("logs", "nc-048a", "-f", "--grep", "^(first|mark)")
    until(lambda: following.output() == "first\n")
    host.path("/srv/app/go").touch()
    for number in (1, 2, 3):
        until(lambda number=number: following.output().endswith(f"mark {number}\n"))
        host.path(f"/srv/app/seen{number}").touch()
    assert following.output() == "first\nmark 1\nmark 2\nmark 3\n"
    sizes = [path.stat().st_size for path in host.state("logs/*.log") + host.state("logs/*.log.1")]
    assert len(sizes) == 2 and max(sizes) <= 20_000_000
    assert ctl("logs", "nc-048a", "--grep", "mark").stdout == "mark 2\nmark 3\n"


def test_log_text_is_never_markup_or_a_control_sequence(lab, ctl):
    host = lab.add()
    text = r"[rank0] [/data/x] \033[31mred\033]0;title\007 \377\n 1%%\r 99%%\r\n"
    ctl.write(host, encode=pool(command=f"printf '{text}'; sleep 1000", per_gpu=2))
    ctl("top-up")
    until(lambda: ctl("logs", "nc-048a", "-n", "2").stdout == "[rank0] [/data/x] red \ufffd\n 99%\n")
    assert ctl("logs", "nc-048", "-n", "1").stdout == "nc-048a |  99%\nnc-048b |  99%\n"
