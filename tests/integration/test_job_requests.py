"""`cancel`, `retry` and `run` take effect in the order given, and a command that fails says so."""

import contextlib
import sqlite3
from pathlib import Path

from fleetctl import files
from fleetctl.store.jobs import JobStore, Request
from tests.driver import job_of, pool, task_states
from tests.integration.test_jobs import GATED, began, go
from tests.lab import until


def waiting_requests():
    with contextlib.closing(sqlite3.connect(files.state_folder() / "jobs.sqlite")) as database:
        return database.execute("SELECT count(*) FROM requests").fetchone()[0]


def held_up_run(ctl, host, *arguments):
    """A `run` that has the job's lock, and is still making its first connection."""
    sshd = next(
        process.pid for process in host.processes() if process.argv[0].startswith(("sshd: /", "/usr/sbin/sshd"))
    )
    host.kill(sshd, signal_name="STOP")
    run = ctl.start("run", "j", *arguments)
    until(lambda: holds_a_job_lock(run))
    return run, lambda: host.kill(sshd, signal_name="CONT")


def open_files(process):
    with contextlib.suppress(OSError):
        return [str(path.readlink()) for path in Path(f"/proc/{process.pid}/fd").iterdir()]
    return []


def holds_a_job_lock(process):
    return any("/locks/job-" in path for path in open_files(process))


def test_a_cancel_during_the_first_connections_of_a_first_run(lab, ctl):
    host = lab.add()
    ctl.write(host, ssh={"timeout": 60}, jobs={"j": {"command": GATED, "shards": 2}})
    run, let_in = held_up_run(ctl, host)
    cancel = ctl.start("cancel", "j")
    until(waiting_requests)
    let_in()
    assert (cancel.wait(), run.wait()) == (0, 1)
    assert task_states(ctl.json("jobs")) == ["cancelled"] * 2 and began(host) == []


def test_a_retry_during_the_first_connections_covers_what_failed_meanwhile(lab, ctl):
    host = lab.add()
    ctl.write(host, ssh={"timeout": 60}, jobs={"j": {"command": GATED + "; [ -e fixed ]", "shards": 2}})
    run = ctl.start("run", "j")
    until(lambda: began(host))
    run.kill()
    go(host)
    until(lambda: not host.keepers())
    host.run("touch ~/fixed")
    run, let_in = held_up_run(ctl, host)
    retry = ctl.start("retry", "j")
    until(waiting_requests)
    let_in()
    assert retry.wait() == 0 and run.wait() in (0, 1)
    assert task_states(ctl.json("jobs")) == ["done"] * 2 and began(host) == ["0", "0", "1"]


def test_a_retry_waits_for_a_cancel_of_tasks_that_are_slow_to_stop(lab, ctl):
    host = lab.add()
    slow = f"trap 'touch stopping; until [ -e leave ]; do sleep 0.05; done; exit 1' TERM; {GATED}"
    ctl.write(host, jobs={"j": {"command": slow}})
    run = ctl.start("run", "j")
    until(lambda: began(host))
    cancel = ctl.start("cancel", "j")
    until((host.folder / "root/stopping").exists)
    retry = ctl.start("retry", "j")
    until(lambda: waiting_requests() == 2)
    assert began(host) == ["0"] and cancel.poll() is None
    host.run("touch ~/leave")
    assert (cancel.wait(), run.wait()) == (0, 1)
    until(lambda: began(host) == ["0", "0"])
    go(host)
    assert retry.wait() == 0 and task_states(ctl.json("jobs")) == ["done"]


def test_old_tasks_are_refused_by_fresh_and_stopped_by_cancel_after_the_workdir_changes(lab, ctl):
    host = lab.add()
    ctl.write(host, jobs={"j": {"command": GATED}}, encode=pool(per_host=0))
    run = ctl.start("run", "j")
    until(lambda: began(host))
    run.kill()
    run.wait()
    for command in (["stop", "j.0"], ["stop", "--pool", "j"], ["restart", "j.*"]):
        assert "fleetctl cancel j" in ctl(*command, status=2).stderr
    ctl.write(host, jobs={"j": {"command": "true", "workdir": "/tmp"}})
    assert "still run on nc-048" in ctl("run", "j", "--fresh", status=1).stderr
    ctl("cancel", "j")
    assert not host.keepers()
    ctl("run", "j", "--fresh")


def test_fresh_stops_the_old_tasks_of_a_host_that_was_silent(lab, ctl, dead_port):
    away, other = lab.add_many(["nc-001", "nc-002"])
    ctl.write(away, jobs={"j": {"command": GATED}})
    run = ctl.start("run", "j")
    until(lambda: began(away))
    run.kill()
    run.wait()
    jobs = {"j": {"command": "true", "workdir": "/tmp"}}
    ctl.write(away.entry | {"port": dead_port}, other, jobs=jobs)
    assert task_states(ctl.json("run", "j", "--fresh", status=1)) == ["done"]
    ctl.write(away, other, jobs=jobs)
    ctl("run", "j")
    assert not away.keepers()


def test_detach_says_at_once_that_a_job_cannot_run(lab, ctl):
    host = lab.add()
    ctl.write(host, jobs={"big": {"command": "true", "vram": "1 TiB"}, "lost": {"command": "true", "workdir": "/no"}})
    assert "no GPU could ever hold" in ctl("run", "big", "--detach", status=1).output
    assert ctl.json("run", "lost", "--detach", status=1)["errors"][0]["code"] == "no_workdir"


def test_of_two_controllers_that_begin_together_one_wins(lab, ctl, relay, tmp_path):
    hosts = lab.add_many(["nc-001", "nc-002"])
    runs = []
    # Each controller is close to one host, and would claim that one first.
    for near, far in (hosts, hosts[::-1]):
        ctl.folder = tmp_path / f"near-{near.name}"
        ctl.folder.mkdir()
        ctl.write(
            near, far.entry | {"port": relay(far, rtt_s=0.2).ports[0]}, jobs={"j": {"command": GATED, "shards": 2}}
        )
        runs.append(ctl.start("run", "j"))
    (loser,) = until(lambda: [run for run in runs if run.poll() is not None])
    assert "belongs to another controller" in loser.output()
    go(*hosts)
    assert sorted(run.wait() for run in runs) == [0, 1] and began(*hosts) == ["0", "1"]


def test_logs_shows_this_inventorys_job(lab, ctl, tmp_path):
    host = lab.add()
    for name, command in (("first", "echo first"), ("second", f"echo second; {GATED}")):
        ctl.folder = tmp_path / name
        ctl.folder.mkdir()
        ctl.write(host, jobs={"j": {"command": command}})
        ctl("run", "j") if name == "first" else ctl.start("run", "j")
    until(lambda: began(host))
    for name, other in (("first", "second"), ("second", "first")):
        ctl.folder = tmp_path / name
        log = ctl("logs", "j.0").stdout
        assert name in log and other not in log
    assert job_of(ctl.json("jobs"))["state"] == "running"


def test_a_cancel_is_not_undone_by_an_earlier_retry_that_waited_for_its_listing(lab, ctl):
    host, failing = lab.add(), {"j": {"command": "echo {task} >>began; false"}}
    listing = '[ -z "$SLOW" ] || { touch listing; until [ -e listed ]; do sleep 0.05; done; }; echo []'
    ctl.write(host, jobs=failing, sources=[{"type": "command", "command": listing}])
    ctl("run", "j", status=1)
    ctl.env["SLOW"] = "1"
    retry = ctl.start("retry", "j")
    until((ctl.folder / "listing").exists)
    ctl("cancel", "j", env={"SLOW": ""}, status=None)
    (ctl.folder / "listed").touch()
    assert retry.wait() == 1 and began(host) == ["0"] and "cancelled after this command" in retry.output()


def test_a_retry_to_a_running_controller_skips_new_rows_whose_outputs_exist(lab, ctl):
    host = lab.add()
    host.run("echo kept >~/outb")
    keys = {"command": GATED + "; echo new >out{n}", "expect": "out{n}", "skip_existing": True}
    ctl.write(host, jobs={"j": keys | {"each": {"n": ["a"]}}})
    run = ctl.start("run", "j")
    until(lambda: began(host))
    ctl.write(host, jobs={"j": keys | {"each": {"n": ["a", "b"]}}})
    ctl("retry", "j")
    go(host)
    assert run.wait() == 0 and host.run("cat ~/outb") == "kept\n"


def test_a_running_task_is_judged_by_the_values_that_it_began_with(lab, ctl):
    host = lab.add()

    def write(name, rows):
        (ctl.folder / "rows.csv").write_text(f"id,old,new\n{rows}")
        path = f"{{id}}-{{{name}}}-of-{{task_count}}"
        ctl.write(host, jobs={"j": {"command": f"{GATED}; echo x >{path}", "each": "rows.csv", "expect": path}})

    write("old", "1,a,b\n")
    run = ctl.start("run", "j")
    until(lambda: began(host))
    write("new", "1,a,b\n2,c,d\n")
    ctl("retry", "j")
    go(host)
    assert run.wait(60) == 0 and began(host) == ["0", "1"], run.output()


def test_a_cancelled_row_that_comes_back_is_run(lab, ctl):
    host = lab.add()

    def run(*rows, status=0):
        ctl.write(host, jobs={"j": {"command": "echo {n} >>began", "each": {"n": list(rows)}}})
        ctl("run", "j", status=status)

    ctl.write(host)
    ctl("drain", host.name)
    run("a", "b", status=1)
    run("a", status=1)
    ctl("cancel", "j")
    ctl("undrain", host.name)
    run("a", "b")
    assert began(host) == ["a", "b"]


def test_a_retry_that_was_left_for_a_dead_controller_covers_what_it_never_saw_fail(lab, ctl):
    host = lab.add()
    ctl.write(host, jobs={"j": {"command": GATED + "; [ -e fixed ]"}})
    run = ctl.start("run", "j")
    until(lambda: began(host))
    run.kill()
    go(host)
    until(lambda: not host.keepers())
    host.run("touch ~/fixed")
    with contextlib.closing(JobStore(ctl.folder / "inventory.yaml")) as store:
        store.add_request("j", Request())
    ctl("run", "j")
    assert began(host) == ["0", "0"]


def test_a_cancel_by_name_finds_a_first_run_with_parameters(lab, ctl):
    host = lab.add()
    ctl.write(host, ssh={"timeout": 60}, jobs={"j": {"command": f": {{tag}}; {GATED}", "params": {"tag": "x"}}})
    run, let_in = held_up_run(ctl, host, "tag=a")
    cancel = ctl.start("cancel", "j")
    until(waiting_requests)
    let_in()
    assert (cancel.wait(), run.wait(30)) == (0, 1)
    assert task_states(ctl.json("jobs")) == ["cancelled"] and began(host) == []

    run, let_in = held_up_run(ctl, host, "tag=b")
    assert "several parameters" in ctl("cancel", "j", status=2).stderr
    run.kill()
    run.wait()
    let_in()
    ctl("cancel", "j")


def test_a_retry_that_ends_in_an_error_leaves_no_request_behind(lab, ctl):
    host = lab.add()
    ctl.write(host, jobs={"j": {"command": "false"}})
    ctl("run", "j", status=1)
    ctl.write(host, jobs={"j": {"command": "touch ran", "secrets": ["TOKEN"]}})
    with files.held("job", ctl.folder / "inventory.yaml", "j"):
        retry = ctl.start("retry", "j")
        until(waiting_requests)
    assert retry.wait() == 1 and "TOKEN" in retry.output()
    assert waiting_requests() == 0
    assert "changed" in ctl("run", "j", env={"TOKEN": "FAKE-SECRET"}, status=2).stderr
