"""Reading a job's state from its hosts, and previewing a run. Nothing is changed on a host."""

import asyncio

from fleetctl.jobs import local_then, reporting, results, waiting
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.scheduler import Scheduler
from fleetctl.plan.assign import MAX_STARTS
from fleetctl.plan.placement import find_placements, placements_if_empty
from fleetctl.remote.client import AgentClient
from fleetctl.report import JobsReport
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit

_GROUPING = "Grouped GPUs help only a program that spreads its memory over all the GPUs that it is given."


def capacity(job: ActiveJob) -> int:
    """How many tasks the hosts could run at once, if nothing else ran there."""
    return sum(
        len(placements_if_empty(job.definition, here.host, here.visit.snapshot, MAX_STARTS).free)
        for here in job.hosts.values()
        if here.visit.snapshot
    )


def has_room_when_empty(job: ActiveJob) -> bool:
    counted = ((here.host, here.visit.snapshot) for here in job.hosts.values() if here.visit.snapshot)
    able = sum(bool(placements_if_empty(job.definition, host, snapshot).free) for host, snapshot in counted)
    return able >= (job.definition.nodes or 1)


async def catch_up(session: Session, job: ActiveJob, outputs: bool = False) -> None:
    """Bring the board up to date with the hosts. With `outputs`, also search for outputs that exist already."""

    async def read(visit: Visit, agent: AgentClient) -> None:
        here = job.hosts[visit.host.name]
        snapshot = await agent.observe(jobs=[here.identity])
        results.confirm_attempts(here, snapshot)
        await results.settle_ended(here, agent, snapshot)
        if outputs:
            await results.search_for_outputs(here, agent)

    await asyncio.gather(*(fanout.on_host(session, here.visit, read) for here in job.hosts.values()))
    local_then.catch_up(job.board)
    silence_unread_hosts(session, job)


def silence_unread_hosts(session: Session, job: ActiveJob) -> None:
    for host in {attempt.host for _, attempt in job.board.open.values()}:
        if host not in job.hosts or job.hosts[host].visit.snapshot is None:
            job.board.silence(host, session.clock.time())


async def dry_run(scheduler: Scheduler, job: ActiveJob) -> JobsReport:
    await catch_up(scheduler.session, job, outputs=True)
    offers = []
    for name, here in job.hosts.items():
        if snapshot := here.visit.snapshot:
            vram_by_pool = scheduler.session.inventory.vram_by_pool(here.host)
            found = find_placements(job.definition, job.label, here.host, snapshot, vram_by_pool, MAX_STARTS)
            here.offer(found)
            offers += [(name, placement) for placement in found.free]
    offers.sort(key=lambda offer: (offer[1].load, offer[0]))
    numbers = (task.number for task in job.board.view() if task.state == "waiting")
    planned = {number: offer for offer, number in zip(offers, numbers, strict=False)}
    job.entry.waiting_for = waiting.obstacles(job)
    problems = [reporting.nowhere_to_run(job)] if job.board.counts["waiting"] and not capacity(job) else []
    notes = (_GROUPING,) if job.definition.group_gpus else ()
    return reporting.result(scheduler.session, job, problems, planned, notes)
