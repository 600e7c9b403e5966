"""`run JOB`: running a job, or resuming it."""

import contextlib
from collections.abc import Mapping, Sequence

from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory.notes import notes_on_exclusions
from fleetctl.inventory.rows import Row
from fleetctl.inventory.schema import Inventory
from fleetctl.jobs import arrivals, entries, preview, queueing, reporting, revisions
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.beacon import LastCancel
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.jobs.control import JobControl
from fleetctl.jobs.fresh import distrust_partial_outputs, succeed
from fleetctl.jobs.progress import Hooks
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.plan import tasks
from fleetctl.report import JobsReport
from fleetctl.session.controller import Controller
from fleetctl.session.session import Session
from fleetctl.store.jobs import JobEntry

_LOCK_WAIT_S = 1.0


async def run(
    controller: Controller,
    name: str,
    params: Mapping[str, str],
    fresh: bool,
    dry_run: bool,
    hooks: Hooks,
    keys: Mapping[str, object] | None = None,
) -> JobsReport:
    """`keys` are job keys from the command line."""
    async with JobControl(controller, dry_run) as control:
        resolved = _resolve(controller.inventory, entries.labelled(control.store, name), name, params, keys or {})
        last_cancel = LastCancel(controller.inventory.path, resolved.label)
        if not dry_run:
            control.enter_context(arrivals.announced(controller.inventory.path, entries.new(resolved)))
        earlier = entries.labelled(control.store, resolved.label) if resolved.range_texts() and not fresh else None
        stored = control.store.tasks(earlier) if earlier else []
        definition, label, rows = resolved.job, resolved.label, resolved.rows(stored)
        tasks.check_count(definition, len(rows) * (definition.shards or 1))
        last_cancel.refuse_if_changed()
        deadline = controller.clock.monotonic() + _LOCK_WAIT_S
        locked = await control.lock(label, give_up=lambda: controller.clock.monotonic() >= deadline)
        last_cancel.refuse_if_changed()  # It may be that `cancel` which has freed the lock.
        if not locked or (not dry_run and _is_in_the_schedulers_queue(controller, control, label)):
            fix = f"follow it with `fleetctl jobs {label}`, or end it with `fleetctl cancel {label}`"
            raise FleetError("job_running", f"the job {label} has a controller on this machine already", fix)

        await control.answer_earlier_requests(resolved)
        old = control.stored_job(label, skip_damaged_tasks=fresh)
        if old and not fresh:
            entries.check_resumable(old.entry, resolved, old.board)
        job = ActiveJob(resolved, old.entry, old.board) if old and not fresh else _new_job(resolved)
        job.fresh, job.hooks, job.entry.keys = fresh, hooks, resolved.keys
        for note in resolved.notes(rows, stored):
            job.note(note)
        # Without `shards`, a `split` has a task for each usable GPU, so the hosts must be counted first.
        unsized = definition.split is not None and job.entry.shards is None
        if not unsized:
            _fill_board(job, resolved, rows)
        cancelled = [task for task in job.board.tasks.made.values() if task.state == "cancelled" and not task.dropped]
        job.board.requeue(cancelled)
        scheduler = await control.scheduler()
        for note in notes_on_exclusions(definition, scheduler.session.listing.hosts):
            job.note(note)
        _choose_revision(scheduler.session, job, resolved, rows, refreeze=bool(cancelled) and not resolved.submission)
        if old and fresh:
            await succeed(scheduler, old, job)
        scheduler.find_hosts(job)
        await scheduler.survey(job, everyone=unsized or dry_run or definition.skip_existing)
        if unsized:
            if not (capacity := preview.capacity(job)):
                return reporting.result(scheduler.session, job, [reporting.nowhere_to_run(job)])
            job.entry.shards = min(capacity, definition.split or 1)
            _fill_board(job, resolved, rows)
        if old and fresh:
            distrust_partial_outputs(old, job)
        return await control.run(job, old.entry if old and fresh else None)


def _resolve(
    inventory: Inventory, known: JobEntry | None, name: str, params: Mapping[str, str], keys: Mapping[str, object]
) -> ResolvedJob:
    """`known` is the stored job of this name. One with parameters can be resumed by the name that `jobs` shows."""
    if known and known.submission:
        if any(job.name == name for job in inventory.jobs):
            message = f"{name} is both a job of the inventory and one that was submitted"
            raise UsageError(
                "usage", message, f"rename the first, or drop the second with `fleetctl jobs --forget {name}`"
            )
        return ResolvedJob(inventory, name, params, name, {**known.keys, **keys}, known.submission)
    if known and known.name != name and not params:
        name, params = known.name, known.params
    return ResolvedJob(inventory, name, params, keys=keys)


def _is_in_the_schedulers_queue(controller: Controller, control: JobControl, label: str) -> bool:
    entry = entries.labelled(control.store, label) if queueing.has_scheduler(controller.inventory.path) else None
    return entry is not None and control.is_queued(entry)


def _new_job(resolved: ResolvedJob) -> ActiveJob:
    return ActiveJob(resolved, entries.new(resolved), Board([]))


def _fill_board(job: ActiveJob, resolved: ResolvedJob, rows: Sequence[Row]) -> None:
    job.update_rows(resolved, rows)
    resolved.check_outputs_differ(job.board.view())


def _choose_revision(
    session: Session, job: ActiveJob, present: ResolvedJob, rows: Sequence[Row], refreeze: bool
) -> None:
    """Freeze a job that is new, or was cancelled. Any other goes on as it was frozen, with a note on what differs."""
    entry, under_way = job.entry, job.board.state() in UNDER_WAY or not job.board.tasks
    if entry.revision is None or refreeze:
        # A finished job that release 0.1.0 stored needs no files, and may not have them any more.
        with contextlib.nullcontext() if under_way else contextlib.suppress(FleetError):
            revisions.adopt(entry, revisions.freeze(session, present.job), rows)
            job.set_definition(present)
        return
    with contextlib.nullcontext() if under_way else contextlib.suppress(FleetError):
        frozen = entry.revisions[entry.revision]
        if under_way:
            job.files = revisions.files_to_go_on_with(session, present.job, job.label, frozen)
        else:
            session.trees_in_use.add(frozen.tree)
            job.files = revisions.frozen_files(job.label, frozen)
        if changed := revisions.changed_files(session, present.job, job.files):
            retry = f"`fleetctl retry {job.label}` takes them as they are now, for the tasks that are not done"
            job.note(f"{job.label} keeps the files that it was frozen with. Changed since: {changed}. {retry}.")
