"""Tasks' results and metrics, and the `results` command."""

import asyncio
import csv
import os
import signal

from fleetctl import Fleet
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
    failed = ctl("logs", "odd", "--failed").stdout
    assert "odd.1 | broken" in failed and {line.split()[0] for line in failed.splitlines()} == {"odd.1"}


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
    for command in ("jobs", "results", "run"):
        assert job_of(ctl.json(command, "late"))["tasks"][0]["result"] == {"loss": 7}


def test_the_table_is_sorted_by_number_and_its_text_stays_text_in_a_spreadsheet(lab, ctl):
    results = [
        '{"val": {"loss": 10}, "=1+1": "=cmd()", "state": "mine"}',
        '{"val": {"loss": NaN}, "=1+1": " @x,\\ny\\u001b[2J"}',
        '{"val": {"loss": -0.5}, "=1+1": "-Infinity", "ok": [true]}',
        '{"val": {"loss": 9}, "=1+1": "-1+2", "val.loss": 11}',
    ]
    host = lab.add(gpus=[RTX_4090] * 4)
    for number, result in enumerate(results):
        host.path(f"/root/{number}.json").write_text(result)
    job = {"command": "cp {task}.json $FLEETCTL_RESULT", "each": {"lr": ["1e-3", "-2", "+x", "3e-4"]}, "then": "true"}
    ctl.write(host, jobs={"lr": job})
    assert "has not been run" in ctl("results", "lr", status=2).output
    ctl("run", "lr")
    header, *rows = csv.reader(ctl("results", "lr", "--csv", "--sort", "val.loss").stdout.splitlines())
    assert header == [
        "task",
        "lr",
        "state",
        "host",
        "duration_s",
        "revision",
        "val.loss",
        "'=1+1",
        "result.state",
        "ok",
        "result.val.loss",
    ]
    assert [row[:4] + row[6:] for row in rows] == [
        ["lr.2", "'+x", "done", "nc-048", "-0.5", "'-Infinity", "", "[true]", ""],
        ["lr.3", "3e-4", "done", "nc-048", "9", "'-1+2", "", "", "11"],
        ["lr.0", "1e-3", "done", "nc-048", "10", "'=cmd()", "mine", "", ""],
        ["lr.1", "-2", "done", "nc-048", "NaN", "' @x, y", "", "", ""],
    ]
    lines = ctl("results", "lr", "--sort", "-val.loss").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["task", "lr.0", "lr.3", "lr.2", "lr.1"]
    assert "did you mean val.loss?" in ctl("results", "lr", "--sort", "val_loss", status=2).output

    async def by_value():
        async with Fleet(ctl.folder / "inventory.yaml") as fleet:
            return await fleet.results("lr", sort="lr")

    assert [task.name for task in asyncio.run(by_value()).jobs[0].tasks] == ["lr.1", "lr.3", "lr.0", "lr.2", "lr.then"]
