"""`jobs`: the state of the jobs that were run from this machine."""

import contextlib
from collections.abc import Mapping

from fleetctl.jobs import entries, preview, reporting, shares
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.beacon import Beacon
from fleetctl.jobs.board import Board
from fleetctl.jobs.control import has_controller
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.report import JobsReport, Problem
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.store.jobs import JobEntry, JobStore
from fleetctl.text import duration


async def list_jobs(controller: Controller, name: str | None, params: Mapping[str, str]) -> JobsReport:
    with contextlib.closing(JobStore(controller.inventory.path)) as store:
        chosen = entries.matching(controller.inventory, store, name, params) if name else store.jobs()
        boards = [Board(store.tasks(entry)) for entry in chosen]
    jobs, errors, notes = [], list[Problem](), list[str]()
    for entry, board in zip(chosen, boards, strict=True):
        controlled = has_controller(controller, entry.label)
        if board.open and not controlled:
            errors += await _ask_the_hosts(controller, entry, board)
        jobs.append(reporting.job_report(entry, board, controlled))
        notes += [*_notes_on_the_controller(controller, entry, controlled), *reporting.notes_on(entry, board)]
    return JobsReport(ok=not errors, errors=tuple(dict.fromkeys(errors)), jobs=tuple(jobs), notes=tuple(notes))


def _notes_on_the_controller(controller: Controller, entry: JobEntry, controlled: bool) -> list[str]:
    beacon, now = Beacon(controller.inventory.path, entry.label), controller.clock.time()
    status = beacon.status() if controlled else None
    if status and beacon.is_silent(now):
        return [f"The controller of {entry.label} has been silent for {duration(now - status.at)}. Is it suspended?"]
    if status and status.trouble:
        return [f"No task of {entry.label} can start, and this list is out of date, since {status.trouble}."]
    if problem := None if controlled else entry.stopped_by:
        fix = f"; fix: {problem.fix}" if problem.fix else ""
        return [f"The controller of {entry.label} could not go on: {problem.message}{fix}."]
    return []


async def _ask_the_hosts(controller: Controller, entry: JobEntry, board: Board) -> list[Problem]:
    """No controller keeps the job store up to date, so the board is updated from the hosts, and not saved."""
    job = ActiveJob(ResolvedJob.of_entry(controller.inventory, entry), entry, board)
    entry.waiting_for = []
    async with open_session(controller, Selection(), dry_run=True) as session:
        for visit in session.visits:
            if board.on_host(visit.host.name):
                job.add_host(visit)
        await preview.catch_up(session, job)
    entry.waiting_for = shares.waiting_for(job)
    return [problem for here in job.hosts.values() for problem in here.visit.problems]
