"""A job's `collect`, and a `then` on the controller."""

import contextlib
import os
import signal

from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.store.jobs import JobStore
from tests.driver import codes, job_of, task_states
from tests.lab import RTX_4090, until


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def is_under_way_in_the_store(ctl):
    with contextlib.closing(JobStore(ctl.folder / "inventory.yaml")) as store:
        (entry,) = store.jobs()
        return Board(store.tasks(entry)).state() in UNDER_WAY


def kill(process):
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def test_outputs_of_all_hosts_are_merged_and_no_different_file_is_lost(lab, ctl):
    hosts = lab.add_many(["a", "b"])
    command = """mkdir -p out runs/{task}; echo {task} | tee out/{task}.txt >runs/{task}/score
        echo same >out/same; echo {host} >out/host; ln -sfn /tmp out/link; touch began
        until [ -e go ]; do sleep 0.02; done"""
    rules = [{"from": "out/", "to": "results/"}, "runs/*/score", {"from": "out/{task}.txt", "to": "by/{host}"}, "*.py"]
    job = {"command": command, "each": {"n": "0..1"}, "workdir": "work", "files": ["train.py"], "collect": rules}
    (ctl.folder / "results").mkdir()
    (ctl.folder / "results/0.txt").write_text("mine")
    (ctl.folder / "train.py").write_text("frozen")
    ctl.write(*hosts, jobs={"sweep": job})
    run = ctl.start("run", "sweep")
    until(lambda: all(host.path("/root/work/began").exists() for host in hosts))
    kill(run)
    (ctl.folder / "train.py").write_text("edited")
    for host in hosts:
        host.path("/root/work/go").touch()
    until(lambda: not any(host.keepers() for host in hosts))
    report = ctl.json("jobs", "sweep")
    assert task_states(report) == ["done", "done"] and job_of(report)["state"] != "done"
    assert "collect the outputs of 2 tasks" in job_of(report)["waiting_for"][0]

    report = ctl.json("run", "sweep")
    found = contents(ctl.folder / "results")
    assert sorted([found.pop("host"), found.pop("host.~1~")]) == ["a\n", "b\n"]
    assert found == {"0.txt": "0\n", "0.txt.~1~": "mine", "1.txt": "1\n", "same": "same\n"}
    assert contents(ctl.folder / "runs") == {"0/score": "0\n", "1/score": "1\n"}
    tasks = enumerate(job_of(report)["tasks"])
    assert contents(ctl.folder / "by") == {f"{task['host']}/{n}.txt": f"{n}\n" for n, task in tasks}
    assert [path.read_text() for path in ctl.folder.glob("train.py*")] == ["edited"]
    notes = " ".join(ctl.json("jobs")["notes"])
    assert "results/0.txt.~1~" in notes and "results/host.~1~" in notes and "are not collected: link" in notes


def test_a_running_task_s_files_are_not_taken_for_final_even_in_a_folder_that_hosts_share(lab, ctl, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    early = lab.add("a", gpus=[RTX_4090, RTX_4090], early=f"mount --bind {shared} /mnt")
    late = lab.add("b", early=f"mount --bind {shared} /mnt")
    command = """mkdir -p out
        if [ {host}{gpus} = a0 ]; then until [ -s out/a ] && [ -s out/b ]; do sleep 0.02; done; echo 1 >out/quick
        else exec >out/{host}; echo half; until [ -e go-{host} ]; do sleep 0.02; done; echo whole; fi"""
    job = {"command": command, "each": {"n": "0..2"}, "workdir": "/mnt", "collect": "out"}
    ctl.write(early, late, jobs={"sweep": job})
    run = ctl.start("run", "sweep")
    until((ctl.folder / "out/quick").exists)
    # The first host sees that its own task is writing. It cannot see the other host's, so that copy is updated later.
    assert contents(ctl.folder / "out") == {"quick": "1\n", "b": "half\n"}
    (shared / "go-a").touch()
    until((ctl.folder / "out/a").exists)
    (shared / "go-b").touch()
    assert run.wait() == 0, run.output()
    assert contents(ctl.folder / "out") == {"quick": "1\n", "a": "half\nwhole\n", "b": "half\nwhole\n"}


def test_a_job_whose_outputs_cannot_be_collected_is_not_done_until_that_is_mended(lab, ctl):
    host = lab.add()

    def write(collect):
        ctl.write(host, jobs={"one": {"command": "mkdir out; echo ran >>out/a", "collect": collect}})

    write("/root/out")
    assert "{from: PATH, to: FOLDER}" in ctl("run", "one", status=2).output
    write("out/{sed}")
    assert "unknown placeholder {sed}" in ctl("run", "one", status=2).output
    write("uot")
    report = ctl.json("run", "one", status=1)
    assert (job_of(report)["state"], codes(report)) == ("incomplete", [("nc-048", "not_collected")])
    assert "no host has uot" in ctl("jobs").output and not is_under_way_in_the_store(ctl)
    write("out")
    (ctl.folder / "out").write_text("in the way")
    report = ctl.json("run", "one", status=1)
    assert job_of(report)["state"] == "incomplete" and "cannot write" in report["errors"][0]["message"]
    (ctl.folder / "out").unlink()
    assert job_of(ctl.json("retry", "one"))["state"] == "done"
    assert contents(ctl.folder / "out") == {"a": "ran\n"}


def test_then_runs_here_once_after_the_outputs_have_come_and_outlives_its_controller(lab, ctl):
    command = """cat out/* >>merged; echo "$TOKEN" {rows.n}; until [ -e go ]; do sleep 0.02; done
        echo '{"n": 2}' >$FLEETCTL_RESULT; cat needed | wc -l"""
    job = {"command": "mkdir -p out; echo {n} >out/{n}", "each": {"n": "0..1"}, "collect": "out", "secrets": ["TOKEN"]}
    job |= {"then": {"command": command, "where": "controller"}, "env": {"PATH": "/usr/bin:/bin"}}
    ctl.write(lab.add(), jobs={"sum": job}, secret_stores=["env"])
    ctl.env["TOKEN"], merged = "FAKE-SECRET-1", ctl.folder / "merged"

    def begin(runs):
        run = ctl.start("run", "sum")
        until(lambda: merged.exists() and merged.read_text() == "0\n1\n" * runs)
        return run

    try:
        kill(begin(1))
        assert "still runs on this machine" in ctl("run", "sum", "--fresh", status=1).output
        assert task_states(ctl.json("cancel", "sum")) == ["done", "done", "cancelled"]
        kill(begin(2))
    finally:
        (ctl.folder / "go").touch()
    until(lambda: task_states(ctl.json("jobs", "sum"))[-1] == "failed")
    assert is_under_way_in_the_store(ctl)
    report = ctl.json("run", "sum", status=1)
    assert not is_under_way_in_the_store(ctl)
    assert task_states(report)[-1] == "failed" and merged.read_text() == "0\n1\n" * 2
    assert "stage 1 of" in report["notes"][0] and "needed" in " ".join(report["errors"][0]["log"])
    assert "sum.then | *** 0 1" in ctl("logs", "sum", "--failed").stdout

    (ctl.folder / "needed").touch()
    then = job_of(ctl.json("retry", "sum"))["tasks"][-1]
    assert (then["state"], then["attempts"], then["result"]) == ("done", 3, {"n": 2})
    ctl("run", "sum")
    assert merged.read_text() == "0\n1\n" * 3
    assert ctl("logs", "sum", "--failed").output == "No task has failed.\n"


def test_then_is_not_run_again_unasked_when_nothing_says_how_it_ended(lab, ctl):
    then = {"command": "echo ran >>count; [ -e again ] && sleep 60; kill -KILL $PPID", "where": "controller"}
    ctl.write(host := lab.add(), jobs={"one": {"command": "true", "then": then}})
    for _ in range(2):
        assert "nothing says how it ended" in ctl("run", "one", status=1).output
    assert (ctl.folder / "count").read_text() == "ran\n"
    (ctl.folder / "again").touch()
    ctl.write(host, jobs={"one": {"command": "true", "then": then, "timeout": "1s"}})
    assert "ran into its timeout" in ctl("retry", "one", status=1).output
