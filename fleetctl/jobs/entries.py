"""A job's entry in the job store: making it, finding it by name, and noticing that the job has changed."""

import os
from collections.abc import Mapping, Sequence

from fleetctl.errors import UsageError
from fleetctl.inventory.job import Job
from fleetctl.inventory.schema import Inventory
from fleetctl.jobs.board import Board
from fleetctl.jobs.resolved import ResolvedJob, job_named
from fleetctl.jobs.revisions import changed_keys
from fleetctl.store.jobs import JobEntry, JobStore
from fleetctl.store.tasks import THEN
from fleetctl.text import nearest, some


def new(resolved: ResolvedJob) -> JobEntry:
    job = resolved.job
    return JobEntry(
        owner=os.urandom(8).hex(),
        name=job.name,
        label=resolved.label,
        params=resolved.params,
        command=job.command,
        split=job.split,
        shards=job.shards,
        submission=resolved.submission,
        keys=resolved.keys,
    )


def labelled(store: JobStore, label: str) -> JobEntry | None:
    return next((entry for entry in store.named(label) if entry.label == label), None)


def matching(
    inventory: Inventory, store: JobStore, name: str, params: Mapping[str, str], arriving: Sequence[JobEntry] = ()
) -> list[JobEntry]:
    """The stored or `arriving` jobs with this name. It is no error to find none, if the inventory has such a job."""
    known = {entry.label: entry for entry in (*arriving, *store.named(name))}
    entries = [e for e in known.values() if name in (e.label, e.name) and params.items() <= e.params.items()]
    declared = [job.name for job in inventory.jobs]
    if not entries and name not in declared and any(entry.submission for entry in store.jobs()):
        near = nearest(name, [*declared, *(entry.label for entry in store.jobs())])
        raise UsageError(
            "no_match", f"there is no job {name}", f"did you mean {near}?" if near else "see `fleetctl jobs`"
        )
    if not entries:
        job_named(inventory, name)
    return entries


def one(
    inventory: Inventory, store: JobStore, name: str, params: Mapping[str, str], arriving: Sequence[JobEntry] = ()
) -> JobEntry | None:
    entries = matching(inventory, store, name, params, arriving)
    entries = [entry for entry in entries if entry.label == name and not params] or entries
    if len(entries) > 1:
        labels = some([entry.label for entry in entries])
        raise UsageError("usage", f"{name} has run with several parameters", f"name one: {labels}")
    return entries[0] if entries else None


def task_numbers(entry: JobEntry, board: Board, names: Sequence[str]) -> tuple[int, ...]:
    numbers = []
    for name in names:
        short = name.removeprefix(f"{entry.label}.")
        number = THEN if short == "then" else int(short) if short.isascii() and short.isdigit() else None
        if number is None or number not in board.tasks or board.tasks[number].dropped:
            raise UsageError("no_match", f"{entry.label} has no task {name}", f"see `fleetctl jobs {entry.label}`")
        numbers.append(number)
    return tuple(numbers)


def _begin_again(entry: JobEntry) -> str:
    return f"begin it again with `fleetctl run {entry.label} --fresh`"


def check_split(entry: JobEntry, job: Job) -> None:
    if job.split != entry.split or (job.shards != entry.shards and (job.shards or not job.split)):
        raise UsageError("job_changed", f"the split of {entry.label} has changed since it began", _begin_again(entry))


def check_resumable(entry: JobEntry, resolved: ResolvedJob, board: Board) -> None:
    check_split(entry, resolved.job)
    if keys := changed_keys(entry, resolved.job):
        fix = f"{_begin_again(entry)}, or change only the tasks that are not done with `fleetctl retry {entry.label}`"
        if board.state() == "done":
            fix = f"every task is done, so {_begin_again(entry)}, or only some with `fleetctl retry {entry.label} TASK`"
        changed = f"the {' and '.join(keys)} of {entry.label} {'has' if len(keys) == 1 else 'have'} changed"
        raise UsageError("job_changed", f"{changed} since it was frozen", fix)
    if entry.params != resolved.params:
        message = f"a default of {entry.name}'s `params` has changed since it began"
        raise UsageError("job_changed", message, "add --fresh")
