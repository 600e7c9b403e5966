"""`cancel JOB.N`: stopping one task while its job goes on, and perhaps putting it back into the queue."""

import contextlib

from msgspec.structs import replace

from fleetctl.errors import FleetError, UsageError
from fleetctl.jobs import entries, queueing, reporting, requests
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.beacon import Beacon
from fleetctl.jobs.board import UNDER_WAY
from fleetctl.jobs.control import JobControl
from fleetctl.report import JobsReport, Problem
from fleetctl.session.controller import Controller
from fleetctl.store.jobs import JobEntry, JobStore, Request
from fleetctl.store.tasks import TaskEntry
from fleetctl.text import duration

LEAVE_FREE_S = 30.0
_KILL_WAIT_S = 20.0


def job_of_task(controller: Controller, name: str) -> JobEntry | None:
    """The job, if `name` is one of its tasks and not itself the name of a job."""
    label, _, last = name.rpartition(".")
    if not (last.isdigit() or last == "then") or any(job.name == name for job in controller.inventory.jobs):
        return None
    with contextlib.closing(JobStore(controller.inventory.path)) as store:
        return None if entries.labelled(store, name) else entries.labelled(store, label)


async def cancel_task(
    controller: Controller, entry: JobEntry, name: str, requeue: bool, leave_free_s: float, dry_run: bool
) -> JobsReport:
    async with JobControl(controller, dry_run) as control:
        job = _stored(control, entry)
        (number,) = entries.task_numbers(entry, job.board, [name])
        task = job.board.tasks[number]
        if task.state not in UNDER_WAY and requeue:
            fix = f"run it again with `fleetctl retry {entry.label} {name}`"
            raise UsageError("usage", f"{name} has ended, and is {task.state}", fix)
        if task.state not in UNDER_WAY or dry_run:
            note = (
                f"Dry run: would stop {name}." if task.state in UNDER_WAY else f"{name} had ended, and is {task.state}."
            )
            return _report(controller, control, job, [note], dry_run=dry_run)
        request = Request(
            numbers=(number,), stop_as="waiting" if requeue else "cancelled", spare_s=leave_free_s if requeue else 0
        )
        place = next((f"{a.host} GPU {','.join(map(str, a.gpus))}" for a in task.open if a.gpus), None)
        await _have_it_stopped(controller, control, job, request)
        job = _stored(control, entry)
        task, errors = job.board.tasks[number], list[Problem]()
        if _is_stopping(task) or any(attempt.stop_as for attempt in task.open):
            fix = "it is stopped as soon as its host answers a controller of the job"
            errors.append(Problem("task_lost", "a task could not be stopped, and may still run", task.host, fix, name))
            notes = []
        elif task.state == "done":
            notes = [f"{name} succeeded before it could be stopped."]
        elif requeue:
            spared = f" The queue leaves {place} free for {duration(leave_free_s)}." if place and leave_free_s else ""
            notes = [f"{name} is back in the queue.{spared}"]
        else:
            notes = [f"{name} is cancelled. `fleetctl retry {entry.label} {name}` runs it again."]
        if entry.handed_off and job.board.counts["waiting"]:
            notes.append(f"Some tasks of {entry.label} wait here now. Run `fleetctl handoff` again before you leave.")
        return _report(controller, control, job, notes, errors)


def _stored(control: JobControl, entry: JobEntry) -> ActiveJob:
    job = control.stored_job(entry.label)
    if job is None or job.entry.owner != entry.owner:
        raise FleetError(
            "job_changed", f"{entry.label} has been begun again or forgotten meanwhile", "see `fleetctl jobs`"
        )
    return job


def _is_stopping(task: TaskEntry) -> bool:
    on_a_host = any(attempt.stop_as and attempt.silent_since is None for attempt in task.open)
    return on_a_host or bool(task.local_run and task.local_run.stop_as)


async def _have_it_stopped(controller: Controller, control: JobControl, job: ActiveJob, request: Request) -> None:
    """By the job's controller, or from here if it has none or that one leaves."""
    store, clock, path, entry = control.store, controller.clock, controller.inventory.path, job.entry
    number, beacon = store.add_request(entry.label, request), Beacon(path, entry.label)
    queueing.ring(path)
    deadline = clock.monotonic() + job.definition.stop_timeout_s + _KILL_WAIT_S + 2 * controller.inventory.ssh.timeout_s

    def is_over() -> bool:
        stopped = store.is_answered(number) and not any(map(_is_stopping, store.tasks(entry, request.numbers[0])))
        return stopped or beacon.is_silent(clock.time()) or clock.monotonic() >= deadline

    if not await control.lock(entry.label, give_up=is_over):
        if not store.is_answered(number):
            message = f"the controller of {entry.label} does not answer, and may be suspended; it has this request"
            raise FleetError("job_running", message, "let that process go on, or end it and run this again")
        return
    await control.answer_earlier_requests(job.resolved, before=number)
    job = _stored(control, entry)
    if not store.is_answered(number):
        requests.apply_stop(job, request, clock.time())
        store.save(job.entry, job.board.take_changes(), answered=number)
    await control.stop_tasks(job, request.numbers)


def _report(
    controller: Controller,
    control: JobControl,
    job: ActiveJob,
    notes: list[str],
    errors: list[Problem] | None = None,
    dry_run: bool = False,
) -> JobsReport:
    path = controller.inventory.path
    queued = control.is_with_the_scheduler(job.entry)
    controlled = queued or (not control.has_lock and queueing.has_controller(path, job.label))
    report = replace(reporting.job_report(job.entry, job.board, controlled), queued=control.is_queued(job.entry))
    return JobsReport(ok=not errors, dry_run=dry_run, errors=tuple(errors or ()), jobs=(report,), notes=tuple(notes))
