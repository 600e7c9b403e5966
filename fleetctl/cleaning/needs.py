"""Which stored revisions the jobs and the pools still need."""

import contextlib
from pathlib import Path

from msgspec import Struct

from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.plan.subjects import shared_part
from fleetctl.session.session import Session
from fleetctl.store import jobs
from fleetctl.store.tasks import THEN


class JobNeeds(Struct):
    trees: set[str | None] = set()
    labels: set[str] = set()
    """The jobs whose controllers' logs stay."""
    owners: set[str] = set()
    """The owners of the jobs that are under way, whose tasks' logs stay."""
    keys: set[str] = set()
    """The owners of the unfinished jobs, and the keys of their `then`s on the controller."""
    entries: list[jobs.JobEntry] = []
    """All of this inventory's jobs."""


def of_jobs(inventory: Path) -> JobNeeds:
    """Unfinished jobs and waiting requests keep their files, and so does every job of another inventory."""
    needs = JobNeeds()
    if not jobs.exists():
        return needs
    with contextlib.closing(jobs.JobStore(inventory)) as store:
        # A request's revision moves into its job's entry, so the requests are read first.
        needs.trees.update(request.revision.tree for request in store.all_requests() if request.revision)
        needs.entries, kept = store.jobs(), store.jobs(of_other_inventories=True)
        for entry in needs.entries:
            board = Board(store.tasks(entry))
            if board.state() != "done" or board.open or not board.tasks:
                kept.append(entry)
            if board.state() in UNDER_WAY:
                needs.owners.add(entry.owner)
        for entry in kept:
            runs = [task.local_run.key for task in store.tasks(entry, THEN, skip_damaged=True) if task.local_run]
            needs.keys.update([entry.owner, *runs])
    needs.labels.update(entry.label for entry in kept)
    needs.trees.update(revision.tree for entry in kept for revision in entry.revisions.values())
    return needs


def of_pool(session: Session, pool: str) -> set[str] | None:
    """The revisions that the inventory and the hosts name. It is None if a host that may name others was not read."""
    counted = {visit.host.name: visit.snapshot for visit in session.visits if visit.snapshot}
    definition = session.pools.get(pool)
    hosts = [host for host in session.listing.hosts if definition is None or definition.runs_on(host)]
    if session.listing.problems or pool in session.pool_files.unreadable or any(h.name not in counted for h in hosts):
        return None
    names = {session.pool_files.revisions.get(pool)}
    for snapshot in counted.values():
        names.update(worker.revision for worker in snapshot.workers if worker.pool == pool)
        if history := snapshot.pools.get(pool):
            names.update([*history.good, *history.verdicts, history.installed])
    return {shared_part(name) for name in names if name}
