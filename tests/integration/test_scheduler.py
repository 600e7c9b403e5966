"""One scheduler that serves several jobs, over one connection to each host."""

import contextlib

from fleetctl import inventory
from fleetctl.jobs import entries, revisions
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import Board
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.jobs.scheduler import open_scheduler
from fleetctl.session.controller import Controller
from fleetctl.store.jobs import JobStore


async def test_two_jobs_share_a_gpu_in_order(lab, ctl):
    host = lab.add()
    command = "echo begin {job}{n} >>/tmp/order; sleep 0.1; echo end {job}{n} >>/tmp/order"
    ctl.write(host, jobs={name: {"command": command, "each": {"n": "0..1"}} for name in "ab"})
    async with Controller(inventory.load(None)) as controller:
        with contextlib.closing(JobStore(controller.inventory.path)) as store:
            async with open_scheduler(controller, store, dry_run=False) as scheduler:
                for turn, name in enumerate("ab"):
                    resolved = ResolvedJob(controller.inventory, name, {})
                    job = ActiveJob(resolved, entries.new(resolved), Board([]))
                    job.update_rows(resolved, resolved.rows())
                    revisions.adopt(job.entry, revisions.freeze(scheduler.session, resolved.job), [])
                    job.stored, job.entry.queued_at = True, turn
                    scheduler.find_hosts(job)
                    await scheduler.survey(job, everyone=True)
                    scheduler.serve(job)
                ended = [await scheduler.next_ended() for _ in "ab"]
    assert [(job.label, job.board.state()) for job in ended] == [("a", "done"), ("b", "done")]
    assert host.run("cat /tmp/order").splitlines() == [
        f"{edge} {task}" for task in ("a0", "a1", "b0", "b1") for edge in ("begin", "end")
    ]
    assert host.sshd_log().count("Accepted publickey") == 1
    assert [job["state"] for job in ctl.json("jobs")["jobs"]] == ["done", "done"]
