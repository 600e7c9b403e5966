"""`jobs`: the state of the jobs that were run or submitted from this machine."""

import collections
import contextlib
import itertools
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from fleetctl.jobs import entries, local_then, preview, queueing, reporting, shares, waiting
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.beacon import Beacon
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.jobs.places import places_in_the_queue
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.report import JobsReport, Problem
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.store.jobs import JobEntry, JobStore
from fleetctl.text import count, duration, some

_MOST_BEACONS = 10
"""The jobs of one scheduler all have the same trouble."""


async def list_jobs(controller: Controller, name: str | None, params: Mapping[str, str]) -> JobsReport:
    with contextlib.closing(JobStore(controller.inventory.path)) as store:
        chosen = entries.matching(controller.inventory, store, name, params) if name else store.jobs()
        return (await report_on(controller, store, chosen, is_all=not name))[0]


async def report_on(
    controller: Controller, store: JobStore, chosen: Sequence[JobEntry], is_all: bool = False
) -> tuple[JobsReport, list[Board]]:
    path, boards = controller.inventory.path, list(map(Board, store.tasks_of_each(chosen)))
    queued, places = store.queued(), places_in_the_queue(store, path, chosen if is_all else None)
    served = queued if queueing.has_scheduler(path) else set()
    controlled = {
        e.owner for e, b in zip(chosen, boards, strict=True) if e.owner in served or _is_held(controller, e, b)
    }
    alone = [(e, board) for e, board in zip(chosen, boards, strict=True) if board.open and e.owner not in controlled]
    errors = await _ask_the_hosts(controller, alone) if alone else []
    for entry, board in zip(chosen, boards, strict=True):
        if entry.owner not in controlled:
            local_then.catch_up(board)
    latest = max(reversed(chosen), key=lambda entry: entry.queued_at, default=None)
    jobs, notes, beacons = [], list[str](), 0
    for entry, board in zip(chosen, boards, strict=True):
        place = places.get(entry.owner) if board.counts["waiting"] else None
        entry.waiting_for = _waiting_for(entry, board, place, entry.owner in controlled)
        job = reporting.job_report(entry, board, entry.owner in controlled)
        jobs.append(replace(job, place=place, queued=entry.owner in queued))
        is_history = len(chosen) > 1 and is_all and entry is not latest and board.state() not in UNDER_WAY
        if is_history:
            continue  # Its notes would stay under every list. `jobs JOB` has them.
        if entry.owner not in controlled:
            notes += _notes_on_the_end(entry)
        elif (board.open or beacons < _MOST_BEACONS) and queueing.has_controller(path, entry.label):
            notes += _notes_on_the_controller(controller, entry)
        beacons += entry.owner in controlled
        if any(task.attempts or task.state != "waiting" for task in board.tasks.made.values()):
            notes += reporting.notes_on(entry, board)
    if unserved := [entry for entry in chosen if entry.owner in queued - controlled]:
        notes.append(_note_on_the_queue(unserved))
    report = JobsReport(ok=not errors, errors=tuple(dict.fromkeys(errors)), jobs=tuple(jobs), notes=tuple(notes))
    return report, boards


def _is_held(controller: Controller, entry: JobEntry, board: Board) -> bool:
    """A job whose end has been announced needs no look at its lock, which matters in a long history."""
    return entry.announced != board.state() and queueing.has_controller(controller.inventory.path, entry.label)


def _waiting_for(entry: JobEntry, board: Board, place: int | None, controlled: bool) -> list[str]:
    if entry.after:
        return [waiting.comes_after(entry)]
    if controlled and place and place > 1 and not (entry.waiting_for or board.open):
        return [f"it is behind {count(place - 1, 'job')} in the queue"]
    return entry.waiting_for if controlled or board.open else []


def _note_on_the_queue(unserved: Sequence[JobEntry]) -> str:
    labels = some([entry.label for entry in unserved])
    if handed_off := [entry.label for entry in unserved if entry.handed_off]:
        return f"Handed off to the hosts: {some(handed_off)}. `fleetctl wait` takes up the rest of the queue."
    return f"The scheduler is not running, so no more tasks of {labels} start. `fleetctl wait` starts it again."


def _notes_on_the_controller(controller: Controller, entry: JobEntry) -> list[str]:
    beacon, now = Beacon(controller.inventory.path, entry.label), controller.clock.time()
    status = beacon.status()
    if status and beacon.is_silent(now):
        return [f"The controller of {entry.label} has been silent for {duration(now - status.at)}. Is it suspended?"]
    if status and status.trouble:
        return [f"No task of {entry.label} can start, and this list is out of date, since {status.trouble}."]
    return []


def _notes_on_the_end(entry: JobEntry) -> list[str]:
    again = f"Once that is mended, `fleetctl retry {entry.label}` queues it again."
    notes = [f"{entry.label} was cancelled, because {entry.cancelled_because}. {again}"] * bool(entry.cancelled_because)
    hosts_by_cause = collections.defaultdict[str, list[str]](list)
    for problem in entry.problems:
        hosts_by_cause[waiting.with_last_line(problem)] += filter(None, [problem.host])
    notes += [
        f"{entry.label}{f' on {some(hosts, 3)}' * bool(hosts)}: {cause}." for cause, hosts in hosts_by_cause.items()
    ]
    if stop := entry.stopped_by:
        notes.append(
            f"The controller of {entry.label} could not go on: {stop.message}{f'; fix: {stop.fix}' * bool(stop.fix)}."
        )
    return notes


async def _ask_the_hosts(controller: Controller, stored: Sequence[tuple[JobEntry, Board]]) -> list[Problem]:
    """No controller keeps the job store up to date, so the boards are updated from the hosts, and not saved."""
    jobs = [ActiveJob(ResolvedJob.of_entry(controller.inventory, entry), entry, board) for entry, board in stored]
    async with open_session(controller, Selection(), dry_run=True) as session:
        for visit, job in itertools.product(session.visits, jobs):
            if job.board.on_host(visit.host.name):
                job.add_host(visit)
        await preview.catch_up(session, *jobs)
    for job in jobs:
        job.entry.waiting_for = shares.waiting_for(job)
        if job.entry.cancelled:
            job.board.cancel_waiting()  # These went down with a host that was silent at the `cancel`.
            job.entry.waiting_for = [
                f"its `cancel` has not reached every host; run `fleetctl cancel {job.label}` again"
            ]
    return [problem for visit in session.visits for problem in visit.problems]
