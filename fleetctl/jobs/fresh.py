"""`run --fresh`: what a new run of a job must know about the run that it replaces."""

import functools

from fleetctl.errors import FleetError
from fleetctl.jobs import local_then, preview, shares
from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.scheduler import Scheduler
from fleetctl.remote.client import AgentClient
from fleetctl.session import fanout
from fleetctl.session.visit import Visit
from fleetctl.store.tasks import THEN, TaskEntry

_MAX_FORMER_OWNERS = 20


async def succeed(scheduler: Scheduler, old: ActiveJob, new: ActiveJob) -> None:
    """Refuse while the old run's tasks are seen to run. Those on silent hosts are stopped when the hosts answer."""
    scheduler.find_hosts(old)
    old.hosts = {name: here for name, here in old.hosts.items() if here.attempts()}
    await preview.catch_up(scheduler.session, old)
    for name, here in old.hosts.items():
        if here.live_tasks():
            message = f"tasks of {old.label} still run on {name}"
            raise FleetError("job_running", message, f"run `fleetctl cancel {old.label}` first")
    if local_then.running(old.board):
        message = f"the `then` of {old.label} still runs on this machine"
        raise FleetError("job_running", message, f"run `fleetctl cancel {old.label}` first")
    # The new run may not use the hosts at which the old one's shares wait.
    for here in () if scheduler.session.dry_run else old.hosts.values():
        await fanout.on_host(scheduler.session, here.visit, functools.partial(_take_back, here))
    new.entry.former_owners = [*old.entry.former_owners, old.entry.owner][-_MAX_FORMER_OWNERS:]


async def _take_back(here: JobOnHost, _: Visit, agent: AgentClient) -> None:
    await shares.take_back([here], agent)


def distrust_partial_outputs(old: ActiveJob, new: ActiveJob) -> None:
    """A task that was seen not to finish may have left half a file, which the new run must not take as done."""

    def outputs(job: ActiveJob, task: TaskEntry) -> list[object]:
        return job.resolved_at(task.revision).output_keys(task, job.board.counts.total())

    left = {key: t.leftovers for t in old.board.tasks.values() if t.leftovers for key in outputs(old, t)}
    for task in new.board.view() if left else ():
        if fingerprints := [fingerprint for key in outputs(new, task) for fingerprint in left.get(key, ())]:
            new.board.distrust(new.board.tasks[task.number], fingerprints)
    if new.definition.skip_existing:
        tried = (task for task in old.board.tasks.values() if task.attempts or task.forced)
        unfinished = (t for t in tried if t.state != "done" and t.number != THEN)
        partial = {key for task in unfinished for key in outputs(old, task)}
        affected = (task for task in new.board.view() if partial and not partial.isdisjoint(outputs(new, task)))
        new.board.force(new.board.tasks[task.number] for task in affected)
