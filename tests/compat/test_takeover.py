"""Release 0.1.0 starts work on an OpenSSH host, and today's code takes it over while it runs."""

import subprocess
from pathlib import Path

from tests.compat import scenario, stored
from tests.compat.scenario import POOLS, SECRETS, lines
from tests.driver import acted, job_of, pool, states, task_states
from tests.lab import until


def test_old_workers_are_left_running_and_their_keepers_obey(lab, ctl, old):
    host = lab.add(gpus=scenario.GPUS)

    def set_target(per_gpu):
        pools = {"encode": {**POOLS["encode"], "per_gpu": per_gpu}, "plain": pool(per_gpu=1)}
        scenario.write_project(ctl, host, pools=pools, notify=None)

    def pids():
        return {worker.option("--worker-id"): worker.pid for worker in host.workers()}

    set_target(4)
    scenario.store_secrets(old)
    old("top-up")
    until(lambda: len(pids()) == 5)
    workers, keepers = pids(), host.keepers()

    for command in (["ps"], ["top-up"], ["rebalance"], ["restart", "--outdated"]):
        (seen,) = ctl.json(*command)["hosts"]
        assert seen["steps"] == []
        facts = {w["name"]: (w["state"], w["outdated"], w["adopted"], w["restarts"]) for w in seen["workers"]}
        assert facts == dict.fromkeys(workers, ("running", False, False, 0))
    assert (pids(), host.keepers()) == (workers, keepers)
    assert "worker nc-048a starting" in ctl("logs", "nc-048a").stdout

    # A lower target retires the youngest worker, and its record goes.
    set_target(3)
    assert acted(ctl.json("rebalance"), "stop") == ["nc-048d"]
    assert states(ctl.json("stop", "nc-048c"))["nc-048c"] == "stopped"
    assert acted(ctl.json("restart", "nc-048b"), "start") == ["nc-048b"]
    assert states(ctl.json("rebalance")) == {
        "nc-048a": "running",
        "nc-048b": "running",
        "nc-048c": "stopped",
        "nc-048e": "running",
    }
    until(lambda: sorted(host.keepers()) == sorted(pids()) == ["nc-048a", "nc-048b", "nc-048e"])
    assert [name for name, pid in sorted(pids().items()) if pid == workers[name]] == ["nc-048a", "nc-048e"]
    assert host.keepers()["nc-048b"] != keepers["nc-048b"]
    assert host.worker("nc-048b").env.items() >= SECRETS.items()
    assert lines(host, "setup.ran") == ["ran"]

    # An old keeper still restarts its worker, and today's code reads what it writes.
    host.kill(workers["nc-048a"])
    until(lambda: pids().get("nc-048a") not in (None, workers["nc-048a"]))
    (worker,) = ctl.json("ps", "nc-048a")["hosts"][0]["workers"]
    assert (worker["state"], worker["restarts"], host.keepers()["nc-048a"]) == ("running", 1, keepers["nc-048a"])


def test_an_old_worker_has_a_rate_at_the_first_look(lab, ctl, old):
    host = lab.add()
    ctl.write(host, encode=pool("--every 0.05", per_gpu=1, progress=r"processed (\d+)"))
    old("top-up")
    until(lambda: "processed 40 " in host.state("logs/*.log")[0].read_text())
    report = ctl.json("ps")
    assert 0 < report["summary"][0]["per_hour"] <= 3600 / 0.05 * 1.5 and report["notes"] == []
    assert [path.name for path in host.state("timelines/*")] == ["nc-048a.looks"]


def test_half_a_job_is_finished_and_no_task_runs_twice(lab, ctl, old):
    host = lab.add(gpus=scenario.GPUS)
    scenario.write_project(ctl, host, notify=None)
    controller = scenario.start_half_a_job(old, host)
    keepers = host.keepers()
    assert job_of(ctl.json("jobs"))["controlled"] is True
    ctl("run", "half", status=1)
    scenario.kill(controller)

    resumed = ctl.start("run", "half")
    until(lambda: task_states(ctl.json("jobs")) == ["done", "done", "running", "waiting"])
    assert host.keepers() == keepers != {}
    host.path("/srv/app/half.go").touch()
    assert resumed.wait(90) == 0, resumed.output()
    assert [(task["state"], task["attempts"]) for task in job_of(ctl.json("jobs"))["tasks"]] == [("done", 1)] * 4
    assert lines(host, "half.ran") == ["0", "1", "2", "3"]


def test_an_old_task_obeys_cancel(lab, ctl, old):
    host = lab.add(gpus=scenario.GPUS)
    scenario.write_project(ctl, host, notify=None)
    scenario.kill(scenario.start_half_a_job(old, host))
    assert task_states(ctl.json("cancel", "half")) == ["done", "done", "cancelled", "cancelled"]
    until(lambda: not host.keepers())


def test_an_old_crontab_line_still_works_and_is_still_ours(lab, ctl, old, release):
    host = lab.add()
    ctl.write(host, encode=pool(per_gpu=1))
    old("cron", "install", "--pool", "encode", "nc-*")
    entry = old.json("cron", "show")["entry"]
    assert ctl.json("cron", "show")["entry"] == entry
    # Without the release's PYTHONPATH the line runs today's code, as it does after an upgrade.
    command = entry.split(maxsplit=5)[5].replace(f"PYTHONPATH={release}", "")
    assert str(release) not in command and subprocess.run(["sh", "-c", command]).returncode == 0
    assert ctl.states() == {"nc-048a": "running"}
    ctl("cron", "remove")
    assert ctl.json("cron", "show")["entry"] is None
    # The journal has a later format by now, which the release refuses.
    assert "upgrade fleetctl" in old("cron", "show", status=1).output
    (Path.home() / stored.CONTROLLER_FILES["journal.sql"]).unlink()
    assert old.json("cron", "show")["entry"] is None
