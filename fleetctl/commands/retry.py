"""`retry`: running the failed tasks of a job again, or the named ones."""

from collections.abc import Mapping, Sequence

from fleetctl.commands.cancel_task import job_of_task
from fleetctl.errors import FleetError, UsageError
from fleetctl.jobs import entries, preview, queueing, reporting, requests, revisions
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.beacon import Beacon, LastCancel
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.jobs.control import JobControl
from fleetctl.jobs.progress import Hooks
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.report import JobsReport
from fleetctl.session.controller import Controller
from fleetctl.store.jobs import Request
from fleetctl.text import some


async def retry(
    controller: Controller,
    name: str,
    params: Mapping[str, str],
    task_names: Sequence[str],
    lost: bool,
    dry_run: bool,
    hooks: Hooks,
) -> JobsReport:
    if not params and (of_task := job_of_task(controller, name)):
        name, task_names = of_task.label, [name, *task_names]
    async with JobControl(controller, dry_run) as control:
        store = control.store
        asked = entries.one(controller.inventory, store, name, params)
        if asked is None:
            raise UsageError("no_match", f"the job {name} has not been run from here", f"run `fleetctl run {name}`")
        label = asked.label
        last_cancel = LastCancel(controller.inventory.path, label)
        present = ResolvedJob.present(controller.inventory, asked)
        entries.check_split(asked, present.job)
        # What is wrong with the job as it stands is found on a copy of the board, before any controller is asked.
        copy = ActiveJob(present, asked, Board(store.tasks(asked)))
        rows = list(present.rows(copy.board.listed()))
        numbers = entries.task_numbers(asked, copy.board, task_names)
        copy.update_rows(present, rows)
        present.check_outputs_differ(copy.board.listed())
        scheduler = await control.scheduler()
        request = Request(
            numbers=numbers, lost=lost, revision=revisions.freeze(scheduler.session, present.job), rows=rows
        )

        last_cancel.refuse_if_changed()
        number = None
        if not await control.lock(label, give_up=lambda: True):
            if control.is_with_the_scheduler(asked):
                secrets = await scheduler.session.secrets.get(present.job.secrets)
                await queueing.wake_scheduler(controller, {asked.owner: secrets})
            number = store.add_request(label, request)
            queueing.ring(controller.inventory.path)
            ours = await _await_answer(controller, control, label, number)
            if store.is_answered(number):
                return _taken_up(control, label)
            if not ours:
                message = f"the controller of {label} does not answer, and may be suspended; it has this request"
                raise FleetError("job_running", message, "let that process go on, or end it and run this again")
            control.withdraw_on_error(number)
        await control.answer_earlier_requests(present, before=number)
        job = control.stored_job(label)
        assert job
        job.hooks = hooks
        scheduler.find_hosts(job)
        # The tasks that failed or fell silent while no controller ran are meant too.
        await preview.catch_up(scheduler.session, job)
        requests.apply_retry(job, present, request)
        entry = job.entry
        keys = revisions.changed_keys(entry, present.job)
        outdated = keys or (entry.revision and entry.revisions[entry.revision] != request.revision)
        if job.board.state() == "done" and outdated:
            changed = some(keys or ["files"])
            again = f"Name the tasks to run again, or begin again with `fleetctl run {label} --fresh`."
            job.note(f"Every task of {label} is done, so its results are from before the change to {changed}. {again}")
        is_for_the_queue = entry.submission or control.is_with_the_scheduler(entry)
        if is_for_the_queue and job.board.state() in UNDER_WAY:
            return await control.enqueue(job, answering=number)
        return await control.run(job, answering=number)


async def _await_answer(controller: Controller, control: JobControl, label: str, number: int) -> bool:
    """Wait until the job's controller has answered or fallen silent, or has left the job to us, which returns True."""
    beacon = Beacon(controller.inventory.path, label)
    return await control.lock(
        label, lambda: control.store.is_answered(number) or beacon.is_silent(controller.clock.time())
    )


def _taken_up(control: JobControl, label: str) -> JobsReport:
    job = control.stored_job(label)
    assert job
    if refusal := job.entry.refusal:
        raise FleetError(refusal.code, f"the job's controller says: {refusal.message}", refusal.fix)
    notes = ("The job's controller has taken this up.", *reporting.notes_on(job.entry, job.board))
    return JobsReport(ok=True, jobs=(reporting.job_report(job.entry, job.board, True),), notes=notes)
