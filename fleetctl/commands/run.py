"""`run JOB`: running a job, or resuming it."""

from collections.abc import Mapping

from fleetctl.errors import FleetError
from fleetctl.inventory.rows import Row
from fleetctl.jobs import entries, preview, reporting
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import Board
from fleetctl.jobs.control import JobControl
from fleetctl.jobs.progress import Hooks
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.plan import tasks
from fleetctl.report import JobsReport
from fleetctl.session.controller import Controller

_LOCK_WAIT_S = 1.0


async def run(
    controller: Controller, name: str, params: Mapping[str, str], fresh: bool, dry_run: bool, hooks: Hooks
) -> JobsReport:
    async with JobControl(controller, dry_run) as control:
        # A job with parameters can be resumed by the name that `jobs` shows.
        known = entries.labelled(control.store, name)
        if known and known.name != name and not params:
            name, params = known.name, known.params
        resolved = ResolvedJob(controller.inventory, name, params)
        definition, label, rows = resolved.job, resolved.label, resolved.rows()
        tasks.check_count(definition, len(rows) * (definition.shards or 1))
        deadline = controller.clock.monotonic() + _LOCK_WAIT_S
        if not await control.lock(label, give_up=lambda: controller.clock.monotonic() >= deadline):
            fix = f"follow it with `fleetctl jobs {label}`, or end it with `fleetctl cancel {label}`"
            raise FleetError("job_running", f"the job {label} has a controller on this machine already", fix)

        old = entries.labelled(control.store, label)
        entry = old if old and not fresh else entries.new(resolved)
        entries.check_resumable(entry, resolved)
        job = ActiveJob(resolved, entry, Board(control.store.tasks(entry), definition.retries))
        job.fresh, job.hooks = fresh, hooks
        # Without `shards`, a `split` has a task for each usable GPU, so the hosts must be counted first.
        unsized = definition.split is not None and entry.shards is None
        if not unsized:
            _fill_board(job, rows)
        scheduler = await control.scheduler_for(job)
        await scheduler.survey(job, everyone=unsized or dry_run or definition.skip_existing)
        if unsized:
            if not (capacity := preview.capacity(job)):
                return reporting.result(scheduler.session, job, [reporting.nowhere_to_run(job)])
            entry.shards = min(capacity, definition.split or 1)
            _fill_board(job, rows)
        return await control.run(scheduler, job, old if fresh else None)


def _fill_board(job: ActiveJob, rows: list[Row]) -> None:
    board, definition, expect = job.board, job.definition, job.definition.expect
    board.update_rows(tasks.with_shards(definition, rows, job.entry.shards), has_then=definition.then is not None)
    board.requeue([task for task in board.tasks.values() if task.state == "cancelled"])
    job.resolved.check_outputs_differ(board.listed())
    job.entry.outputs_each = len(expect.templates) if expect and not expect.rows else None
