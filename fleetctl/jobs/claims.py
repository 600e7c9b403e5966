"""A job's claim on a host, which keeps a second controller from running the same job there."""

from fleetctl.errors import FleetError
from fleetctl.jobs.active import JobOnHost
from fleetctl.model import Snapshot


def foreign_claim(here: JobOnHost, snapshot: Snapshot) -> FleetError | None:
    """The error that ends the job, if another controller or an earlier run has it on this host."""
    job, host, (owner, claim) = here.job, here.host.name, (here.identity["owner"], here.identity["claim"])
    foreign_tasks = any(task.claim == claim and task.owner != owner and task.holds_gpus for task in snapshot.tasks)
    claimed_by_other = snapshot.claims.get(claim, owner) != owner and not job.fresh
    if job.cancelling or not (foreign_tasks or claimed_by_other):
        return None
    if job.fresh:
        message = f"tasks of {job.label} still run on {host}"
        return FleetError("job_running", message, f"run `fleetctl cancel {job.label}` first")
    message = f"the job {job.label} belongs to another controller, says {host}"
    otherwise = f"run `fleetctl cancel {job.label}` and begin again with --fresh"
    return FleetError("foreign_job", message, f"go on from that controller; or, if it is gone, {otherwise}")
