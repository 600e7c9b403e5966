"""Tasks' results and metrics, and the `results` command."""

import os
import signal

from tests.driver import job_of
from tests.lab import RTX_4090, until

ODD_RESULTS = r"""
case {case} in
plain) printf 'loss=9\rloss=\033[1m0.25\033[0m, tag=v1\n'
       echo '{"acc": 0.5, "nan": NaN, "key": "'$TOKEN'"}' >$FLEETCTL_RESULT;;
fails) echo loss=-3e-2; echo '{"acc": -1}' >$FLEETCTL_RESULT; echo broken; exit 3;;
again) if mkdir tried; then echo loss=1; echo '{"old": 1}' >$FLEETCTL_RESULT; exit 1; fi;;
torn) echo loss=2; echo '{"acc":' >$FLEETCTL_RESULT;;
list) echo '[1]' >$FLEETCTL_RESULT;;
pipe) mkfifo $FLEETCTL_RESULT;;
huge) truncate -s 1T $FLEETCTL_RESULT;;
esac
"""
METRICS = {"loss": r"loss=(\S+)", "tag": r"tag=(\S+)"}


def test_each_task_has_its_own_result_and_a_bad_one_is_only_a_note(lab, ctl):
    host = lab.add(gpus=[RTX_4090, RTX_4090])
    cases = ["plain", "fails", "again", "torn", "list", "pipe", "huge"]
    job = {"command": ODD_RESULTS, "each": {"case": cases}, "metrics": METRICS, "retries": 1, "secrets": ["TOKEN"]}
    ctl.write(host, jobs={"odd": job}, secret_stores=["env"])
    report = ctl.json("run", "odd", status=1, env={"TOKEN": "FAKE-SECRET-1"})
    tasks = job_of(report)["tasks"]
    assert [task["state"] for task in tasks] == ["done", "failed", *["done"] * 5]
    assert [task["result"] for task in tasks] == [
        {"acc": 0.5, "nan": "NaN", "key": "***", "loss": 0.25, "tag": "v1"},
        {"acc": -1, "loss": -0.03},
        None,
        {"loss": 2},
        *[None] * 3,
    ]
    assert all(task["started_at"] > 1e9 and task["duration_s"] >= 0 for task in tasks)
    notes = dict(note.split(": ", 1) for note in ctl.json("jobs")["notes"])
    assert "not valid JSON" in notes["odd.3"] and "not a JSON object" in notes["odd.4"]
    assert "not a plain file" in notes["odd.5"] and "larger than 64 KiB" in notes["odd.6"]
    until(lambda: not host.state("tasks/*"))


def test_a_result_is_read_although_no_controller_saw_the_task_end(lab, ctl):
    host = lab.add(gpus=[RTX_4090])
    # The metric is followed by enough output to rotate the log.
    command = "touch began; until [ -e go ]; do sleep 0.02; done; echo loss=7\n"
    command += "yes $(seq 40) | head -n 200000; echo {} >$FLEETCTL_RESULT"
    ctl.write(host, jobs={"late": {"command": command, "metrics": METRICS}})
    run = ctl.start("run", "late")
    until(host.path("/root/began").exists)
    os.killpg(run.pid, signal.SIGKILL)
    run.wait()
    (task,) = job_of(ctl.json("jobs", "late"))["tasks"]
    assert task["started_at"] and (task["state"], task["result"], task["duration_s"]) == ("running", None, None)
    host.path("/root/go").touch()
    until(lambda: not host.keepers())
    assert host.state("logs/*.log.1")
    for command in ("jobs", "run"):
        assert job_of(ctl.json(command, "late"))["tasks"][0]["result"] == {"loss": 7}
