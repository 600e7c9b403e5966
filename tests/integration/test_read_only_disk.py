"""Results are kept while a host's disk cannot be written."""

import json
import time

from tests.driver import acted, job_of, pool, states, task_states
from tests.lab import until

WAIT = "until [ -e go ]; do sleep 0.05; done"


def make_read_only(host):
    host.run("cd /root/.local/state; mount --bind fleetctl fleetctl; mount -o remount,bind,ro fleetctl")


def make_writable(host):
    host.run("umount --lazy /root/.local/state/fleetctl")


def stored_states(host, kind):
    return sorted(json.loads(path.read_text())["state"] for path in host.state(f"{kind}/*.json"))


def test_tasks_that_end_on_a_read_only_disk_keep_their_results_and_run_once(lab, ctl):
    host = lab.add()
    runs = host.path("/srv/app/runs")
    command = f"echo {{status}} >>runs; {WAIT}; exit {{status}}"
    job = {"command": command, "workdir": "/srv/app", "each": {"status": [0, 3]}, "per_gpu": 2, "retries": 0}
    ctl.write(host, jobs={"sweep": job})
    running = ctl.start("run", "sweep")
    until(lambda: runs.exists() and len(runs.read_text().split()) == 2)
    make_read_only(host)
    host.path("/srv/app/go").touch()
    assert running.wait(60) == 1
    tasks = job_of(ctl.json("jobs", "sweep", status=None))["tasks"]
    assert [(task["state"], task["exit_code"]) for task in tasks] == [("done", 0), ("failed", 3)]
    assert stored_states(host, "tasks") == ["running", "running"]
    make_writable(host)
    until(lambda: not host.keepers())
    assert stored_states(host, "tasks") == ["failed", "finished"]
    assert sorted(runs.read_text().split()) == ["0", "3"]


def test_a_job_goes_on_once_the_disk_can_be_written_again(lab, ctl):
    host = lab.add()
    runs = host.path("/srv/app/runs")
    job = {"command": f"echo {{n}} >>runs; {WAIT}", "workdir": "/srv/app", "each": {"n": [1, 2]}}
    ctl.write(host, jobs={"sweep": job})
    running = ctl.start("run", "sweep")
    until(runs.exists)
    make_read_only(host)
    host.path("/srv/app/go").touch()
    until(lambda: task_states(ctl.json("jobs", "sweep", status=None)) == ["done", "waiting"])
    make_writable(host)
    assert running.wait(60) == 0
    assert runs.read_text() == "1\n2\n"


def test_workers_that_end_on_a_read_only_disk_stay_as_they_ended(lab, ctl):
    host = lab.add()
    crashes = f"echo run >>runs; [ -e go ] && exec sleep 1000; {WAIT}; exit 1"
    commands = {"finishes": WAIT, "stopped": "sleep 1000", "crashes": crashes}
    ctl.write(host, pools={name: pool(command=text, per_gpu=1, max_restarts=1) for name, text in commands.items()})
    ctl("top-up")
    make_read_only(host)
    host.path("/srv/app/go").touch()
    assert states(ctl.json("stop", "nc-048b")) == {"nc-048b": "stopped"}
    until(lambda: ctl.states()["nc-048a"] == "finished")
    until(lambda: "restarting in" in ctl("logs", "nc-048c").stdout)
    time.sleep(1.5)  # The first restart falls due while the disk is read-only.
    make_writable(host)
    until(lambda: stored_states(host, "workers") == ["finished", "running", "stopped"])
    until(lambda: host.path("/srv/app/runs").read_text() == "run\nrun\n")
    assert acted(ctl.json("rebalance"), "start") == []
    assert list(host.keepers()) == ["nc-048c"]


def test_a_worker_whose_turn_comes_on_a_read_only_disk_starts_later_and_has_not_crashed(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(command="echo run >>runs; sleep 1000", per_gpu=2, stagger=3, restart="never"))
    topping_up = ctl.start("top-up")
    keeper = until(lambda: host.keepers().get("nc-048b"))
    host.kill(keeper, signal_name="STOP")
    until(lambda: stored_states(host, "workers") == ["running", "starting"])
    make_read_only(host)
    host.kill(keeper, signal_name="CONT")
    until(lambda: "not started, because the disk" in ctl("logs", "nc-048b").stdout)
    make_writable(host)
    assert topping_up.wait(60) == 0
    assert ctl.states() == {"nc-048a": "running", "nc-048b": "running"}
    assert host.path("/srv/app/runs").read_text() == "run\nrun\n"
