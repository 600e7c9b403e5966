"""Carrying out a `retry` or a `cancel` that another process has left in the job store."""

from fleetctl import inventory as inventories
from fleetctl.errors import FleetError
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.session.session import Session
from fleetctl.store.jobs import Request


async def carry_out(session: Session, job: ActiveJob, request: Request) -> None:
    job.cancelling = request.cancel
    try:
        if not request.cancel:
            await _reload(session, job)
            job.board.requeue(job.board.to_retry(request))
        job.entry.refusal = None
    except FleetError as error:
        job.entry.refusal = error.problem()


async def _reload(session: Session, job: ActiveJob) -> None:
    """Take the job as the inventory now has it, and give every host another chance."""
    controller, entry = session.controller, job.entry
    controller.inventory = inventories.load(controller.inventory.path)
    resolved = ResolvedJob(controller.inventory, entry.name, entry.params, entry.label)
    resolved.check_values(job.board.listed())
    await job.load(session, resolved)
    entry.command = resolved.job.command
    for here in job.hosts.values():
        here.blocked, here.failures, here.prepared = None, 0, False
