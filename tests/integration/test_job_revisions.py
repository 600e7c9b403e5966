"""A job is frozen at its first run: edits, other jobs and damage to the store never change what its tasks run."""

import contextlib
import shutil

import pytest
from msgspec.structs import replace

from fleetctl import files
from fleetctl.store.jobs import JobStore
from tests.driver import codes, job_of, task_states
from tests.lab import RTX_4090, until

GATE = "until [ -e ~/go ] || [ -e ~/go$1 ]; do sleep 0.05; done"


def write_code(ctl, version, ending="", name="work.sh"):
    (ctl.folder / name).write_text(f"echo $1 {version} >>~/ran\n{ending}\n")


def job(**keys):
    return {"command": "sh work.sh {task}", "files": ["work.sh"], "workdir": "app", "shards": 3, **keys}


def ran(*hosts):
    paths = (host.folder / "root/ran" for host in hosts)
    return sorted(line for path in paths if path.exists() for line in path.read_text().splitlines())


def go(*hosts, task=""):
    for host in hosts:
        (host.folder / f"root/go{task}").touch()


def revisions(report):
    return [task["revision"] for task in job_of(report)["tasks"]]


def test_edits_and_a_killed_controller_change_no_task_on_any_host(lab, ctl):
    first, second = lab.add_many(["nc-001", "nc-002"])
    write_code(ctl, "v1", GATE)
    ctl.write(first, jobs={"j": job()})
    run = ctl.start("run", "j")
    until(lambda: ran(first))
    write_code(ctl, "v2")
    run.kill()
    run.wait()
    ctl.write(first, second, jobs={"j": job()})
    run = ctl.start("run", "j", "--quiet")
    until(lambda: ran(second))
    assert "Changed since: work.sh" in run.output() and "fleetctl retry j" in run.output()
    (ctl.folder / "work.sh").unlink()
    go(first, second)
    assert run.wait() == 0, run.output()
    assert ran(first, second) == ["0 v1", "1 v1", "2 v1"]
    report = ctl.json("run", "j")
    assert len(set(revisions(report))) == 1 and all(revisions(report)) and "work.sh" in report["notes"][0]


def test_retry_and_run_after_cancel_freeze_anew_and_the_report_says_so(lab, ctl):
    host = lab.add()
    write_code(ctl, "v1", '[ "$1" = 0 ]')
    ctl.write(host, jobs={"j": job(workdir="runs/{run}")})
    (first,) = set(revisions(ctl.json("run", "j", status=1)))
    write_code(ctl, "v2", f'[ "$1" = 1 ] || {GATE}')
    retry = ctl.start("retry", "j")
    until(lambda: "2 v2" in ran(host))
    ctl("cancel", "j")
    assert retry.wait() == 1
    write_code(ctl, "v3")
    report = ctl.json("run", "j")
    assert ran(host) == ["0 v1", "1 v1", "1 v2", "2 v1", "2 v2", "2 v3"]
    assert revisions(report)[0] == first and len(set(revisions(report))) == 3
    shown = ctl("jobs", "j").stdout
    assert "ran on different revisions" in shown and "REVISION" in shown and first in shown
    assert host.run("ls ~/runs") == f"j-{first}\n"


def test_a_changed_key_is_refused_and_a_retry_with_nothing_to_do_does_not_hide_it(lab, ctl):
    host, original = lab.add(), {"command": "echo {task} >>~/ran", "shards": 2}
    ctl.write(host, jobs={"j": original})
    ctl("run", "j")
    changes = {"command": "true", "env": {"A": "1"}, "workdir": "/tmp", "activate": "true", "expect": "o{task}"}
    for key, value in (changes | {"strict": True}).items():
        ctl.write(host, jobs={"j": original | {key: value}})
        said = ctl("run", "j", status=2).stderr
        assert f"the {key} of j has changed" in said and "--fresh" in said and "fleetctl retry j TASK" in said
    ctl.write(host, jobs={"j": original | {"command": "true"}})
    assert "from before the change to command" in ctl("retry", "j").output
    ctl("run", "j", status=2)
    ctl.write(host, jobs={"j": original | {"retries": 2, "vram": "1 GiB"}})
    assert ctl.json("run", "j")["notes"] == [] and ran(host) == ["0", "1"]
    # A job that release 0.1.0 stored has no revision.
    with contextlib.closing(JobStore(ctl.folder / "inventory.yaml")) as store:
        store.save(replace(store.jobs()[0], revision=None, revisions={}), [])
    ctl.write(host, jobs={"j": original | {"command": "true"}})
    assert "from before the change to command" in ctl("retry", "j").output


def test_then_runs_again_when_it_or_the_rows_change(lab, ctl):
    host = lab.add()

    def run(command, status=0, **keys):
        (host.folder / "root/ran").unlink(missing_ok=True)
        ctl.write(host, jobs={"j": {"command": "echo {n} >>ran; [ {n} != bad ]", **keys}})
        ctl(command, "j", status=status)
        return ran(host)

    merge = "echo merge {rows.n} >>ran"
    assert run("run", 1, each={"n": ["a", "b", "bad"]}) == ["a", "b", "bad"]
    assert run("retry", each={"n": ["a", "b", "c"]}, then=merge) == ["c", "merge a b c"]
    assert run("run", each={"n": ["a", "b", "c"]}, then=merge) == []
    assert run("run", each={"n": ["a", "c"]}, then=merge) == ["merge a c"]
    assert run("run", 1, each={"n": ["a", "c"]}, then="echo other >>ran; false") == ["other"]
    assert run("retry", each={"n": ["a", "c"]}) == []


def test_rows_stay_the_same_when_another_column_is_used(lab, ctl):
    host = lab.add()
    (ctl.folder / "rows.csv").write_text("id,tag,size\n1,x,10\n2,y,20\n")
    base = {"command": "echo {id} >>ran", "each": "rows.csv"}
    ctl.write(host, jobs={"j": base})
    ctl("run", "j")
    ctl.write(host, jobs={"j": base | {"log": "{tag}.log", "then": "echo {rows.size} >>ran"}})
    assert [task["name"] for task in job_of(ctl.json("run", "j"))["tasks"]] == ["j.0", "j.1", "j.then"]
    ctl.write(host, jobs={"j": base | {"env": {"TAG": "{tag}"}}})
    ctl("run", "j", status=2)
    assert task_states(ctl.json("retry", "j", "1")) == ["done", "done"]
    assert ran(host) == ["1", "10 20", "2", "2"]
    (ctl.folder / "rows.csv").write_text("id,tag,size\n1,x,10\n3,y,20\n")
    assert "the row was changed or removed: j.1." in ctl.json("run", "j")["notes"][0]


def test_each_task_gets_the_values_of_its_own_file_of_rows(lab, ctl):
    host = lab.add()
    host.run(r"cd; printf 'id\na\nb\n' >rows0.csv; printf 'id\nc\n' >rows2.csv")
    command = "echo {task} {rows.id} >>ran; for id in {rows.id}; do echo x >$id; done"
    ctl.write(host, jobs={"j": {"command": command, "shards": 3, "expect": {"rows": "rows{task}.csv", "path": "{id}"}}})
    report = ctl.json("run", "j", status=1)
    assert ran(host) == ["0 a b", "2 c"] and task_states(report) == ["done", "failed", "done"]
    assert "there is no rows1.csv" in job_of(report)["tasks"][1]["reason"]


@pytest.mark.parametrize("source", ["inline", "file", "params"])
def test_a_value_of_the_users_called_run_wins(lab, ctl, source):
    host = lab.add()
    (ctl.folder / "rows.csv").write_text("Run\nmine\n")
    keys = {"inline": {"each": {"run": ["mine"]}}, "file": {"each": "rows.csv"}, "params": {"params": {"run": "mine"}}}
    ctl.write(host, jobs={"j": {"command": "echo {run} >>ran", **keys[source]}})
    ctl("run", "j")
    assert ran(host) == ["mine"]


def test_two_jobs_that_need_different_contents_at_one_path_take_turns(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 4)
    write_code(ctl, "a", GATE)
    ctl.write(host, jobs={"a": job(gpus=[0]), "b": job(), "c": job(workdir="runs/{run}")})
    first = ctl.start("run", "a")
    until(lambda: ran(host))
    write_code(ctl, "b")
    second = ctl.start("run", "b")
    until(lambda: "the job a needs other content in /root/app/work.sh" in second.output())
    write_code(ctl, "c")
    ctl("run", "c")
    # A push does overwrite the file, and the job then puts its own back.
    ctl("push", "work.sh", "app/")
    assert "waits its turn" in job_of(ctl.json("jobs", "b"))["waiting_for"][-1]
    go(host)
    assert (first.wait(), second.wait()) == (0, 0)
    assert ran(host) == [f"{task} {version}" for task in range(3) for version in "abc"]


def test_the_child_of_a_dead_task_keeps_no_other_job_waiting(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 2)
    write_code(ctl, "a", GATE)
    dies_with_its_keeper = "sleep 600 & sh work.sh {task}; kill -9 $PPID $$"
    ctl.write(host, jobs={"a": job(command=dies_with_its_keeper, shards=1), "b": job(shards=1)})
    first = ctl.start("run", "a")
    until(lambda: ran(host))
    first.kill()
    first.wait()
    go(host)
    write_code(ctl, "b")
    ctl("run", "b")
    assert ran(host) == ["0 a", "0 b"]


def test_a_shipped_file_that_the_tasks_write_to_is_not_put_back(lab, ctl):
    host = lab.add()
    (ctl.folder / "out.csv").write_text("task\n")
    ctl.write(host, jobs={"j": job(command="echo {task} >>out.csv", files=["out.csv"])})
    (note,) = ctl.json("run", "j")["notes"]
    assert "not put back, in case it is output: out.csv" in note and ctl.json("jobs")["notes"] == [note]
    assert host.run("cat ~/app/out.csv") == "task\n0\n1\n2\n"


def test_the_users_own_folder_is_never_overwritten_with_frozen_files(lab, ctl):
    # The host sees the controller's folder, as it would with a shared home.
    host = lab.add(early=f"mount --bind '{ctl.folder}' /mnt\n")
    write_code(ctl, "v1", GATE)
    ctl.write(host, jobs={"j": job(workdir="/mnt")})
    run = ctl.start("run", "j")
    until(lambda: ran(host))
    write_code(ctl, "v2", name="draft")
    (ctl.folder / "draft").replace(ctl.folder / "work.sh")
    go(host)
    assert run.wait() == 1 and "your own project folder" in run.output()
    assert ("nc-048", "working_copy") in codes(ctl.json("run", "j", status=1))
    assert ran(host) == ["0 v1"] and "v2" in (ctl.folder / "work.sh").read_text()
    ctl("retry", "j")
    assert ran(host) == ["0 v1", "1 v2", "2 v2"]


def test_a_missing_revision_is_an_error_and_not_todays_files(lab, ctl):
    host = lab.add()
    write_code(ctl, "v1")
    ctl.write(host, jobs={"j": job()})
    ctl("drain", host.name)
    ctl("run", "j", status=1)
    ctl("undrain", host.name)
    shutil.rmtree(files.state_folder() / "revisions/objects")
    write_code(ctl, "v2")
    (error,) = ctl.json("run", "j", status=1)["errors"]
    assert error["code"] == "revision" and "work.sh" in error["message"] and "retry j" in error["fix"]
    assert ran(host) == []
    ctl("retry", "j")
    assert ran(host) == ["0 v2", "1 v2", "2 v2"]


def test_fresh_reruns_a_task_that_left_half_its_output(lab, ctl):
    host = lab.add()
    command = "echo {n} >>ran; echo half >out{n}; [ {n} = a ] || [ -e go ]"
    keys = {"command": command, "expect": "out{n}", "skip_existing": True}
    ctl.write(host, jobs={"j": keys | {"each": {"n": ["a", "b"]}}})
    ctl("run", "j", status=1)
    go(host)
    ctl.write(host, jobs={"j": keys | {"each": {"n": ["b", "a"]}}})
    report = ctl.json("run", "j", "--fresh")
    assert ran(host) == ["a", "b", "b"] and [bool(revision) for revision in revisions(report)] == [True, False]


def test_output_that_an_attempt_did_not_write_is_noted_and_is_no_result_if_a_failure_left_it(lab, ctl):
    def run(*command, code, status):
        write_code(ctl, "v", code)
        return job_of(ctl.json(*command, status=status))["tasks"]

    host = lab.add()
    ctl.write(host, jobs={"j": job(expect=["out{task}", "more{task}"])})
    host.run("mkdir -p ~/app/more0 ~/app/more1; cd ~/app; echo x | tee out1 more0/a more1/a")
    # Task 0 leaves half a file. Task 1 fails without touching its good outputs. Task 2 gets half way.
    run("run", "j", code="[ $1 = 1 ] || echo partial >out$1; exit 1", status=1)
    resume = "[ -e more$1 ] || cp -p /etc/passwd more$1"
    tasks = run("retry", "j", code=resume, status=1)
    assert [task["state"] for task in tasks] == ["incomplete", "done", "done"]
    assert "as a failed attempt left it" in tasks[0]["reason"]
    assert [task["reason"].partition("was not written by it: ")[2] for task in tasks[1:]] == ["out1, more1", "out2"]
    for options in ([], ["--fresh"]):
        assert run("run", "j", *options, code=resume, status=1)[0]["state"] == "incomplete"
    host.run("touch ~/app/out0")
    assert "j.1 is done, on output that is older" in ctl("run", "j", "--quiet").stderr
    tasks = run("run", "j", "--fresh", code="echo y >out$1; echo y >more$1/a || echo y >more$1", status=0)
    assert [task["reason"] for task in tasks] == [None] * 3


def test_the_report_has_each_tasks_notes_and_the_reason_for_work_left_in_the_background(lab, ctl):
    ctl.write(lab.add(), jobs={"j": {"command": "ls /none\nnohup sleep 60 &", "shards": 2}})
    report = ctl.json("run", "j", status=1)
    (note,) = report["notes"]
    assert note.startswith("j.0, j.1: ") and "ls /none" in note and ctl.json("jobs")["notes"] == [note]
    assert all("foreground" in task["reason"] for task in job_of(report)["tasks"])


def test_a_file_from_outside_the_project_is_not_overwritten_where_it_lies(lab, ctl, tmp_path):
    (code := tmp_path / "code").mkdir()
    host = lab.add(early=f"mount --bind '{code}' /mnt\n")
    for name in ("work.sh", "other"):
        (code / name).write_text("echo v1 >>~/ran\n")
    ctl.write(host, jobs={"j": job(workdir="/mnt", files=[f"{code}/work.sh", f"{code}/other"], shards=1)})
    ctl("drain", host.name)
    ctl("run", "j", status=1)
    ctl("undrain", host.name)
    (code / "work.sh").write_text("echo v2 >>~/ran\n")
    for _ in ("with the other file", "without it"):
        assert ("nc-048", "working_copy") in codes(ctl.json("run", "j", status=1))
        (code / "other").unlink(missing_ok=True)
    assert ran(host) == [] and "v2" in (code / "work.sh").read_text()


def test_output_in_a_shipped_file_is_kept_when_the_file_is_put_back(lab, ctl):
    host = lab.add()
    (ctl.folder / "out.csv").write_text("")

    def run(command, *rows):
        keys = job(command="sh work.sh {n}; echo {n} >>out.csv", files=["out.csv", "work.sh"], each={"n": list(rows)})
        ctl.write(host, jobs={"j": keys | {"shards": None}})
        return " ".join(ctl.json(command, "j")["notes"])

    write_code(ctl, "v1")
    assert run("run", "a") == ""
    assert "kept beside it as NAME.kept-TIME: out.csv." in run("run", "a", "b")
    write_code(ctl, "v2")
    assert "kept beside it as NAME.kept-TIME: out.csv." in run("retry", "a", "b", "c")
    assert host.run("cd ~/app; cat *.kept-* out.csv") == "a\nb\nc\n"


def test_then_has_its_secrets_after_missing_outputs_are_supplied_and_its_failure_outdates_no_task(lab, ctl):
    host = lab.add()
    keys = {"command": "echo task >>ran", "expect": "out", "skip_existing": True, "secrets": ["TOKEN"]}
    ctl.write(host, jobs={"j": keys | {"then": 'echo "then ${TOKEN:+with}" >>ran; false'}})
    ctl("secret", "set", "TOKEN", "--store", "file", input="FAKE-SECRET")
    ctl("run", "j", status=1)
    host.run("echo x >~/out")
    ctl("run", "j", status=1)
    ctl("run", "j", "--fresh", status=1)
    assert ran(host) == ["task", "then with", "then with"]
