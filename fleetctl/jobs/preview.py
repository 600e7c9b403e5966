"""Reading a job's state from its hosts, and previewing a run. Nothing is changed on a host."""

import asyncio
import collections
import heapq
from collections.abc import Iterator, Mapping, Sequence

from fleetctl.jobs import local_then, reporting, results, waiting
from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.scheduler import Scheduler
from fleetctl.plan.assign import MAX_STARTS
from fleetctl.plan.names import name_order
from fleetctl.plan.placement import Placement, find_placements, placements_if_empty
from fleetctl.remote.client import AgentClient
from fleetctl.report import JobsReport
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit

_GROUPING = "Grouped GPUs help only a program that spreads its memory over all the GPUs that it is given."


def capacity(job: ActiveJob) -> int:
    """How many tasks the hosts could run at once, if nothing else ran there."""
    free = {
        name: placements_if_empty(job.definition, here.host, here.visit.snapshot, MAX_STARTS).free
        for name, here in job.hosts.items()
        if here.visit.snapshot
    }
    return sum(1 for _ in _places_of_tasks(free, job.definition.nodes or 1))


def _places_of_tasks(free: Mapping[str, Sequence[Placement]], nodes: int) -> Iterator[list[tuple[str, Placement]]]:
    """For one task after another, the least used placements on `nodes` different hosts, by rank."""
    left = {name: collections.deque(sorted(found, key=lambda one: one.load)) for name, found in free.items() if found}
    hosts = sorted((found[0].load, name) for name, found in left.items())
    while len(hosts) >= nodes:
        names = sorted((heapq.heappop(hosts)[1] for _ in range(nodes)), key=name_order)
        yield [(name, left[name].popleft()) for name in names]
        for name in filter(left.get, names):
            heapq.heappush(hosts, (left[name][0].load, name))


def has_room_when_empty(job: ActiveJob) -> bool:
    counted = ((here.host, here.visit.snapshot) for here in job.hosts.values() if here.visit.snapshot)
    able = sum(bool(placements_if_empty(job.definition, host, snapshot).free) for host, snapshot in counted)
    return able >= (job.definition.nodes or 1)


async def catch_up(session: Session, *jobs: ActiveJob, outputs: bool = False) -> None:
    """Bring the boards up to date with the hosts. With `outputs`, also search for outputs that exist already."""
    by_host = collections.defaultdict[Visit, list[JobOnHost]](list)
    for here in (here for job in jobs for here in job.hosts.values()):
        by_host[here.visit].append(here)

    async def read(visit: Visit, agent: AgentClient) -> None:
        snapshot = await agent.observe(jobs=[here.identity for here in by_host[visit]])
        for here in by_host[visit]:
            results.confirm_attempts(here, snapshot)
            await results.settle_ended(here, agent, snapshot)
            if outputs:
                await results.search_for_outputs(here, agent)

    def awaits_peers(visit: Visit) -> bool:
        return any(attempt.awaits_peers for here in by_host[visit] for attempt in here.attempts())

    await asyncio.gather(*(fanout.on_host(session, visit, read) for visit in by_host))
    await asyncio.gather(*(fanout.on_host(session, visit, read) for visit in filter(awaits_peers, by_host)))
    for job in jobs:
        local_then.catch_up(job.board)
        silence_unread_hosts(session, job)


def silence_unread_hosts(session: Session, job: ActiveJob) -> None:
    for host in {attempt.host for _, attempt in job.board.open.values()}:
        if host not in job.hosts or job.hosts[host].visit.snapshot is None:
            job.board.silence(host, session.clock.time())


async def dry_run(scheduler: Scheduler, job: ActiveJob) -> JobsReport:
    await catch_up(scheduler.session, job, outputs=True)
    free = {}
    for name, here in job.hosts.items():
        if snapshot := here.visit.snapshot:
            vram_by_pool = scheduler.session.inventory.vram_by_pool(here.host)
            found = find_placements(job.definition, job.label, here.host, snapshot, vram_by_pool, MAX_STARTS)
            here.offer(found)
            free[name] = found.free
    offers = _places_of_tasks(free, job.definition.nodes or 1)
    numbers = (task.number for task in job.board.view() if task.state == "waiting")
    planned = {number: offer for offer, number in zip(offers, numbers, strict=False)}
    job.entry.waiting_for = waiting.obstacles(job)
    problems = [reporting.nowhere_to_run(job)] if job.board.counts["waiting"] and not capacity(job) else []
    notes = (_GROUPING,) if job.definition.group_gpus else ()
    return reporting.result(scheduler.session, job, problems, planned, notes)
