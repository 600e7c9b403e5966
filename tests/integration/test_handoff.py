"""`handoff` on real hosts: they work through the queue with no controller, and every task runs once."""

import contextlib
import time

from fleetctl import files, inventory
from fleetctl.jobs import entries, revisions
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import Board
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.store.jobs import JobStore
from tests.driver import codes, job_of, task_states
from tests.lab import RTX_4090, until

GATED = "echo {job}.{task} >>/tmp/starts; until [ -e /tmp/go ]; do sleep 0.05; done"


async def enqueue(*names):
    """Queue declared jobs with no scheduler, as when one has been killed before it started anything."""
    async with Controller(inventory.load(None)) as controller, open_session(controller, Selection()) as session:
        with contextlib.closing(JobStore(controller.inventory.path)) as store:
            for name in names:
                resolved = ResolvedJob(controller.inventory, name, {})
                job = ActiveJob(resolved, entries.new(resolved), Board([]))
                job.update_rows(resolved, resolved.rows())
                revisions.adopt(job.entry, revisions.freeze(session, resolved.job), [])
                job.entry.queued_at, job.entry.priority = time.time(), resolved.job.priority
                job.entry.after, job.entry.needs = list(resolved.job.after), resolved.job.needs
                store.save(job.entry, job.board.take_changes(), enqueue=True)


async def uses():
    """What `release` and `self_stop` would find on the only host."""
    found = []

    async def look(_, agent):
        async with agent.lock() as lock:
            found.extend((await lock.usage(count=False)).uses)

    async with Controller(inventory.load(None)) as controller, open_session(controller, Selection()) as session:
        await fanout.on_each_host(session, look)
    return found


def starts(host):
    return host.run("cat /tmp/starts 2>/dev/null || true").splitlines()


def runners(host):
    return [process.pid for process in host.processes() if process.argv[0] == "fleetctl-share"]


async def test_hosts_finish_the_queue_by_order_and_within_max_gpus(lab, ctl, python38):
    big, small = lab.add("big", gpus=[RTX_4090] * 3, early=f"mount --bind {python38} /mnt"), lab.add("small")
    (ctl.folder / "task.sh").write_text('test "$TOKEN" && test "$1" = "$CUDA_VISIBLE_DEVICES"')
    keys = {"command": f"{GATED}; sh task.sh {{gpus}}", "files": ["task.sh"], "workdir": "runs/{run}"}
    keys["secrets"] = ["TOKEN"]
    jobs = {
        "sweep": {**keys, "each": {"n": "0..5"}, "then": "echo then >>/tmp/starts"},
        "wide": {**keys, "gpu_count": 2, "priority": 1},
        "later": {**keys, "after": "sweep"},
    }
    ctl.write({**big.entry, "python": "/mnt/bin/python3.8"}, small, jobs=jobs, queue={"max_gpus": 3})
    ctl.env["TOKEN"] = "FAKE-SECRET-1"
    await enqueue(*jobs)
    (ctl.folder / "task.sh").write_text("exit 1")

    assert "sweep: would hand off 4 tasks to big, 2 tasks to small." in ctl("handoff", "--dry-run").output
    assert not runners(big)
    said = ctl("handoff").output
    assert "sweep: handed off 4 tasks to big, 2 tasks to small." in said and "big 2, small 1" in said
    assert "its `then` runs at the next `fleetctl wait`." in said and "comes after sweep" in said
    until(lambda: starts(big) == ["wide.0"] and starts(small) == ["sweep.0"])
    sweep = job_of(ctl.json("jobs", "sweep"))
    assert [task["state"] for task in sweep["tasks"]] == ["running"] + ["waiting"] * 6
    assert sweep["waiting_for"][0] == "big: 4 handed-off tasks will start there as the host has room"
    assert big.run("grep -rl FAKE-SECRET /root /tmp || true") == ""

    ctl("handoff")
    for host in (big, small):
        host.run("touch /tmp/go")
    until(lambda: task_states(ctl.json("jobs", "sweep")) == ["done"] * 6 + ["waiting"])
    until(lambda: not runners(big) and not runners(small))
    assert {task["gpus"][0] for task in job_of(ctl.json("jobs", "sweep"))["tasks"][:6]} == {0, 1}
    assert job_of(ctl.json("run", "sweep"))["state"] == job_of(ctl.json("run", "wide"))["state"] == "done"
    assert sorted(starts(big) + starts(small)) == [*(f"sweep.{n}" for n in range(6)), "then", "wide.0"]
    assert not big.state("shares/*")


async def test_a_share_is_withdrawn_by_cancel_and_waits_after_a_reboot(lab, ctl):
    host = lab.add()
    ctl.write(host, jobs={name: {"command": GATED, "each": {"n": "0..1"}} for name in "abcde"})
    await enqueue("a", "b", "c", "d", "e")
    ctl("handoff")
    until(lambda: starts(host) == ["a.0"])
    assert [task["attempts"] for task in job_of(ctl.json("cancel", "b"))["tasks"]] == [0, 0]
    # With its lock held and no answer, as from a suspended controller, `cancel` goes to the host itself.
    with files.held("job", ctl.folder / "inventory.yaml", "d"):
        assert task_states(ctl.json("cancel", "d")) == ["cancelled"] * 2
    fresh = ctl.start("run", "e", "--fresh")
    until(lambda: len(host.state("shares/*")) == 2)
    fresh.kill()
    assert task_states(ctl.json("cancel", "a")) == ["cancelled"] * 2
    until(lambda: starts(host) == ["a.0", "c.0"])

    host.halt()
    assert task_states(ctl.json("jobs", "c", status=1)) == ["lost"] * 2
    assert codes(ctl.json("handoff", status=1))[0] == (host.name, "unreachable")
    host.boot()
    report = ctl.json("jobs", "c")
    assert task_states(report) == ["waiting"] * 2
    assert "will not start before `fleetctl wait c`" in job_of(report)["waiting_for"][0]
    assert "tasks of c that were handed off are waiting" in await uses()
    host.run("touch /tmp/go; : >/tmp/starts")
    assert task_states(ctl.json("run", "c")) == ["done"] * 2
    assert starts(host) == ["c.0", "c.1"] and not host.state("shares/*")


async def test_a_share_keeps_its_files_and_says_why_it_cannot_go_on(lab, ctl):
    host = lab.add()
    job = {"command": GATED, "each": {"n": "0..1"}, "workdir": "/srv/app"}
    jobs = {
        "one": {**job, "files": ["code"]},
        "two": {**job, "files": ["code"]},
        "huge": {**job, "gpu_count": 8},
        "unready": {**job, "setup": "exit 3"},
        "removed": job,
    }
    ctl.write(host, jobs=jobs)
    for name in jobs:
        (ctl.folder / "code").write_text(name)
        await enqueue(name)
    del jobs["removed"]
    ctl.write(host, jobs=jobs)
    report = ctl.json("handoff", status=1)
    assert codes(report) == [(host.name, "setup_failed"), *[(None, "not_dealt")] * 4]
    causes = [error["message"].partition(": ")[2] for error in report["errors"][1:]]
    assert causes[:2] == ["another job needs its folder", "no GPU could ever hold a task of huge"]
    assert causes[3] == "the inventory has no job removed"

    until(lambda: starts(host) == ["one.0"])
    ctl("push", "code", "/srv/app/code")
    host.run("touch /tmp/go")
    until(lambda: not runners(host))
    assert "one of its files has been overwritten" in job_of(ctl.json("jobs", "one"))["waiting_for"][0]
    assert task_states(ctl.json("run", "one")) == ["done"] * 2
    assert starts(host) == ["one.0", "one.1"] and host.run("cat /srv/app/code") == "one"
