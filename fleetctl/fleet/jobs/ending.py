"""A run's last words: the marker, the hosts' claims, the notification and the report."""

import asyncio

from fleetctl.fleet import history
from fleetctl.fleet.adoption import workdir_of
from fleetctl.fleet.engine import Visit
from fleetctl.fleet.jobs import reporting
from fleetctl.fleet.jobs.board import UNDER_WAY
from fleetctl.fleet.jobs.runner import Runner
from fleetctl.ledger import Ledger
from fleetctl.report import JobsReport, Problem
from fleetctl.text import count
from fleetctl.transport.channel import Channel


async def leave_hosts(runner: Runner) -> None:
    """Leave the marker, and give up the hosts' claims if the job is over."""
    await runner.close()
    board, job, state, first = runner.board, runner.setting.job, runner.board.state(), runner.board.first()
    unmarked = first.host if job.markers and first and state not in UNDER_WAY else None

    async def leave(visit: Visit, agent: Channel) -> None:
        nonlocal unmarked
        # A connection that has died meanwhile is opened again by a first request that only reads.
        await agent.do("nothing")
        if visit.host.name == unmarked:
            missing = [path for task in board.listed() if task.outputs for path in task.outputs.missing]
            text = "".join(f"{line}\n" for line in [state, *missing])
            ending = "complete" if state == "done" else "incomplete"
            await agent.do("mark", workdir=workdir_of(job, visit.host), stem=runner.marker(), ending=ending, text=text)
            unmarked = None
        if state == "done" or runner.cancelling:
            await agent.do("claim", name=runner.setting.claim_name(visit.host), owner=None)

    visits = [station.visit for station in runner.stations.values() if station.visit.state == "up"]
    await asyncio.gather(*(runner.run.on(visit, leave) for visit in visits))
    if unmarked and state != "cancelled":
        message = f"the marker was not written, because {unmarked} could not be reached"
        runner.run.problems.append(Problem("marker", message, fix="run the job again once the host is back"))


async def announce(runner: Runner, ledger: Ledger) -> JobsReport:
    board, entry, label = runner.board, runner.entry, runner.setting.label
    state, problems = board.state(), reporting.failures(label, board)
    if (board.counts["waiting"] or board.then_is_due) and not runner.cancelling:
        problems.append(reporting.nowhere_to_run(runner))
    elif state == "cancelled":
        problems.append(Problem("cancelled", f"the job {label} was cancelled", fix="`fleetctl run` resumes it"))
    if entry.announced != state:
        done = f"{board.counts['done']:,} of {count(board.counts.total(), 'task')} done"
        await history.job_ended(runner.run, state, f"the job {label} has ended, {state}: {done}")
    entry.announced, entry.waiting_for = state, []
    ledger.save(entry, [])
    return reporting.result(runner, problems)
