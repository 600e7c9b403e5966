"""Finish a job: write its marker file, release its hosts, notify, and build the report."""

import asyncio
import contextlib

from msgspec.structs import replace

from fleetctl.errors import FleetError
from fleetctl.jobs import reporting
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.background import Halt
from fleetctl.jobs.board import UNDER_WAY
from fleetctl.jobs.preparing import release_files
from fleetctl.jobs.scheduler import Scheduler
from fleetctl.remote.client import AgentClient
from fleetctl.report import JobsReport, Problem
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store import sqlite
from fleetctl.store.jobs import JobEntry
from fleetctl.text import count

_BACKGROUND_JOURNAL_WAIT_S = 300.0
_MAX_PROBLEMS_KEPT = 20


async def release_hosts(session: Session, job: ActiveJob, lane: str = "") -> None:
    """Write the marker file, and remove the job's claims if it is done or cancelled.

    A job that has failed keeps its claims, but they keep in use only the hosts that hold uncollected outputs.
    While the hosts' loops run on, this needs a `lane`, and the loops release the files.
    """
    board, state, first = job.board, job.board.state(), job.board.first()
    unmarked = first.host if job.definition.markers and first and state not in UNDER_WAY else None
    holding_outputs = {host for _, host, one in board.uncollected_ends() if not one.missing}

    async def release(visit: Visit, agent: AgentClient) -> None:
        nonlocal unmarked
        here = job.hosts[visit.host.name]
        await agent.ping()
        if not lane:
            release_files(here, agent)
        if visit.host.name == unmarked:
            missing = [path for task in board.listed() if task.outputs for path in task.outputs.missing]
            text = "".join(f"{line}\n" for line in [state, *missing])
            await agent.set_marker(here.workdir, job.marker(), "complete" if state == "done" else "incomplete", text)
            unmarked = None
        if not here.needs_a_claim:
            return
        if state == "done" or job.cancelling:
            await agent.set_claim(here.identity["claim"], None)
        elif state not in UNDER_WAY:
            await agent.renew_claim(here.identity, under_way=visit.host.name in holding_outputs)

    concerned = (h for name, h in job.hosts.items() if h.needs_a_claim or name == unmarked or (h.leased and not lane))
    visits = [Visit(here.host, lane) if lane else here.visit for here in concerned if here.visit.state == "up"]
    await asyncio.gather(*(fanout.on_host(session, visit, release) for visit in visits))
    if unmarked and state != "cancelled":
        message = f"the marker was not written, because {unmarked} could not be reached or refused it"
        job.problems.append(Problem("marker", message, fix="run the job again once the host is mended"))


async def announce(scheduler: Scheduler, job: ActiveJob) -> JobsReport:
    board, entry, label = job.board, job.entry, job.label
    state, problems = board.state(), [*job.problems, *reporting.failures(label, board)]
    blocked = (replace(here.blocked, host=name) for name, here in job.hosts.items() if here.blocked)
    entry.problems = [*job.problems, *blocked][:_MAX_PROBLEMS_KEPT]
    if (board.counts["waiting"] or (board.then_is_due and not board.uncollected)) and not job.cancelling:
        problems.append(reporting.nowhere_to_run(job))
    elif state == "cancelled":
        problems.append(cancellation(entry))
    gave_up = state in UNDER_WAY and not job.cancelling
    causes = (problem for problem in reversed(problems) if problem.code in ("no_place", "task_lost", "not_collected"))
    entry.stopped_by = next(causes, None) if gave_up else None
    if entry.announced != state:
        done = f"{board.counts['done']:,} of {count(board.counts.total(), 'task')} done"
        cause = entry.stopped_by.message if entry.stopped_by else entry.cancelled_because
        why = f"; {cause}" if cause else ""
        scheduler.outbox.add(f"job_{state}", f"the job {label} has ended, {state}: {done}{why}")
    problems += await scheduler.outbox.flush(_journal_patience_s(job))
    entry.announced, entry.waiting_for, job.entry_changed = state, [], True
    job.answered, job.finished = job.cancel_request or job.answered, True
    while scheduler.saver.save(job) is None and not job.cancelling:
        await asyncio.sleep(1)
    return reporting.result(scheduler.session, job, problems)


def cancellation(entry: JobEntry) -> Problem:
    why = f", because {entry.cancelled_because}" if entry.cancelled_because else ""
    fix = f"`fleetctl retry {entry.label}` queues it again" if entry.submission else "`fleetctl run` resumes it"
    return Problem("cancelled", f"the job {entry.label} was cancelled{why}", fix=fix)


async def announce_failure(scheduler: Scheduler, job: ActiveJob, error: FleetError) -> None:
    """The controller cannot go on, and nobody may be watching. Say so in `jobs`, in `events` and through `notify`."""
    job.entry.stopped_by, job.entry_changed = error.problem(), True
    with contextlib.suppress(Halt):
        scheduler.saver.save(job)
    fix = f"; fix: {error.fix}" if error.fix else ""
    scheduler.outbox.add("job_stopped", f"the controller of the job {job.label} has stopped: {error.message}{fix}")
    await scheduler.outbox.flush(_journal_patience_s(job))


def _journal_patience_s(job: ActiveJob) -> float:
    """A background controller waits longer, since no person would see that the event was not written."""
    return 0 if job.cancelling else _BACKGROUND_JOURNAL_WAIT_S if job.patience_s else sqlite.WAIT_S
