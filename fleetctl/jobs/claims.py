"""A job's claim on a host, which keeps a second controller from running the same job there."""

from collections.abc import Sequence

from fleetctl.errors import FleetError
from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.board import UNDER_WAY
from fleetctl.model import Snapshot
from fleetctl.remote.client import AgentClient
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit


def foreign_claim(here: JobOnHost, snapshot: Snapshot) -> FleetError | None:
    """The error that ends the job, if another controller or an earlier run has it on this host."""
    job, host, claim = here.job, here.host.name, here.identity["claim"]
    ours = {job.entry.owner, *job.entry.former_owners}
    foreign_tasks = any(task.claim == claim and task.owner not in ours and task.holds_gpus for task in snapshot.tasks)
    claimed_by_other = snapshot.claims.get(claim, job.entry.owner) not in ours and not job.fresh
    if job.cancelling or not (foreign_tasks or claimed_by_other):
        return None
    if job.fresh:
        message = f"tasks of {job.label} still run on {host}"
        return FleetError("job_running", message, f"run `fleetctl cancel {job.label}` first")
    message = f"the job {job.label} belongs to another controller, says {host}"
    otherwise = f"run `fleetctl cancel {job.label}` and begin again with --fresh"
    return FleetError("foreign_job", message, f"go on from that controller; or, if it is gone, {otherwise}")


async def claim(jobs: Sequence[JobOnHost], agent: AgentClient) -> Snapshot:
    """Claim each job on one host, or set its error. Returns the count that was made meanwhile, under the lock."""
    async with agent.lock(jobs=[here.identity for here in jobs]) as lock:
        for here in jobs:
            job = here.job
            job.error = job.error or foreign_claim(here, lock.snapshot)
            is_ours = lock.snapshot.claims.get(here.identity["claim"]) == job.entry.owner
            if here.needs_a_claim and not (job.error or job.cancelling or is_ours) and job.board.state() != "done":
                await agent.set_claim(here.identity["claim"], job.entry.owner)
            elif is_ours and not job.error and job.board.state() in UNDER_WAY:
                await agent.renew_claim(here.identity, under_way=True)
    return lock.snapshot


async def claim_first_host(session: Session, job: ActiveJob) -> None:
    """Two controllers that begin at the same moment both try the same host first, so exactly one of them goes on."""

    async def claim_it(visit: Visit, agent: AgentClient) -> None:
        await claim([job.hosts[visit.host.name]], agent)

    if job.entry.submission:
        return
    by_account = {here.visit.snapshot.account: here.visit for here in job.hosts.values() if here.visit.snapshot}
    for account in sorted(by_account) if len(job.hosts) > 1 and job.board.state() in UNDER_WAY else ():
        await fanout.on_host(session, by_account[account], claim_it)
        if by_account[account].state == "up":
            return
