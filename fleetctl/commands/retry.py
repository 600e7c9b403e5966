"""`retry`: running the failed tasks of a job again, or the named ones."""

from collections.abc import Mapping, Sequence

from fleetctl.errors import FleetError, UsageError
from fleetctl.jobs import entries, preview, reporting
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import Board
from fleetctl.jobs.control import JobControl
from fleetctl.jobs.progress import Hooks
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.report import JobsReport
from fleetctl.session.controller import Controller
from fleetctl.store.jobs import Request


async def retry(
    controller: Controller,
    name: str,
    params: Mapping[str, str],
    task_names: Sequence[str],
    lost: bool,
    dry_run: bool,
    hooks: Hooks,
) -> JobsReport:
    async with JobControl(controller, dry_run) as control:
        store = control.store
        asked = entries.one(controller.inventory, store, name, params)
        if asked is None:
            raise UsageError("no_match", f"the job {name} has not been run from here", f"run `fleetctl run {name}`")
        resolved = ResolvedJob(controller.inventory, asked.name, asked.params, asked.label)
        entries.check_split(asked, resolved.job)
        request = Request(numbers=entries.task_numbers(asked, Board(store.tasks(asked)), task_names), lost=lost)
        ours = await control.lock(asked.label, give_up=lambda: True)
        if not ours:
            store.add_request(asked, request)
            ours = await control.lock(asked.label, give_up=lambda: not store.requests(asked))

        # The job's controller may have changed the entry while we waited.
        entry = entries.labelled(store, asked.label) or asked
        board = Board(store.tasks(entry), resolved.job.retries)
        if not ours:
            if refusal := entry.refusal:
                raise FleetError(refusal.code, f"the job's controller says: {refusal.message}", refusal.fix)
            note = "The job's controller has taken this up."
            return JobsReport(ok=True, jobs=(reporting.job_report(entry, board, True),), notes=(note,))
        resolved.check_values(board.listed())
        job = ActiveJob(resolved, entry, board)
        job.hooks = hooks
        scheduler = await control.scheduler_for(job)
        # The tasks that failed or fell silent while no controller ran are meant too.
        await preview.catch_up(scheduler.session, job)
        board.requeue(board.to_retry(request))
        entry.command = resolved.job.command
        return await control.run(scheduler, job)
