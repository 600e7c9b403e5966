"""Never too many, whatever runs at the same time or is killed."""

import collections
import fcntl
import json
import random
import threading
import time

import pytest

from tests.driver import SHORT_TIMEOUT_S, acted, codes, pool
from tests.lab import RTX_4090, until


@pytest.mark.parametrize("seed", range(2))
def test_four_top_ups_at_once_some_killed_never_pass_the_target(lab, ctl, seed):
    hosts = lab.add_many(["nc-001", "nc-002"], gpus=[RTX_4090] * 2)
    ctl.write(*hosts, encode=pool(per_gpu=4, settle=0))
    chance, faults, finished = random.Random(seed), [], threading.Event()

    def observe():
        while not finished.wait(0.01):
            for host in hosts:
                layout = host.layout()
                names = collections.Counter(name for card in layout.values() for name in card)
                if any(len(card) > 4 for card in layout.values()) or max(names.values(), default=1) > 1:
                    faults.append(layout)

    observer = threading.Thread(target=observe)
    observer.start()
    try:
        for _ in range(3):
            runs = [ctl.start("top-up") for _ in range(4)]
            # The moments that matter are those between an agent's start and its last fork.
            until(lambda runs=runs: hosts[0].agents() or all(run.poll() is not None for run in runs))
            for victim in chance.sample(runs, 2):
                time.sleep(chance.uniform(0, 0.3))
                victim.kill()
            host = chance.choice(hosts)
            if agents := host.agents():
                host.kill(chance.choice(agents))
            for run in runs:
                run.wait()
                assert "Traceback" not in run.output()
            ctl("top-up")
            for host in hosts:
                until(lambda host=host: [len(card) for card in host.layout().values()] == [4, 4])
            ctl("stop", "--all")
            assert not any(host.running() for host in hosts)
    finally:
        finished.set()
        observer.join()
    assert faults == []


def test_two_pools_filled_at_once_share_no_name(lab, ctl):
    host = lab.add()
    ctl.write(host, pools={name: pool(f"--vram 1 --pool {name}", per_gpu=3) for name in "wxyz"})
    ctl("ps")
    runs = [ctl.start("top-up", "--pool", name) for name in "wxyz"]
    assert [run.wait() for run in runs] == [0] * 4
    until(lambda: len(host.workers()) == 12)
    assert host.layout() == {"0": [f"nc-048{letter}" for letter in "abcdefghijkl"]}


def test_a_locked_host_is_busy_for_changes_and_open_for_reading(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(per_gpu=1))
    ctl("top-up")
    ctl.write(host, ssh={"timeout": SHORT_TIMEOUT_S}, encode=pool(per_gpu=2))
    with host.state("locks/host")[0].open() as lock:
        # It would be refused here if the keeper or the worker had inherited the lock.
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        report = ctl.json("top-up", status=1)
        assert (codes(report), report["hosts"][0]["state"]) == ([("nc-048", "busy")], "busy")
        assert ctl.states() == {"nc-048a": "running"}
        assert acted(ctl.json("top-up", "--dry-run"), "start") == ["nc-048b"]
    assert len(host.workers()) == 1


def test_the_host_lock_is_not_held_while_a_secret_store_thinks(lab, ctl):
    host = lab.add()
    store = {"command": "touch asked; while [ ! -e go ]; do sleep 0.05; done; echo value-of-{name}"}
    pools = {"slow": pool("--slow", secrets=["TOKEN"]), "quick": pool("--quick")}
    ctl.write(host, secret_stores=[store], pools=pools)
    waiting = ctl.start("top-up", "--pool", "slow")
    until((ctl.folder / "asked").exists)
    assert acted(ctl.json("top-up", "--pool", "quick"), "start") == ["nc-048a", "nc-048b"]
    (ctl.folder / "go").touch()
    assert waiting.wait() == 0
    assert host.worker("nc-048d").env["TOKEN"] == "value-of-TOKEN"


def test_a_lost_reply_is_counted_again_and_not_resent(lab, ctl, relay):
    host = lab.add()
    line = relay(host)
    command = f"echo {{worker}} >>starts; {pool()['command']}"
    ctl.write(host.entry | {"port": line.ports[0]}, encode=pool(command=command, settle=4))
    run = ctl.start("top-up")
    until(lambda: len(host.workers()) == 2)
    line.cut()
    assert run.wait() == 0, run.output()
    assert "Started 2 workers" in run.output() and line.connections == 2
    assert sorted(host.path("/srv/app/starts").read_text().split()) == ["nc-048a", "nc-048b"]
    assert [event["kind"] for event in ctl.json("events")["events"]] == ["start", "start"]


def test_a_start_that_cannot_be_counted_again_is_unknown_and_not_failed(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(settle="1m"))
    run = ctl.start("top-up", "--json")
    until(lambda: len(host.workers()) == 2)
    host.halt()
    assert run.wait() == 1
    found = json.loads(run.output())["hosts"][0]
    assert (found["state"], [step["ok"] for step in found["steps"]]) == ("unreachable", [None, None])
    assert ctl.json("events")["events"] == []
