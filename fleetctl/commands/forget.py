"""`jobs --forget`: dropping an ended job from the job store. No output is deleted, here or on a host."""

import contextlib
from collections.abc import Iterator, Mapping

from fleetctl import files
from fleetctl.commands.cancel import cancel
from fleetctl.errors import FleetError, UsageError
from fleetctl.jobs import entries
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.report import JobsReport
from fleetctl.session.controller import Controller
from fleetctl.store.jobs import JobEntry, JobStore
from fleetctl.text import some


async def forget(controller: Controller, name: str, params: Mapping[str, str], dry_run: bool) -> JobsReport:
    path = controller.inventory.path
    with contextlib.closing(JobStore(path)) as store:
        named = entries.one(controller.inventory, store, name, params)
        if named is None:
            raise UsageError("no_match", f"the job {name} has not been run from here", "see `fleetctl jobs`")
        with _ended(controller, store, named) as (entry, board):
            has_claims = board.state() != "done" and (not entry.submission or "collect" in (entry.definition or ()))
        if dry_run:
            return JobsReport(ok=True, dry_run=True, notes=(f"Dry run: would forget {entry.label}.",))
        if has_claims:
            await cancel(controller, entry.label, {}, dry_run=False)
        with _ended(controller, store, named) as (entry, board):
            store.forget(entry)
            files.lock_path("status", path, entry.label).unlink(missing_ok=True)
    folder = entry.revisions[entry.revision].workdir if entry.submission and entry.revision else None
    kept = f" Its files on the hosts stay, in {folder}." if folder and any(t.attempts for t in board.touched()) else ""
    return JobsReport(ok=True, notes=(f"{entry.label} is forgotten.{kept}",))


@contextlib.contextmanager
def _ended(controller: Controller, store: JobStore, named: JobEntry) -> Iterator[tuple[JobEntry, Board]]:
    """Hold the job's lock, and yield the job as it is then. It is refused unless nothing depends on it."""
    label = named.label
    with files.held("job", controller.inventory.path, label) as free:
        entry = entries.labelled(store, label) or named
        board = Board(store.tasks(entry, skip_damaged=True))
        is_unfinished = board.state() in UNDER_WAY and not (entry.stopped_by or entry.cancelled)
        if not free or entry.owner in store.queued() or board.open or is_unfinished:
            fix = f"wait for it, or run `fleetctl cancel {label}` first"
            raise FleetError("job_running", f"the job {label} has not ended, or a task of it may still run", fix)
        if later := [other.label for other in store.queued_jobs() if label in other.after]:
            message = f"{some(later)} still {'comes' if len(later) == 1 else 'come'} after {label}"
            raise FleetError("job_running", message, "forget it once they have begun, or cancel them first")
        yield entry, board
