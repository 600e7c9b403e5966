"""`cancel`: stopping a job's tasks and its controller."""

from collections.abc import Mapping

from msgspec.structs import replace

from fleetctl.jobs import entries, preview, reporting
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import Board
from fleetctl.jobs.control import JobControl, serve_to_the_end
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.report import JobsReport
from fleetctl.session.controller import Controller
from fleetctl.store.jobs import Request
from fleetctl.text import count


async def cancel(controller: Controller, name: str, params: Mapping[str, str], dry_run: bool) -> JobsReport:
    async with JobControl(controller, dry_run) as control:
        store, inventory = control.store, controller.inventory
        asked = entries.one(inventory, store, name, params)
        if asked and not dry_run:
            store.add_request(asked, Request(cancel=True))
        resolved = ResolvedJob.of_entry(inventory, asked) if asked else ResolvedJob(inventory, name, params)
        # A controller that is running cancels the job itself, and ends. Then we check that nothing is left.
        await control.lock(resolved.label, give_up=lambda: False)

        known = entries.labelled(store, resolved.label)
        entry = known or entries.new(resolved)
        job = ActiveJob(resolved, entry, Board(store.tasks(entry)))
        job.cancelling = True
        scheduler = await control.scheduler_for(job)
        if dry_run:
            await preview.catch_up(scheduler.session, job)
            live = sum(len(here.live_tasks()) for here in job.hosts.values())
            return reporting.result(scheduler.session, job, notes=(f"Dry run: would stop {count(live, 'task')}.",))
        await scheduler.survey(job, everyone=False)
        job.stored = known is not None
        await serve_to_the_end(scheduler, job)
        fix = f"run `fleetctl cancel {entry.label}` again once the host is back"
        lost = [replace(p, fix=fix) for p in reporting.failures(entry.label, job.board) if p.code == "task_lost"]
        report = reporting.result(scheduler.session, job, lost)
        return report if known else JobsReport(ok=report.ok, errors=report.errors, notes=("Its tasks are stopped.",))
