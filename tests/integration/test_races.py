"""Keepers that are frozen or killed at the worst moment."""

import json
import re
import signal

from tests.driver import WORKER, codes, pool
from tests.lab import until

DEAF = f"trap '' TERM; {WORKER} --every 1000"


def pending(host, pid, number):
    mask = re.search(r"ShdPnd:\s*(\w+)", host.path(f"/proc/{pid}/status").read_text())[1]
    return int(mask, 16) >> number - 1 & 1


def test_a_stop_whose_keeper_is_killed_is_not_called_done(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool("--every 1000", per_gpu=1))
    ctl("top-up")
    until(lambda: "nc-048a" in ctl("logs", "nc-048a").stdout)
    keeper = host.keepers()["nc-048a"]
    host.kill(keeper, signal_name="STOP")
    stop = ctl.start("stop", "nc-048a", "--json")
    until(lambda: pending(host, keeper, signal.SIGUSR1))
    host.kill(keeper)
    assert stop.wait() == 1 and codes(json.loads(stop.output())) == [("nc-048", "stop_failed")]
    assert host.workers()
    ctl("stop", "nc-048a")
    assert not host.workers()


def test_a_stop_that_has_not_reached_its_keeper_yet_is_not_undone(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool("--seconds 0 --exit 1", per_gpu=1))
    ctl("top-up", status=None)
    keeper = host.keepers()["nc-048a"]

    def frozen_at_rest():
        host.kill(keeper, signal_name="CONT")
        until(lambda: ctl.states() == {"nc-048a": "backoff"})
        host.kill(keeper, signal_name="STOP")
        return ctl.states() == {"nc-048a": "backoff"}

    until(frozen_at_rest)
    stop = ctl.start("stop", "nc-048a")
    until(lambda: pending(host, keeper, signal.SIGUSR1))
    # Now it is outdated, and so rebalance would replace it.
    ctl.write(host, encode=pool(per_gpu=1))
    rebalance = ctl.start("rebalance")
    until(lambda: pending(host, keeper, signal.SIGURG))
    host.kill(keeper, signal_name="CONT")
    assert (stop.wait(), rebalance.wait()) == (0, 0)
    assert ctl.states() == {"nc-048a": "stopped"} and not host.workers()


def test_a_worker_that_outlives_its_stopping_keeper_has_an_age(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(command=DEAF, per_gpu=1, stop_timeout=200))
    ctl("top-up")
    until(lambda: "starting on" in ctl("logs", "nc-048a").stdout)
    ctl.start("stop", "nc-048a")
    until(lambda: ctl.states() == {"nc-048a": "stopping"})
    host.kill(*host.keepers().values())
    until(lambda: not host.keepers())
    (worker,) = ctl.json("ps")["hosts"][0]["workers"]
    assert worker["state"] == "running" and worker["age_s"] > 0


def test_a_dead_workers_child_is_not_adopted_while_it_is_stopped(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(command=f"{DEAF} --children 1", per_gpu=1, stop_timeout=200))
    ctl("top-up")
    until(lambda: len(host.running()) == 2)
    host.kill(*host.keepers().values(), host.workers()[0].pid)
    until(lambda: ctl.states() == {"nc-048a": "lost"})
    ctl.start("stop", "nc-048a")
    until(lambda: ctl.states()["nc-048a"] == "stopping")
    assert ctl.states() == {"nc-048a": "stopping"} and host.running()


def test_restart_spares_an_adopted_worker_that_was_stopping_when_it_was_chosen(lab, ctl):
    host = lab.add()
    host.by_hand("--ignore-signal=TERM python3 worker.py --worker-id nc-048x")
    # A restart reads its secrets after it has chosen, and before it stops anything.
    store = {"command": "touch asked; until [ -e go ]; do sleep 0.05; done; echo {name}"}
    ctl.write(host, secret_stores=[store], encode=pool(per_gpu=1, stop_timeout=200, secrets=["TOKEN"]))
    until(lambda: ctl.states() == {"nc-048x": "running"})
    ctl.start("stop", "nc-048x")
    until(lambda: ctl.states() == {"nc-048x": "stopping"})
    restart = ctl.start("restart", "--all")
    until((ctl.folder / "asked").exists)
    host.kill(*host.keepers().values())
    until(lambda: not host.keepers())
    (ctl.folder / "go").touch()
    assert restart.wait(30) == 0 and "it is adopted" in restart.output()
    assert ctl.states() == {"nc-048x": "running"}
