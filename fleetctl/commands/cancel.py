"""`cancel`: stopping a job's tasks and its controller, within a time limit whatever state those are in."""

import contextlib
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from fleetctl.commands.cancel_task import LEAVE_FREE_S, cancel_task, job_of_task
from fleetctl.errors import FleetError, UsageError
from fleetctl.jobs import arrivals, entries, preview, queueing, reporting
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.beacon import Beacon, LastCancel
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.jobs.control import JobControl
from fleetctl.jobs.direct_stop import stop_directly
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.report import JobsReport, Problem
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.store.jobs import Request
from fleetctl.store.sqlite import StoreError
from fleetctl.text import count

_CONTROLLER_WAIT_S = 5.0
"""How long a running controller has to cancel the job, before and again after the tasks are stopped from here."""
_STORE_WAIT_S = 5.0


async def cancel(
    controller: Controller,
    name: str,
    params: Mapping[str, str],
    dry_run: bool,
    requeue: bool = False,
    leave_free_s: float = LEAVE_FREE_S,
) -> JobsReport:
    if entry := None if params else job_of_task(controller, name):
        return await cancel_task(controller, entry, name, requeue, leave_free_s, dry_run)
    if requeue:
        raise UsageError("usage", f"--requeue is for one task, and {name} is none", "name a task, such as JOB.0")
    inventory, job = controller.inventory, None
    try:
        async with JobControl(controller, dry_run, _STORE_WAIT_S) as control:
            arriving = arrivals.entries(inventory.path)
            asked = entries.one(inventory, control.store, name, params, arriving)
            stored = asked is not None and asked not in arriving
            resolved = ResolvedJob.of_entry(inventory, asked) if asked else ResolvedJob(inventory, name, params)
            job = ActiveJob(resolved, asked or entries.new(resolved), Board([]))
            if not dry_run:
                LastCancel(inventory.path, job.label).change()
            job = control.job_to_cancel(resolved)
            had_ended = stored and job.board.state() not in UNDER_WAY and not job.board.open
            report = await (_preview(control, job) if dry_run else _cancel(controller, control, job, stored))
            return replace(report, notes=(*report.notes, f"{job.label} had ended already.")) if had_ended else report
    except StoreError as error:
        if dry_run:
            raise
        return await _cancel_without_the_store(
            controller, job or _from_the_inventory(controller, name, params, error), error
        )


async def _cancel(controller: Controller, control: JobControl, job: ActiveJob, known: bool) -> JobsReport:
    store, resolved, clock = control.store, job.resolved, controller.clock
    number = store.add_request(job.label, Request(cancel=True))
    queueing.ring(controller.inventory.path)
    # A controller of release 0.1.0 answers before it has stopped the tasks, so that one is waited for to its end.
    answers_last = not known or job.entry.revision is not None

    def answered() -> bool:
        return answers_last and store.is_answered(number)

    async def take_over() -> bool:
        deadline = clock.monotonic() + _CONTROLLER_WAIT_S
        return await control.lock(job.label, give_up=lambda: answered() or clock.monotonic() >= deadline)

    ours = await take_over()
    if not ours and not answered():
        report = await _stop_directly(controller, control.job_to_cancel(resolved), lambda: not answered())
        ours = await take_over()
        if not ours and not answered():
            note = "The job's controller has not answered. It will start nothing more, and ends when it sees this."
            return replace(report, notes=(*report.notes, note))
    if answered():
        job = control.job_to_cancel(resolved)
        lost = _lost_tasks(job)
        return JobsReport(ok=not lost, errors=lost, jobs=(reporting.job_report(job.entry, job.board, False),))
    await control.answer_earlier_requests(resolved, before=number)
    job = await control.cancel(resolved, number)
    report = reporting.result((await control.scheduler()).session, job, _lost_tasks(job))
    return report if job.stored else JobsReport(ok=report.ok, errors=report.errors, notes=("Its tasks are stopped.",))


def _from_the_inventory(controller: Controller, name: str, params: Mapping[str, str], error: StoreError) -> ActiveJob:
    with contextlib.suppress(FleetError):
        resolved = ResolvedJob(controller.inventory, name, params)
        return ActiveJob(resolved, entries.new(resolved), Board([]))
    raise error


async def _cancel_without_the_store(controller: Controller, job: ActiveJob, error: StoreError) -> JobsReport:
    if (
        queueing.has_controller(controller.inventory.path, job.label)
        and not Beacon(controller.inventory.path, job.label).ask_to_cancel()
    ):
        await _stop_directly(controller, job, lambda: True)
        message = f"the running tasks are stopped, but the job's controller could not be told: {error.message}"
        raise FleetError(error.code, message, error.fix)
    report = await _stop_directly(controller, job, lambda: True)
    if not job.hosts:
        message = f"no host of {job.label} is listed now, and its tasks cannot be looked up: {error.message}"
        raise FleetError(error.code, message, f"{error.fix}; then run `fleetctl cancel {job.label}` again")
    note = f"The running tasks are stopped, but that could not be recorded: {error.message}."
    return replace(report, jobs=report.jobs if job.board.tasks else (), notes=(*report.notes, note))


async def _stop_directly(controller: Controller, job: ActiveJob, still_wanted: Callable[[], bool]) -> JobsReport:
    job.cancelling = True
    async with open_session(controller, Selection()) as session:
        for visit in session.visits:
            job.add_host(visit)
        await stop_directly(session, job, still_wanted)
    preview.silence_unread_hosts(session, job)
    return reporting.result(session, job, _lost_tasks(job))


def _lost_tasks(job: ActiveJob) -> tuple[Problem, ...]:
    fix = f"run `fleetctl cancel {job.label}` again once the host is back"
    return tuple(replace(p, fix=fix) for p in reporting.failures(job.label, job.board) if p.code == "task_lost")


async def _preview(control: JobControl, job: ActiveJob) -> JobsReport:
    scheduler = await control.scheduler()
    scheduler.find_hosts(job)
    await preview.catch_up(scheduler.session, job)
    live = sum(len(here.live_tasks()) for here in job.hosts.values())
    return reporting.result(scheduler.session, job, notes=(f"Dry run: would stop {count(live, 'task')}.",))
