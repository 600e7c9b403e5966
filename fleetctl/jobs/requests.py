"""`retry` and the `cancel` of single tasks, as requests that whichever process controls the job carries out."""

from fleetctl import inventory as inventories
from fleetctl.errors import FleetError
from fleetctl.jobs import revisions
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import UNDER_WAY
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.session.session import Session
from fleetctl.store.jobs import Request


def apply_retry(job: ActiveJob, present: ResolvedJob, request: Request) -> None:
    """Take in the request's rows, and requeue its tasks. `present` is the job as the inventory has it.

    The new revision is adopted only if a task is left to run on it. Otherwise `run` would take old results for new.
    """
    board, entry = job.board, job.entry
    known_tasks = len(board.tasks)
    if request.rows:
        job.update_rows(present, request.rows)
    board.requeue(board.to_retry(request))
    if request.revision and board.state() in UNDER_WAY:
        revisions.adopt(entry, request.revision, request.rows)
        entry.announced = None
    entry.cancelled = entry.cancelled and board.state() not in UNDER_WAY
    entry.setup_round += 1
    job.set_definition(present)
    if entry.definition:
        job.keep_definition()
    for here in job.hosts.values():
        here.blocked, here.failures, here.prepared, here.setup = None, 0, None, None
        if present.job.skip_existing and len(board.tasks) > known_tasks:
            here.claimed = here.searched = False


def apply_stop(job: ActiveJob, request: Request, now: float) -> None:
    """Have the request's tasks stopped. One that has ended meanwhile stays as it is."""
    for task in (job.board.tasks[number] for number in request.numbers if number in job.board.tasks):
        if request.stop_as and task.state in UNDER_WAY:
            job.board.stop(task, request.stop_as)
            job.entry.sparing |= {attempt.key: request.spare_s for attempt in task.open if request.spare_s}
    keep_sparing(job, now)


def keep_sparing(job: ActiveJob, now: float) -> None:
    """The time for which a stopped task's GPUs are left free begins only when the task has ended."""
    until = {(host, index): end for host, index, end in job.entry.spared if end > now}
    for key, spare_s in list(job.entry.sparing.items()):
        if key in job.board.open:
            attempt = job.board.open[key][1]
            until |= {(attempt.host, index): now + spare_s for index in attempt.gpus}
        else:
            job.entry_changed = True
            del job.entry.sparing[key]
    job.entry.spared = [(host, index, end) for (host, index), end in until.items()]


async def carry_out_retry(session: Session, job: ActiveJob, request: Request) -> None:
    """For another process's request. If it cannot be met, nothing changes, and the entry says why."""
    entry = job.entry
    try:
        present = ResolvedJob.present(inventories.load(session.inventory.path), entry)
        frozen = present.at(request.revision, entry) if request.revision else present
        frozen.check_values(request.rows or [task.values for task in job.board.listed()])
        files = revisions.frozen_files(job.label, request.revision) if request.revision else job.files
        session.secrets.forget_missing()
        secrets = await job.secrets_for(present.job, session.secrets)
    except FleetError as error:
        entry.refusal = error.problem()
        return
    apply_retry(job, present, request)
    if entry.revision is None or entry.revisions[entry.revision] == request.revision:
        job.files = files
    job.secrets, job.missing_secret, entry.refusal = secrets, None, None
