"""Stopping a job's tasks without its controller and without the job store, for when `cancel` can use neither."""

import asyncio
from collections.abc import Callable

from fleetctl.jobs import local_then, results, shares
from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.model import Snapshot
from fleetctl.remote.client import AgentClient
from fleetctl.report import Problem
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.transport.channel import Refused

_KILL_WAIT_S = 15.0


async def stop_directly(session: Session, job: ActiveJob, still_wanted: Callable[[], bool]) -> None:
    """It needs no host lock, which a suspended controller may hold. The job's board is updated, and not saved."""

    async def stop(visit: Visit, agent: AgentClient) -> None:
        here, clock = job.hosts[visit.host.name], session.clock
        deadline = clock.monotonic() + job.definition.stop_timeout_s + _KILL_WAIT_S
        withdrawn = False
        while True:
            snapshot = await agent.observe(gpus=False, jobs=[here.identity])
            # This is asked after the count, so that no task of a later `retry` or `run` can be in it.
            if not still_wanted():
                return
            if not withdrawn and _may_have_a_share(here, snapshot):
                withdrawn = True
                await _withdraw(here, agent)
                continue
            if not here.live_tasks():
                await results.settle_ended(here, agent, snapshot)
                for attempt in here.attempts():
                    # Without the lock, a start that the host does not show may still be on its way.
                    if not (attempt.confirmed or attempt.handed_off):
                        job.board.silence(visit.host.name, clock.time(), attempt.key)
                return
            if clock.monotonic() >= deadline:
                fix = f"run `fleetctl cancel {job.label}` again; if it stays, the host may need a reboot"
                visit.add_problem(Problem("stop_failed", "a task has not ended", fix=fix))
                return
            agent.stop_tasks(results.tasks_to_stop(here, snapshot))
            await asyncio.sleep(0.2)

    if still_wanted():
        local_then.stop(job.board)
    await asyncio.gather(*(fanout.on_host(session, here.visit, stop) for here in job.hosts.values()))
    job.board.cancel_waiting()


def _may_have_a_share(here: JobOnHost, snapshot: Snapshot) -> bool:
    identity = here.identity
    found = any(share.owner == identity["owner"] or share.claim == identity["claim"] for share in snapshot.shares)
    return found or any(map(shares.is_in_a_share, here.attempts()))


async def _withdraw(here: JobOnHost, agent: AgentClient) -> None:
    """A host withdraws the share before it waits for its lock, so a lock that stays taken does no harm."""
    try:
        await shares.take_back([here], agent)
    except Refused as error:
        if error.code != "busy":
            raise
