"""A job's shares on its hosts after a `handoff`: taking their tasks back, and saying what they wait for."""

from collections.abc import Iterable, Sequence

from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.board import Board
from fleetctl.plan.assign import Card
from fleetctl.remote.client import AgentClient
from fleetctl.store.tasks import Attempt
from fleetctl.text import count


def is_in_a_share(attempt: Attempt) -> bool:
    """It was handed off, and has not been seen to start."""
    return attempt.handed_off and not attempt.confirmed


async def take_back(jobs: Sequence[JobOnHost], agent: AgentClient) -> None:
    """Afterwards the host starts no more of these jobs' tasks by itself, so a count under its lock has them all.

    They are withdrawn together. Otherwise the host would give a free GPU to a later job that it still has.
    """
    jobs = [here for here in jobs if _takes_over(here) or _may_have_shares(here.job)]
    if not jobs:
        return
    owners = [owner for here in jobs for owner in (here.job.entry.owner, *here.job.entry.former_owners)]
    # The host's own list covers the tasks that were dealt to it under another name.
    keys = {attempt.key for here in jobs for attempt in here.attempts()}
    claims: list[str | None] = [here.identity["claim"] for here in jobs if _takes_over(here)]
    for claim in claims or [None]:
        keys.update(await agent.withdraw(owners, claim))
    unstarted = {
        here: {k for k, (_, a) in here.job.board.open.items() if k in keys and is_in_a_share(a)} for here in jobs
    }
    started = set[str]()
    if identities := [here.identity for here in jobs if unstarted[here]]:
        started = {task.key for task in (await agent.observe(jobs=identities)).tasks}
    for here in jobs:
        job = here.job
        put_back(job.board, sorted(unstarted[here] - started))
        if job.entry.handed_off and not any(is_in_a_share(a) and a.key not in keys for _, a in job.board.open.values()):
            job.entry.handed_off, job.entry_changed = False, True


def _takes_over(here: JobOnHost) -> bool:
    return here.job.cancelling or here.job.fresh


def _may_have_shares(job: ActiveJob) -> bool:
    return bool(job.entry.former_owners) or any(attempt.handed_off for _, attempt in job.board.open.values())


def put_back(board: Board, keys: Iterable[str]) -> None:
    """These tasks of shares are known never to have started, and wait for any host again."""
    for key in keys:
        if key in board.open:
            task, _ = board.open[key]
            board.vanished(key, started=False)
            if not (task.attempts or task.open):
                task.host = task.revision = None


def reserved_cards(attempts: Iterable[Attempt], max_gpus: int) -> set[Card]:
    """Stand-ins for the GPUs that hosts may take for their shares. They count against `max_gpus` like real ones."""
    parts = {(a.host, max_gpus if a.share_gpus is None else a.share_gpus) for a in attempts if is_in_a_share(a)}
    return {(host, -1 - number) for host, part in parts for number in range(part)}


def waiting_for(job: ActiveJob) -> list[str]:
    """A line for each host that has just been counted, and at which tasks of the job wait in a share."""
    lines = []
    for name, here in job.hosts.items():
        snapshot, waiting = here.visit.snapshot, sum(map(is_in_a_share, here.attempts()))
        if not (snapshot and waiting):
            continue
        share = next((share for share in snapshot.shares if share.owner == job.entry.owner), None)
        if share and share.alive:
            cause = share.trouble or ("the host is drained" if snapshot.drained else None)
            line = f"cannot start, since {cause}" if cause else "will start there as the host has room"
        else:
            cause = (share and share.trouble) or "the host has rebooted, or its runner has ended"
            line = f"will not start before `fleetctl wait {job.label}`, since {cause}"
        lines.append(f"{name}: {count(waiting, 'handed-off task')} {line}")
    return lines
