"""Freezing a job, and telling how the inventory and the files have moved on from what was frozen."""

import contextlib
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import astuple

from fleetctl.errors import FleetError
from fleetctl.inventory.job import Job
from fleetctl.inventory.program import digest
from fleetctl.inventory.rows import Row
from fleetctl.jobs.board import Board
from fleetctl.model import LocalFile
from fleetctl.session.session import Session
from fleetctl.store import trees
from fleetctl.store.jobs import JobEntry, Revision
from fleetctl.text import count, encodable, some

_KEYS = ("command", "workdir", "activate", "env", "strict", "expect", "expect")
"""The inventory's key for each field of a Revision, in order."""


def _describe(job: Job, tree: str | None) -> Revision:
    rows, paths = (job.expect.rows, job.expect.templates) if job.expect else (None, ())
    return Revision(job.command, job.workdir, job.activate, job.env, job.strict, rows, paths, tree)


def freeze(session: Session, job: Job) -> Revision:
    """The job as it stands now. Its files are copied into the state folder, except in a dry run."""
    files = session.read_files(job)
    if not files:
        return _describe(job, None)
    session.trees_in_use.add(name := trees.name_of(files))
    return _describe(job, name if session.dry_run else trees.freeze(files))


def files_to_go_on_with(session: Session, job: Job, label: str, revision: Revision) -> list[LocalFile]:
    """`clean` removes a finished job's files. If the job gets more to do, they are frozen again if still the same."""
    session.trees_in_use.add(revision.tree)
    if not revision.tree or trees.exists(revision.tree):
        return frozen_files(label, revision)
    with contextlib.suppress(FleetError):
        if trees.name_of(files := session.read_files(job)) == revision.tree:
            return files if session.dry_run else trees.load(trees.freeze(files))
    message = f"the files that {label} was frozen with have changed here, and their copy is gone, as after `clean`"
    fix = f"put them back as they were, or go on with the files as they are now: `fleetctl retry {label}`"
    raise FleetError("revision", message, fix)


def adopt(entry: JobEntry, revision: Revision, rows: Sequence[Row]) -> None:
    """Make this the revision that tasks start on. One that differs from an earlier one only in its rows is that one."""
    known = (name for name, other in entry.revisions.items() if other == revision)
    entry.revision = next(known, None) or digest(astuple(revision), entry.split, rows)[:10]
    entry.revisions[entry.revision] = revision
    entry.command = revision.command


def changed_keys(entry: JobEntry, job: Job) -> list[str]:
    """The frozen keys that the inventory now has other values for. Release 0.1.0 stored only the command."""
    if entry.revision is None:
        return ["command"] * (job.command != entry.command)
    pairs = zip(_KEYS, astuple(entry.revisions[entry.revision]), astuple(_describe(job, None)), strict=False)
    return list(dict.fromkeys(key for key, frozen, present in pairs if frozen != present))


def frozen_files(label: str, revision: Revision) -> list[LocalFile]:
    try:
        return trees.load(revision.tree) if revision.tree else []
    except FleetError as error:
        if error.code != "revision":
            raise
        fix = f"{error.fix}, or go on with the files as they are now: `fleetctl retry {label}`"
        raise FleetError(error.code, error.message, fix) from None


def changed_files(session: Session, job: Job, frozen: Sequence[LocalFile]) -> str | None:
    """Words for how the job's files now differ from the frozen ones, if they do."""
    try:
        present = session.read_files(job, quietly=True)
    except FleetError as error:
        return error.message
    different = {(f.name, f.digest, f.executable) for f in frozen} ^ {(f.name, f.digest, f.executable) for f in present}
    return some(sorted({encodable(name) for name, _, _ in different})) if different else None


def note_on_mixed_revisions(entry: JobEntry, board: Board) -> list[str]:
    """A note if some results come from another revision than the one that the job now has."""
    started = Counter(task.revision for task in board.touched() if task.revision and task.state in ("done", "running"))
    if started.keys() <= {entry.revision}:
        return []
    parts = ", ".join(f"{count(number, 'task')} on {name}" for name, number in started.most_common())
    how = "different revisions" if len(started) > 1 else "an earlier revision"
    return [f"The tasks of {entry.label} ran on {how}: {parts}. The job is now at {entry.revision}."]
