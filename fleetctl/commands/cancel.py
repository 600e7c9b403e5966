"""`cancel`: stopping a job's tasks and its controller."""

from collections.abc import Mapping

from msgspec.structs import replace

from fleetctl.jobs import entries, preview, reporting
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.control import JobControl
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.report import JobsReport, Problem
from fleetctl.session.controller import Controller
from fleetctl.store.jobs import Request
from fleetctl.text import count


async def cancel(controller: Controller, name: str, params: Mapping[str, str], dry_run: bool) -> JobsReport:
    async with JobControl(controller, dry_run) as control:
        store, inventory = control.store, controller.inventory
        asked = entries.one(inventory, store, name, params)
        resolved = ResolvedJob.of_entry(inventory, asked) if asked else ResolvedJob(inventory, name, params)
        if dry_run:
            return await _preview(control, resolved)
        number = store.add_request(resolved.label, Request(cancel=True))
        # A controller of release 0.1.0 answers before it has stopped the tasks, so that one is waited for to its end.
        trusted = asked is None or asked.revision is not None
        await control.lock(resolved.label, give_up=lambda: trusted and store.is_answered(number))
        if trusted and store.is_answered(number):
            job = control.job_to_cancel(resolved)
            problems = _lost_tasks(job)
            return JobsReport(
                ok=not problems, errors=problems, jobs=(reporting.job_report(job.entry, job.board, False),)
            )
        await control.answer_earlier_requests(resolved, before=number)
        job = await control.cancel(resolved, number)
        report = reporting.result((await control.scheduler()).session, job, _lost_tasks(job))
        return (
            report if job.stored else JobsReport(ok=report.ok, errors=report.errors, notes=("Its tasks are stopped.",))
        )


def _lost_tasks(job: ActiveJob) -> tuple[Problem, ...]:
    fix = f"run `fleetctl cancel {job.label}` again once the host is back"
    return tuple(replace(p, fix=fix) for p in reporting.failures(job.label, job.board) if p.code == "task_lost")


async def _preview(control: JobControl, resolved: ResolvedJob) -> JobsReport:
    job, scheduler = control.job_to_cancel(resolved), await control.scheduler()
    scheduler.find_hosts(job)
    await preview.catch_up(scheduler.session, job)
    live = sum(len(here.live_tasks()) for here in job.hosts.values())
    return reporting.result(scheduler.session, job, notes=(f"Dry run: would stop {count(live, 'task')}.",))
