"""A job rides out what fails around it: listings, the controller's own files, its output and its keepers."""

import asyncio
import contextlib
import os
import signal
import sqlite3
import subprocess

import pytest

from fleetctl import Fleet, files
from fleetctl.events import outbox
from fleetctl.jobs import loop_group, roster, standstill
from fleetctl.session import fanout
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from tests.chaos.faults import read_only
from tests.driver import FLEETCTL, codes, job_of, pool, task_states
from tests.integration.test_jobs import GATED, began, go
from tests.lab import until
from tests.lab.provider import KEY, vast_row


@contextlib.contextmanager
def database(name, begin=None):
    with contextlib.closing(sqlite3.connect(files.state_folder() / name, isolation_level=None, timeout=30)) as opened:
        opened.execute(begin or "SELECT 1")
        yield opened


@pytest.fixture
def full_disk(lab_tools):
    """The state folder is on a small disk of its own. Inside `with full_disk():` that disk is full."""
    folder = files.state_folder()
    folder.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder], check=True)

    @contextlib.contextmanager
    def filled():
        with contextlib.suppress(OSError), open(folder / "filler", "wb", buffering=0) as filler:
            while True:
                filler.write(b"x" * 4096)
        yield
        (folder / "filler").unlink()

    yield filled
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def rentals(lab, ctl, provider, monkeypatch):
    """Two rentals, for a controller in this process whose listings come a hundred times as fast."""
    monkeypatch.setenv("VAST_API_KEY", KEY)
    monkeypatch.setattr(loop_group, "RELIST_S", 0.3)
    monkeypatch.setattr(roster, "GONE_AFTER_S", 0.9)
    hosts = lab.add_many(["nc-001", "nc-002"])
    provider.serve_vast([vast_row(host) for host in hosts])
    ctl.write(sources=[{"type": "vast", "url": provider.url}], jobs={"j": {"command": GATED, "shards": 4}})
    return hosts


async def listed(provider, rows, times):
    provider.serve_vast(rows)
    enough = len(provider.requests) + times
    await asyncio.to_thread(until, lambda: len(provider.requests) > enough)


def alerts(ctl):
    path = ctl.folder / "alerts"
    return path.read_text() if path.exists() else ""


def event_kinds(ctl):
    return [event["kind"] for event in ctl.json("events")["events"]]


async def test_hosts_that_answer_are_believed_over_the_listing(rentals, provider):
    async with Fleet() as fleet:
        run = asyncio.create_task(fleet.run("j"))
        await asyncio.to_thread(until, lambda: len(began(*rentals)) == 2)
        await listed(provider, [vast_row(host, actual_status="loading") for host in rentals], 2)
        await listed(provider, [vast_row(rentals[0])], 1)
        await listed(provider, [], 4)
        go(*rentals)
        assert (await run).ok
    assert began(*rentals) == list("0123")


async def test_a_silent_rentals_task_runs_elsewhere_once_several_listings_have_lacked_it(rentals, provider):
    gone, other = rentals
    async with Fleet() as fleet:
        run = asyncio.create_task(fleet.run("j"))
        await asyncio.to_thread(until, lambda: len(began(*rentals)) == 2)
        gone.halt()
        provider.serve_vast([vast_row(other)])
        before = len(provider.requests)
        go(other)
        assert (await run).jobs[0].state == "done"
    assert began(other) == list("0123") and len(provider.requests) - before >= 3


async def test_a_job_whose_hosts_have_left_the_listing_says_so_and_waits_for_them(rentals, ctl, provider, monkeypatch):
    monkeypatch.setattr(standstill, "TELL_AFTER_S", 0)
    async with Fleet() as fleet:
        run = asyncio.create_task(fleet.run("j"))
        await asyncio.to_thread(until, lambda: len(began(*rentals)) == 2)
        await listed(provider, [vast_row(rentals[0], id=1, label="spare", actual_status="loading")], 6)
        go(*rentals)
        await asyncio.to_thread(until, lambda: run.done() or "job_paused" in event_kinds(ctl))
        assert len(began(*rentals)) == 2 and "listing" in (await fleet.jobs()).jobs[0].waiting_for[0]
        provider.serve_vast([vast_row(host) for host in rentals])
        assert (await run).ok
    assert began(*rentals) == list("0123") and event_kinds(ctl).count("job_paused") == 1


def test_a_detached_job_waits_for_rentals_that_are_provisioning(rentals, ctl, provider):
    provider.serve_vast([vast_row(host, actual_status="loading") for host in rentals])
    assert "has no host yet" in ctl("run", "j", "--detach").stderr
    job = job_of(ctl.json("jobs"))
    assert job["controlled"] and "loading" in job["waiting_for"][0]
    ctl("cancel", "j")


@pytest.mark.parametrize("fault", ["locked", "full"])
def test_a_detached_job_waits_for_its_store_and_says_so(lab, ctl, full_disk, fault):
    host = lab.add()
    ctl.write(host, jobs={"j": {"command": GATED, "shards": 3}}, notify={"command": "cat >>alerts"})
    ctl("run", "j", "--detach")
    with full_disk() if fault == "full" else database("jobs.sqlite", "BEGIN IMMEDIATE"):
        go(host)
        until(lambda: "no task of j can start" in alerts(ctl), 60)
        assert "move it away" not in alerts(ctl) and began(host) == ["0"]
        assert "No task of j can start" in ctl("jobs").stdout
    until(lambda: "has ended, done" in alerts(ctl))
    assert began(host) == list("012") and alerts(ctl).count("can start") == 1
    assert event_kinds(ctl) == ["job_paused", "job_resumed", "job_done"]


def test_a_host_that_has_worked_gets_tasks_again_once_its_disk_is_writable(lab, ctl):
    host = lab.add()
    command = "echo {task} >>/srv/app/began; until [ -e /srv/app/go ]; do sleep 0.05; done"
    ctl.write(host, jobs={"j": {"command": command, "shards": 2}})
    host.run("touch /srv/app/began")
    run = ctl.start("run", "j")
    until(lambda: host.path("/srv/app/began").read_text())
    # The GPU is taken when the first task ends, and free again only once the disk is read-only.
    host.set_card(0, used=20000)
    host.run("touch /srv/app/go")
    until(lambda: task_states(ctl.json("jobs")) == ["done", "waiting"])
    with read_only(host):
        host.set_card(0, used=0)
        until(lambda: run.poll() is not None or "Read-only" in ctl("jobs").stdout)
    assert run.wait() == 0, run.output()
    assert host.path("/srv/app/began").read_text().split() == ["0", "1"]


def test_a_locked_history_holds_up_no_task_and_no_notification(lab, ctl):
    host = lab.add()
    ctl.write(host, jobs={"j": {"command": "echo {task} >>began", "shards": 3}}, notify={"command": "cat >>alerts"})
    ctl("events")
    with database("journal.sqlite", "BEGIN EXCLUSIVE"):
        run = ctl.start("run", "j")
        until(lambda: "has ended, done" in alerts(ctl))
    assert run.wait() == 0 and event_kinds(ctl) == ["job_done"] and alerts(ctl).count("has ended") == 1


@contextlib.contextmanager
def damaged(name):
    path = files.state_folder() / name
    whole = path.read_bytes()
    path.write_bytes(b"x" * len(whole))
    yield
    path.write_bytes(whole)


@pytest.mark.parametrize("fault", ["locked", "damaged"])
async def test_a_silent_host_and_its_return_are_notified_once_without_the_journal(lab, ctl, monkeypatch, fault):
    monkeypatch.setattr(outbox, "_HEALTH_WAITS_S", 0 if fault == "locked" else 1000)
    ctl.write(lab.add(), notify={"command": "cat >>alerts"})
    ctl("events")
    async with Fleet() as fleet, open_session(fleet._controller, Selection()) as session:
        box, (visit,) = outbox.Outbox(session), session.visits
        with database("journal.sqlite", "BEGIN EXCLUSIVE") if fault == "locked" else damaged("journal.sqlite"):
            visit.state, visit.reason = "unreachable", "no answer"
            box.add_health(visit)
            assert await box.flush(0) and await box.flush(0)
            assert alerts(ctl).count("nc-048 is unreachable: no answer") == 1
        visit.state = "listed"
        await fanout.on_host(session, visit, fanout.observe)
        box.add_health(visit)
        assert await box.flush(0) == [] and box.is_empty
    assert event_kinds(ctl) == ["unreachable", "back"]
    assert (alerts(ctl).count("is unreachable"), alerts(ctl).count("is back")) == (1, 1)


def test_a_locked_history_costs_a_pass_only_its_record(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool())
    ctl("events")
    with database("journal.sqlite", "BEGIN EXCLUSIVE"):
        for command, left in ((["rebalance"], 2), (["stop", "--all"], 0)):
            (error,) = ctl.json(*command, status=1)["errors"]
            assert "only its record is missing" in error["message"] and len(host.workers()) == left


@pytest.mark.parametrize("fault", ["suspended", "full", "locked"])
def test_cancel_stops_the_tasks_whatever_holds_the_controller_up(lab, ctl, full_disk, fault):
    host = lab.add()
    ctl.write(host, jobs={"j": {"command": GATED, "shards": 3}})
    run = ctl.start("run", "j")
    until(lambda: began(host))
    with contextlib.ExitStack() as stack:
        if fault == "suspended":
            with database("jobs.sqlite", "BEGIN EXCLUSIVE"):  # So that it is not suspended with the store locked.
                run.send_signal(signal.SIGSTOP)
            stack.callback(run.send_signal, signal.SIGCONT)
        else:
            stack.enter_context(full_disk() if fault == "full" else database("jobs.sqlite", "BEGIN EXCLUSIVE"))
        ctl("cancel", "j")
        assert not host.keepers()
    assert run.wait() == 1 and began(host) == ["0"]


def test_a_background_controller_that_cannot_go_on_says_so(lab, ctl):
    host = lab.add()
    ctl.write(host, jobs={"j": {"command": GATED, "shards": 2}}, notify={"command": "cat >>alerts"})
    ctl("run", "j", "--detach")
    (claim,) = host.state("jobs/*")
    claim.write_text('{"version": 1, "launch": "another"}')
    until(lambda: "belongs to another controller" in alerts(ctl))
    until(lambda: not job_of(ctl.json("jobs"))["controlled"])
    assert "could not go on: the job j belongs to another controller" in ctl("jobs").stdout
    assert event_kinds(ctl) == ["job_stopped"]


def test_a_damaged_row_is_a_clear_error_with_a_way_out(lab, ctl):
    host = lab.add()
    ctl.write(host, jobs={"j": {"command": GATED, "shards": 2}})
    run = ctl.start("run", "j")
    until(lambda: began(host))
    run.kill()
    run.wait()
    with database("jobs.sqlite", "UPDATE tasks SET body = '{oops' WHERE number = 1"):
        for command in (["jobs"], ["run", "j"], ["retry", "j"], ["logs", "j"]):
            assert "task 1 of j is damaged" in ctl(*command, status=1).stderr
    assert "could not be recorded" in ctl("cancel", "j").stdout and not host.keepers()
    go(host)
    ctl("run", "j", "--fresh")
    with database("jobs.sqlite", "UPDATE jobs SET body = NULL") as opened:
        opened.execute(ctl("jobs", status=1).stderr.split("`")[1])
    assert ctl.json("jobs")["jobs"] == []


def test_a_job_goes_on_when_nobody_reads_its_output(lab, ctl):
    host = lab.add()
    host.set_card(0, used=20000)
    ctl.write(host, jobs={"j": {"command": "echo {task} >>began"}})
    reader, writer = os.pipe()
    os.close(reader)
    with subprocess.Popen([FLEETCTL, "run", "j"], stdout=writer, stderr=writer) as run:
        os.close(writer)
        until(lambda: run.poll() is not None or any(job["waiting_for"] for job in ctl.json("jobs")["jobs"]))
        host.set_card(0, used=0)
    assert run.returncode == 0 and began(host) == ["0"]


def test_the_timeout_holds_when_a_tasks_keeper_is_killed(lab, ctl):
    host = lab.add()
    ctl.write(host, jobs={"j": {"command": GATED, "timeout": 6}})
    run = ctl.start("run", "j")
    until(lambda: began(host))
    host.kill(*host.keepers().values())
    assert run.wait() == 1 and "it ran into its timeout" in run.output()
    assert task_states(ctl.json("jobs")) == ["failed"] and not any("FLEETCTL_WORKER" in p.env for p in host.processes())


async def test_a_notification_that_hangs_is_reported_at_every_run(lab, ctl, monkeypatch):
    monkeypatch.setattr("fleetctl.events.notifications.TIMEOUT_S", 0.5)
    ctl.write(lab.add(), jobs={"j": {"command": "true"}}, notify={"command": "sleep 70; true"})
    async with Fleet() as fleet:
        for _ in range(2):
            assert codes((await fleet.run("j")).to_dict()) == [(None, "notify")]
