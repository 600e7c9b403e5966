"""Tasks that span hosts, on real hosts."""

import contextlib
import json
import sqlite3

from fleetctl import files
from tests.driver import SHORT_TIMEOUT_S, codes, job_of, kill_schedulers, task_states
from tests.lab import RTX_4090, until

# A part waits for a file with its exit status.
GATED = (
    "echo {worker} | tee -a /tmp/starts; until [ -s /tmp/go ] || [ -s /tmp/go-{worker} ]; do sleep 0.05; done;"
    " exit $(cat /tmp/go-{worker} /tmp/go 2>/dev/null | head -1)"
)
MEET = """
import json, os, pathlib, socket, sys, time
task, rank, count, address, port = sys.argv[1:]
pathlib.Path("out").mkdir(exist_ok=True)
pathlib.Path(f"out/{task}-{rank}").write_text(port)
result = {"rank": rank, f"seen_by_{rank}": f"{count} {address}"}
if rank == "0":
    with socket.create_server((address, int(port))) as server:
        result["peer"] = server.accept()[0].recv(9).decode()
else:
    while (link := socket.socket()).connect_ex((address, int(port))):
        time.sleep(0.05)
    link.sendall(task.encode())
json.dump(result, open(os.environ["FLEETCTL_RESULT"], "w"))
print("I am rank", rank)
"""


def starts(*hosts):
    return [line for host in hosts for line in host.run("cat /tmp/starts 2>/dev/null || true").splitlines()]


def task_of(ctl, name):
    return job_of(ctl.json("jobs", name, status=None))["tasks"][0]


def parts(task):
    return [(part["host"], part["state"]) for part in task["parts"]]


def test_the_parts_find_each_other_and_everything_comes_back(lab, ctl):
    a, b = lab.add_many(["a", "b"], gpus=[RTX_4090] * 2)
    defaults = {"expect": "out/{task}-0", "then": "ls out >/tmp/then"}
    ctl.write({**a.entry, "internal_address": "127.0.0.2"}, b, queue={"defaults": defaults})
    (ctl.folder / "meet.py").write_text(MEET)
    refusal = ctl("submit", "--nodes", "3", "--", "true", status=1).stderr
    assert "needs 3 hosts at once, and only a, b" in " ".join(refusal.split())
    submit = ["submit", "--name", "ddp", "--nodes", "2", "--each", "n=0..2", "--collect", "out"]
    command = ["--", "python3", "meet.py", "{n}", "{node_rank}", "{node_count}", "{master_addr}", "{master_port}"]
    planned = job_of(ctl.json(*submit, "--dry-run", *command))["tasks"]
    assert [[part["host"] for part in task["parts"]] for task in planned[:3]] == [["a", "b"], ["a", "b"], []]

    *tasks, then = job_of(ctl.json(*submit, "--wait", *command))["tasks"]
    for number, task in enumerate(tasks):
        assert (task["attempts"], parts(task)) == (1, [("a", "done"), ("b", "done")])
        seen = {"seen_by_0": "2 127.0.0.2", "seen_by_1": "2 127.0.0.2"}
        assert task["result"] == {"rank": "0", "peer": str(number), **seen}
    assert (then["host"], then["parts"], a.run("cat /tmp/then").split()) == ("a", [], ["0-0", "1-0", "2-0"])
    assert sorted(path.name for path in (ctl.folder / "out").iterdir()) == [f"{n}-{r}" for n in "012" for r in "01"]
    assert "a, b" in ctl("jobs", "ddp").stdout
    lines = [line.split() for line in ctl("logs", "ddp.1").stdout.splitlines() if "I am" in line]
    assert sorted((line[0], line[-1]) for line in lines) == [("ddp.1.rank0", "0"), ("ddp.1.rank1", "1")]


def test_one_part_fails_or_is_cancelled_and_the_others_are_stopped(lab, ctl):
    a, b = lab.add_many(["a", "b"])
    ctl.write(a, b)
    b.run("echo 3 >/tmp/go")
    report = ctl.json("submit", "--name", "j", "--nodes", "2", "--retries", "1", "--wait", "--", GATED, status=1)
    (task,) = job_of(report)["tasks"]
    assert (task["state"], task["host"], task["exit_code"], task["attempts"]) == ("failed", "b", 3, 2)
    assert parts(task) == [("a", "stopped"), ("b", "failed")] and "rank 1 of 2" in task["reason"]
    assert codes(report) == [("b", "task_failed")]
    assert {line["worker"] for line in ctl.json("logs", "j", "--failed")["lines"]} == {"j.0.rank1"}

    b.run("rm /tmp/go /tmp/starts")
    ctl("retry", "j")
    until(lambda: len(starts(b)) == 1)
    ctl("cancel", "j.0", "--requeue", "--leave-free", "0.1s")
    until(lambda: len(starts(b)) == 2)
    ctl("cancel", "j")
    task = task_of(ctl, "j")
    assert (task["state"], parts(task)) == ("cancelled", [("a", "stopped"), ("b", "stopped")])

    # With no scheduler, rank 1 fails, and rank 0 after it.
    ctl("submit", "--name", "k", "--nodes", "2", "--", GATED)
    until(lambda: starts(a, b).count("k.0.rank0") == starts(a, b).count("k.0.rank1") == 1)
    kill_schedulers(files.state_folder())
    for host, status in ((b, 4), (a, 5)):
        host.run(f"echo {status} >/tmp/go")
        until(lambda host=host: not host.keepers())
    (task,) = job_of(ctl.json("wait", "k", status=1))["tasks"]
    assert (task["host"], task["exit_code"], parts(task)) == ("b", 4, [("a", "failed"), ("b", "failed")])


def test_a_start_that_never_arrived_and_a_lost_host_start_all_parts_again(lab, ctl):
    a, b, c = lab.add_many(["a", "b", "c"])
    ctl.write(a, b, ssh={"timeout": SHORT_TIMEOUT_S})
    ctl("submit", "--name", "j", "--nodes", "2", "--", GATED)
    until(lambda: len(starts(a, b)) == 2)
    # This is what a scheduler leaves if it is killed between the two sends.
    kill_schedulers(files.state_folder())
    b.run("echo 0 >/tmp/go")
    until(lambda: not b.keepers())
    b.run("rm /tmp/go /tmp/starts ~/.local/state/fleetctl/hosts/*/tasks/*")
    with contextlib.closing(sqlite3.connect(files.state_folder() / "jobs.sqlite")) as store, store:
        body = json.loads(store.execute("SELECT body FROM tasks").fetchone()[0])
        body["open"][1]["confirmed"] = False
        store.execute("UPDATE tasks SET body = ?", (json.dumps(body).encode(),))
    ctl.write(a, b, c, ssh={"timeout": SHORT_TIMEOUT_S})
    ctl("wait", "j", "--timeout", "0.1", status=1)
    until(lambda: len(starts(a, b, c)) == 3)
    assert sum(len(host.keepers()) for host in (a, b, c)) == 2

    by_name = {"a": a, "b": b, "c": c}
    first, second = (by_name[part["host"]] for part in task_of(ctl, "j")["parts"])
    second.halt()
    until(lambda: not first.keepers(), 120)
    until(lambda: parts(task_of(ctl, "j")) == [(first.name, "stopped"), (second.name, "lost")])
    left = [host for host in (a, b, c) if host is not second]
    assert task_of(ctl, "j")["state"] == "lost" and not any(host.keepers() for host in left)
    for host in left:
        host.run("echo 0 >/tmp/go")
    ctl("retry", "j", "--lost", status=None)
    until(lambda: task_of(ctl, "j")["state"] == "done")
    assert parts(task_of(ctl, "j")) == [(host.name, "done") for host in left]


def test_neither_small_tasks_nor_another_process_starve_it(lab, ctl):
    a, b = lab.add_many(["a", "b"])
    small = {"command": GATED + " # {n}", "each": {"n": "0..2"}, "hosts": ["a"], "priority": -1}
    ctl.write(a, b, jobs={"small": small, "other": {"command": GATED, "nodes": 2}})
    ctl("submit", "--name", "old", "--hosts", "b", "--", GATED)
    runs = [ctl.start("run", "small")]
    until(lambda: len(starts(a, b)) == 2)
    ctl("submit", "--name", "wide", "--nodes", "2", "--", GATED)
    runs.append(ctl.start("run", "other"))
    until(lambda: "taken by old.0" in ctl("jobs", "wide").stdout)
    until(lambda: "Waiting:" in ctl("jobs", "other", status=None).stdout)
    a.run("echo 0 >/tmp/go-small.0")
    until(lambda: "room only on a" in ctl("jobs", "wide").stdout)
    b.run("echo 0 >/tmp/go-old.0")
    # GPUs are held for `other` once its own process has counted both hosts again.
    until(lambda: ctl("jobs", "other", status=None).stdout.count("taken by wide.0") == 2)
    for host in (a, b):
        host.run("echo 0 >/tmp/go")
    assert [run.wait() for run in runs] == [0, 0]
    assert starts(a) == ["small.0", "wide.0.rank0", "other.0.rank0", "small.1", "small.2"]
    assert task_states(ctl.json("wait", "wide")) == ["done"]


def test_outputs_are_checked_after_the_last_part_and_a_refusal_stops_the_others(lab, ctl):
    a, b = lab.add_many(["a", "b"])
    job = {"command": GATED, "nodes": 2}
    jobs = {
        "late": {**job, "expect": "/tmp/model"},
        "refused": {**job, "log": "/tmp/logs/{worker}"},
        "slow": {**job, "timeout": "0.5s"},
    }
    ctl.write(a, b, jobs=jobs)
    a.run("echo 0 >/tmp/go-late.0.rank0")
    run = ctl.start("run", "late")
    until(lambda: starts(b) and parts(task_of(ctl, "late")) == [("a", "done"), ("b", "running")])
    a.run("echo weights >/tmp/model")
    b.run("echo 0 >/tmp/go-late.0.rank1; touch /tmp/logs")
    assert run.wait() == 0, run.output()

    report = ctl.json("run", "refused", status=1)
    assert parts(job_of(report)["tasks"][0]) == [("a", "stopped"), ("b", "unstarted")]
    assert "only a could take a part" in report["errors"][-1]["message"] and codes(report)[0][0] == "b"
    assert "timeout" in job_of(ctl.json("run", "slow", status=1))["tasks"][0]["reason"]
    assert not (a.keepers() or b.keepers())
