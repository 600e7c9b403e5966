"""Finish a job: write its marker file, release its hosts, notify, and build the report."""

import asyncio

from fleetctl.events import recording
from fleetctl.jobs import reporting
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import UNDER_WAY
from fleetctl.jobs.preparing import release_files
from fleetctl.remote.client import AgentClient
from fleetctl.report import JobsReport, Problem
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store.jobs import JobStore
from fleetctl.text import count


async def release_hosts(session: Session, job: ActiveJob) -> None:
    """Write the marker file, and remove the job's claims if it is done or cancelled."""
    board, state, first = job.board, job.board.state(), job.board.first()
    unmarked = first.host if job.definition.markers and first and state not in UNDER_WAY else None

    async def release(visit: Visit, agent: AgentClient) -> None:
        nonlocal unmarked
        here = job.hosts[visit.host.name]
        await agent.ping()
        release_files(here, agent)
        if visit.host.name == unmarked:
            missing = [path for task in board.listed() if task.outputs for path in task.outputs.missing]
            text = "".join(f"{line}\n" for line in [state, *missing])
            await agent.set_marker(here.workdir, job.marker(), "complete" if state == "done" else "incomplete", text)
            unmarked = None
        if state == "done" or job.cancelling:
            await agent.set_claim(here.identity["claim"], None)

    visits = [here.visit for here in job.hosts.values() if here.visit.state == "up"]
    await asyncio.gather(*(fanout.on_host(session, visit, release) for visit in visits))
    if unmarked and state != "cancelled":
        message = f"the marker was not written, because {unmarked} could not be reached"
        session.problems.append(Problem("marker", message, fix="run the job again once the host is back"))


async def announce(session: Session, store: JobStore, job: ActiveJob) -> JobsReport:
    board, entry, label = job.board, job.entry, job.label
    state, problems = board.state(), reporting.failures(label, board)
    if (board.counts["waiting"] or board.then_is_due) and not job.cancelling:
        problems.append(reporting.nowhere_to_run(job))
    elif state == "cancelled":
        problems.append(Problem("cancelled", f"the job {label} was cancelled", fix="`fleetctl run` resumes it"))
    if entry.announced != state:
        done = f"{board.counts['done']:,} of {count(board.counts.total(), 'task')} done"
        await recording.record_job_end(session, state, f"the job {label} has ended, {state}: {done}")
    entry.announced, entry.waiting_for = state, []
    store.save(entry, [])
    return reporting.result(session, job, problems)
