"""`cancel` and `jobs --forget` for several names at once, or for a glob such as `train-*`."""

import contextlib
import fnmatch
import math
from collections.abc import Awaitable, Callable, Sequence

from fleetctl.errors import FleetError, UsageError
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.report import JobReport, JobsReport, Problem
from fleetctl.session.controller import Controller
from fleetctl.store.jobs import JobEntry, JobStore


def is_glob(name: str) -> bool:
    return any(character in name for character in "*?[")


def matched_by(glob: str, entries: Sequence[JobEntry]) -> list[JobEntry]:
    found = [entry for entry in entries if fnmatch.fnmatchcase(entry.label, glob)]
    if not found:
        raise UsageError("no_match", f"no job matches {glob}", "see `fleetctl jobs`")
    return found


async def for_each_job(
    controller: Controller, names: Sequence[str], under_way: bool, work: Callable[[str], Awaitable[JobsReport]]
) -> JobsReport:
    """A glob stands for the jobs that match it and are `under_way`, or else for those that have ended.

    Jobs with no running task come first, so that no job starts on the GPUs of one that has just been cancelled.
    """
    with contextlib.closing(JobStore(controller.inventory.path)) as store:
        stored, queued, running = store.jobs(), store.queued(), {owner for owner, _ in store.open_attempts()}
        matched = [entry for name in names if is_glob(name) for entry in matched_by(name, stored)]
        boards = map(Board, store.tasks_of_each(matched))
        chosen = [
            entry.label
            for entry, board in zip(matched, boards, strict=True)
            if (entry.owner in queued or bool(board.open) or board.state() in UNDER_WAY) == under_way
        ]
    order = {entry.label: (entry.owner not in running, entry.rank) for entry in stored}
    labels = dict.fromkeys([*(name for name in names if not is_glob(name)), *chosen])
    jobs, errors, notes, dry_run = dict[str, JobReport](), list[Problem](), list[str](), False
    controller.listing_ttl_s = math.inf
    for label in sorted(labels, key=lambda label: order.get(label, (True, (0, 0))), reverse=True):
        try:
            report = await work(label)
        except FleetError as error:
            errors.append(error.problem())
            continue
        jobs |= {job.name: job for job in report.jobs}
        errors, notes, dry_run = [*errors, *report.errors], [*notes, *report.notes], report.dry_run
    if not labels:
        notes.append(f"No job that matches {'is waiting or running' if under_way else 'has ended'}.")
    return JobsReport(
        ok=not errors,
        dry_run=dry_run,
        errors=tuple(dict.fromkeys(errors)),
        jobs=tuple(reversed(jobs.values())),
        notes=tuple(dict.fromkeys(reversed(notes))),
    )
