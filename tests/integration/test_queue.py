"""`submit`, `wait` and the background scheduler, on real hosts."""

import asyncio
import json

from fleetctl import Fleet, files, inventory
from fleetctl.remote.launch_spec import setup_spec
from tests.driver import codes, job_of, kill_schedulers, pool, schedulers, task_states
from tests.integration.test_usage import connected
from tests.lab import A6000, RTX_4090, until

GATED = "echo {job}.{task} >>/tmp/starts; until [ -e /tmp/go ] || [ -e /tmp/go-{job}.{task} ]; do sleep 0.05; done"
TRAIN = """
import json, os, pathlib, sys, time
while not os.path.exists("/tmp/go"):
    time.sleep(0.05)
print("a=1 b=2")
pathlib.Path("out").mkdir(exist_ok=True)
pathlib.Path(f"out/{sys.argv[1]}").write_text("VERSION")
result = {"version": "VERSION", "after": os.environ.get("FLEETCTL_AFTER_FOLDER")}
json.dump(result, open(os.environ["FLEETCTL_RESULT"], "w"))
"""


def starts(*hosts):
    return [line for host in hosts for line in host.run("cat /tmp/starts 2>/dev/null || true").splitlines()]


def by_name(report):
    return {job["name"]: job for job in report["jobs"]}


def test_submit_edit_hand_off_kill_and_come_back_to_a_table(lab, ctl):
    hosts = lab.add_many(["a", "b"])
    ctl.write(*hosts, queue={"defaults": {"metrics": {"a": "^a=(.)"}}})
    script = ctl.folder / "train.py"
    script.write_text(TRAIN.replace("VERSION", "old"))
    sweep = ["--each", "lr=[1e-3, 1e-4]", "--each", "seed=0..1", "--collect", "out", "--metric", "b=b=(.)"]
    assert "4 tasks" in ctl("submit", "--name", "lr", *sweep, "--", "python3", "train.py", "{lr}-{seed}").stdout
    until(lambda: task_states(ctl.json("jobs", "lr")).count("running") == 2)
    script.write_text(TRAIN.replace("VERSION", "new"))
    assert ctl("submit", "-q", "--priority", "5", "--", "python3", "train.py", "urgent").stdout == "train-1\n"
    ctl("submit", "--name", "eval", "--after", "lr", "--", "python3", "train.py", "eval")
    jobs = by_name(ctl.json("jobs"))
    assert [jobs[name]["place"] for name in ("train-1", "lr", "eval")] == [1, 2, 3]
    assert jobs["eval"]["waiting_for"] == ["it comes after lr"]

    ctl("handoff")
    assert not schedulers(files.state_folder())
    # It asks only that task's host, which says nothing against the other.
    requeued = ctl.json("cancel", "lr.3", "--requeue")
    assert "lost" not in task_states(requeued) and "`fleetctl handoff` again" in requeued["notes"][-1]
    ctl("handoff")
    for host in hosts:
        host.run("touch /tmp/go")
    until(lambda: task_states(ctl.json("jobs", "lr")) == ["done"] * 4)
    jobs = by_name(ctl.json("wait"))
    assert {name: [task["result"]["version"] for task in job["tasks"]] for name, job in jobs.items()} == {
        "lr": ["old"] * 4,
        "train-1": ["new"],
        "eval": ["new"],
    }
    assert all(task["attempts"] == 1 for job in jobs.values() for task in job["tasks"])
    assert jobs["lr"]["tasks"][0]["result"] == {"version": "old", "after": None, "a": 1, "b": 2}
    assert jobs["eval"]["tasks"][0]["result"]["after"].startswith("/root/fleetctl-jobs/lr-")
    assert sorted(path.name for path in (ctl.folder / "out").iterdir()) == ["1e-3-0", "1e-3-1", "1e-4-0", "1e-4-1"]
    again = ctl.json("submit", "--dry-run", "--collect", "out", "--", "true")
    assert any("out is not sent" in note for note in again["notes"])
    until(lambda: not schedulers(files.state_folder()))


def test_the_order_holds_across_a_killed_scheduler_and_a_run_in_a_terminal(lab, ctl):
    host = lab.add()
    ctl.write(
        host, jobs={"declared": {"command": GATED}}, queue={"defaults": {"secrets": ["TOKEN"]}}, secret_stores=["env"]
    )
    ctl.env["TOKEN"] = "FAKE-SECRET-first"
    ctl("submit", "--name", "first", "--", GATED)
    until(lambda: starts(host))
    ctl("submit", "--name", "low", "--priority", "-1", "--", GATED)
    ctl("submit", "--name", "early", "--", GATED)
    run = ctl.start("run", "declared")
    until(lambda: by_name(ctl.json("jobs")).get("declared", {}).get("waiting_for"))
    ctl("submit", "--name", "late", "--", GATED)
    kill_schedulers(files.state_folder())
    assert "The scheduler is not running" in ctl("jobs").stdout
    assert codes(ctl.json("wait", "first", "--timeout", "0.2", status=1)) == [(None, "timeout")]
    # The scheduler that `wait` has started lacks this value.
    ctl(
        "submit",
        "--name",
        "high",
        "--priority",
        "1",
        "--",
        f'test "${{TOKEN#*-*-}}" = own; {GATED}',
        env={"TOKEN": "FAKE-SECRET-own"},
    )
    until(lambda: "taken by first.0" in ctl("jobs", "high").stdout)
    host.run("touch /tmp/go")
    ctl("wait")
    assert run.wait() == 0
    assert starts(host) == [f"{name}.0" for name in ("first", "high", "early", "declared", "late", "low")]
    assert not any(b"FAKE-SECRET" in p.read_bytes() for p in files.state_folder().rglob("*") if p.is_file())


def test_small_tasks_do_not_starve_a_large_one_and_max_gpus_holds(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 3)
    ctl.write(host, queue={"max_gpus": 2})
    assert "`max_gpus` is 2" in ctl("submit", "--gpu-count", "3", "--", "true", status=2).stderr
    ctl("submit", "--name", "a", "--each", "n=0..1", "--", GATED + " # {n}")
    ctl("submit", "--name", "large", "--gpu-count", "2", "--", GATED)
    ctl("submit", "--name", "small", "--each", "n=0..1", "--", GATED + " # {n}")
    ctl("submit", "--name", "cpu", "--gpu-count", "0", "--wait", "--", 'test -z "$CUDA_VISIBLE_DEVICES"')
    until(lambda: len(starts(host)) == 2)
    host.run("touch /tmp/go-a.0")
    until(lambda: "large" in " ".join(job_of(ctl.json("jobs", "small"))["waiting_for"]))
    host.run("touch /tmp/go-a.1")
    until(lambda: len(starts(host)) == 3)
    assert starts(host)[2] == "large.0"
    ctl.write(host, queue={"max_gpus": 3})
    until(lambda: starts(host)[3:] == ["small.0"])
    host.run("touch /tmp/go")
    ctl("wait")


def test_a_failure_cancels_what_comes_after_and_retry_takes_the_fix(lab, ctl):
    ctl.write(lab.add())
    (ctl.folder / "step.sh").write_text("until [ -e /tmp/go ]; do sleep 0.05; done; echo broken | tee notes; exit 3")
    for name in ("random.py", "notes"):
        (ctl.folder / name).touch()
    ctl("submit", "--name", "a", "--", "sh", "step.sh")
    ctl("submit", "--name", "b", "--after", "a", "--", "true")
    ctl("submit", "--name", "c", "--after", "b", "--", "true")
    assert "has not ended" in ctl("jobs", "--forget", "a", status=1).stderr
    assert "has a controller" in ctl("run", "c", status=1).stderr
    ctl("exec", "--", "touch /tmp/go")
    assert "because b was cancelled" in ctl("wait", "c", status=1).stderr
    assert "broken" in ctl("wait", "a", status=1).stderr
    assert "because a has failed" in ctl("retry", "b", status=2).stderr
    (ctl.folder / "step.sh").write_text("test ! -e random.py && test -s notes")
    for name in ("random.py", "notes"):
        (ctl.folder / name).unlink()
    for name in "abc":
        ctl("retry", name)
    ctl("wait", "c")
    assert "already" in ctl("submit", "--name", "a", "--", "true", status=2).stderr
    assert "stay, in ~/fleetctl-jobs/a-" in ctl("jobs", "--forget", "a").stdout
    ctl("submit", "--name", "a", "--wait", "--", "true")


def test_one_task_is_cancelled_or_put_back_with_or_without_a_scheduler(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 2)
    ctl.write(host)
    ctl("submit", "--name", "j", "--each", "n=0..3", "--", GATED + " # {n}")
    until(lambda: len(starts(host)) == 2)
    assert task_states(ctl.json("cancel", "j.3")) == ["running", "running", "waiting", "cancelled"]
    assert "free for 10m" in ctl("cancel", "j.0", "--requeue", "--leave-free", "10m").stdout
    until(lambda: "left free" in ctl("jobs", "j").stdout)
    kill_schedulers(files.state_folder())
    assert task_states(ctl.json("cancel", "j.1")) == ["waiting", "cancelled", "waiting", "cancelled"]
    assert not host.keepers() and len(starts(host)) == 2
    host.run("touch /tmp/go")
    tasks = job_of(ctl.json("wait", "j", status=1))["tasks"]
    assert [(task["state"], task["gpus"]) for task in tasks[::2]] == [("done", [1])] * 2
    assert "had ended" in ctl("cancel", "j.0").stdout


def test_what_can_never_run_is_refused_and_leaves_nothing(lab, ctl, dead_port):
    host = lab.add(gpus=[A6000])
    ctl.write(host)
    for options, status, words in [
        (["--gpu", "H100", "--", "true"], 1, "A6000"),
        (["--vram", "900GB", "--", "true"], 1, "could ever hold"),
        (["--hosts", "nowhere", "--", "true"], 1, "no usable host"),
        (["--each", "seed=0..2", "--", "echo", "{sede}"], 2, "did you mean {seed}"),
        (["--each", "seed=2..0", "--", "echo", "{seed}"], 2, "runs backwards"),
        (["--each", "a=0..9999", "--each", "b=0..9999", "--", "echo {a} {b}"], 2, "more than 1,000,000"),
        (["--after", "nothing", "--", "true"], 2, "no job nothing"),
        (["--name", "j.3", "--", "true"], 2, "cannot be a job's name"),
        (["python3", "train.py", "--lr", "1"], 2, "after --"),
        (["--each", "lr=1,", "2", "--", "true"], 2, "'2' belongs to no option"),
        (["--each", "lr=1 2 3", "--", "true"], 2, "with commas"),
    ]:
        assert words in ctl("submit", *options, status=status).stderr
    assert not ctl.json("jobs")["jobs"] and not schedulers(files.state_folder())
    ctl("submit", "--name", "awk", "--wait", "--", "echo 'a b' | awk '{print}'")
    assert "| a b" in ctl("logs", "awk").stdout
    failed = ctl.json("submit", "--workdir", "/no/such", "--wait", "--", "true", status=1)
    assert ("nc-048", "no_workdir") in codes(failed)

    ctl.write(host, {"name": "later", "address": "127.0.0.1", "port": dead_port})
    assert "waits a day" in ctl("submit", "--name", "h", "--gpu", "4090", "--", "true").stderr
    ctl.write(host, lab.add("later"))
    ctl("wait", "h")


def test_a_long_setup_holds_up_no_other_job_and_a_failed_one_runs_once(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 2)
    setup = "echo ran >>/tmp/setups; until [ -e /tmp/go ]; do sleep 0.05; done; exit 4"
    ctl.write(host, jobs={"slow": {"command": "true", "setup": setup}})
    ctl("run", "slow", "--detach")
    ctl("submit", "--wait", "--", "true")
    host.run("touch /tmp/go")
    assert ("nc-048", "setup_failed") in codes(ctl.json("wait", "slow", status=1))
    assert host.run("cat /tmp/setups").split() == ["ran"]


def test_a_failed_setup_shows_its_last_line_while_the_job_waits_for_another_host_and_afterwards(lab, ctl):
    free, busy = lab.add_many(["free", "busy"])
    ctl.write(free, busy, jobs={"j": {"command": "true", "setup": "echo no such module; exit 4"}})
    ctl("submit", "--hosts", "busy", "--", GATED)
    until(lambda: starts(busy))
    ctl("run", "j", "--detach")
    cause = "the setup of j exited with status 4: no such module"
    (line,) = until(lambda: [line for line in job_of(ctl.json("jobs", "j"))["waiting_for"] if cause in line])
    assert line.startswith("free: ") and line.endswith("run `fleetctl retry j`")
    busy.run("touch /tmp/go")
    ctl("wait", "j", status=1)
    assert any(cause in note for note in ctl.json("jobs", "j")["notes"])


async def test_a_setup_that_another_controller_began_and_that_fails_between_two_looks_runs_once(lab, ctl):
    host = lab.add()
    setup = "echo ran >>/tmp/setups; until [ -e /tmp/go ]; do sleep 0.05; done; exit 4"
    ctl.write(host, jobs={"slow": {"command": "true", "setup": setup}})
    loaded = inventory.load(None)

    async def look(agent, this_try, wait_s=0):
        spec = setup_spec(loaded.jobs[0], loaded.hosts[0], ())
        spec["extra"]["try"] = this_try
        return (await agent.set_up(spec, [], wait_s)).state

    async with connected() as first, connected() as second:
        assert [await look(first, "a"), await look(second, "b")] == ["running"] * 2
        until(host.path("/tmp/setups").exists)
        host.run("touch /tmp/go")
        until(lambda: not host.keepers())
        assert [await look(second, "b", 60), await look(first, "a", 60)] == ["failed"] * 2
        assert host.run("cat /tmp/setups").split() == ["ran"]
        assert await look(second, "a later try", 60) == "failed"
        assert host.run("cat /tmp/setups").split() == ["ran"] * 2


def test_a_setup_outlasts_a_retry_and_a_killed_scheduler_and_runs_again_only_when_asked(lab, ctl):
    host = lab.add()
    setup = "echo ran >>/tmp/setups; until [ -s /tmp/go ]; do sleep 0.05; done; exit $(cat /tmp/go)"
    ctl.write(host, jobs={"slow": {"command": "true", "setup": setup}})

    ctl("run", "slow", "--detach")
    kill_schedulers(files.state_folder())
    until(host.path("/tmp/setups").exists)
    host.run("echo 4 >/tmp/go")
    until(lambda: not host.keepers())
    assert ("nc-048", "setup_failed") in codes(ctl.json("wait", "slow", status=1))
    assert host.run("cat /tmp/setups; rm /tmp/go").split() == ["ran"]

    ctl("run", "slow", "--detach")
    until(lambda: "its setup is running" in ctl("jobs", "slow").stdout)
    ctl("retry", "slow")
    host.run("echo 0 >/tmp/go")
    assert task_states(ctl.json("wait", "slow")) == ["done"]
    assert host.run("cat /tmp/setups").split() == ["ran"] * 2


def test_commands_know_when_a_job_a_task_or_a_pool_is_meant(lab, ctl):
    ctl.write(host := lab.add(), encode=pool())
    ctl("submit", "--name", "first", "--", GATED)
    ctl("submit", "--name", "v1.b", "--", "true")
    assert "fleetctl cancel v1.b`" in ctl("stop", "v1.b", status=2).output
    assert "fleetctl cancel v1.b.0`" in ctl("stop", "v1.b.0", status=2).output
    assert "fleetctl retry v1.b`" in ctl("restart", "v1.b", status=2).output
    assert "fleetctl jobs v1.b`" in ctl("ps", "v1.b.0", status=2).output
    assert "v1.b.0 has not started yet" in ctl("logs", "v1.b.0", status=2).output
    assert "first has no task first.9" in ctl("logs", "first.9", status=2).output
    assert "write `--pool encode`" in ctl("stop", "encode", status=2).output
    assert "no host or worker matches firstly" in ctl("logs", "firstly", status=2).output
    host.run("touch /tmp/go")
    ctl("wait")
    ctl("retry", "first.0")
    ctl("wait")
    assert starts(host) == ["first.0"] * 2


async def test_many_submissions_at_once_get_a_name_each_and_run_in_order(lab, ctl):
    host = lab.add()
    ctl.write(host)
    async with Fleet() as fleet:
        await fleet.submit(GATED, name="gate")
        reports = await asyncio.gather(*(fleet.submit(["sh", "-c", GATED]) for _ in range(24)))
        assert len({report.jobs[0].name for report in reports}) == 24
        assert [job["state"] for job in ctl.json("cancel", "sh-2?", "sh-3")["jobs"]] == ["cancelled"] * 6
        queue = sorted(
            (job for job in (await fleet.jobs()).jobs if job.place and job.name != "gate"), key=lambda job: job.place
        )
        host.run("touch /tmp/go")
        report = await fleet.wait()
    assert report.ok and starts(host) == ["gate.0", *(f"{job.name}.0" for job in queue)] and len(queue) == 18
    assert ctl("jobs", "--forget", "sh-1*", "--dry-run").stdout.count("would forget") == 11
    assert ctl("jobs", "--forget", "sh-1*").stdout.count("is forgotten") == 11
    watch = ctl.start("jobs", "--watch", "--json")
    assert (
        len(json.loads(until(lambda: watch.output().endswith("\n") and watch.output()).splitlines()[0])["jobs"]) == 14
    )
