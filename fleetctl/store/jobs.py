"""The job store, `jobs.sqlite`: jobs, their tasks, and each start, which is stored before it is made.

Nothing else knows which tasks are done. The names of these structs' fields are part of the stored format.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from fleetctl import files
from fleetctl.inventory.rows import Row
from fleetctl.report import Outputs, Problem
from fleetctl.store import sqlite

THEN = -1
"""The number of the task that runs after all the others."""

_VERSION_1 = """
CREATE TABLE IF NOT EXISTS jobs (owner TEXT PRIMARY KEY, inventory BLOB, body BLOB);
CREATE TABLE IF NOT EXISTS tasks (owner TEXT, number INTEGER, body BLOB, PRIMARY KEY (owner, number)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS requests (id INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT, body BLOB)
"""
# The bodies gain revisions, whose fields have defaults. The version keeps 0.1.0, which would drop them, from writing.
_VERSION_2 = "CREATE INDEX IF NOT EXISTS requests_by_owner ON requests (owner)"
MIGRATIONS = (_VERSION_1, _VERSION_2)


class Revision(Struct, frozen=True):
    """The part of a job that is frozen. Its other keys, such as `vram` and `retries`, are read at each `run`."""

    command: str
    workdir: str | None
    activate: str | None
    env: dict[str, str]
    strict: bool | None
    expect_rows: str | None
    expect_paths: tuple[str, ...]
    tree: str | None
    """The name of its files in the store of trees."""


class Attempt(Struct, kw_only=True, omit_defaults=True):
    """A start whose end we have not seen."""

    key: str
    host: str
    instance: str | None = None
    gpus: tuple[int, ...] = ()
    revision: str | None = None
    task_count: int | None = None
    values: Row | None = None
    """Those that it began with, if its task has others now."""
    stale: bool = False
    """For `then`: a task has begun to wait since it started, so its success counts for nothing."""
    timeout_s: float | None = None
    timed_out: bool = False
    """The controller stopped it at its timeout, because its keeper was gone."""
    confirmed: bool = False
    """The host has said that it started."""
    silent_since: float | None = None
    given_up: bool = False
    """The task may run elsewhere. If this copy finishes first, it still wins."""


class TaskEntry(Struct, kw_only=True, omit_defaults=True):
    number: int
    values: Row = {}
    state: str = "waiting"
    dropped: bool = False
    """Its row is no longer in the job. It keeps its number, in case the row comes back."""
    forced: bool = False
    """A person asked for it again, so it runs even if its outputs exist."""
    stale: bool = False
    """For `then`: a task has begun to wait since it started, so it must run again."""
    open: list[Attempt] = []
    attempts: int = 0
    failures: int = 0
    vanished: int = 0
    host: str | None = None
    gpus: tuple[int, ...] = ()
    exit_code: int | None = None
    reason: str | None = None
    revision: str | None = None
    """That of its last attempt, or of the one that succeeded."""
    notes: tuple[str, ...] = ()
    log_path: str | None = None
    log: tuple[str, ...] = ()
    outputs: Outputs | None = None
    leftovers: tuple[str, ...] = ()
    """The fingerprints of its outputs as its latest failed attempts left them, for those that wrote any."""
    columns: dict[str, list[str]] = {}
    """The distinct values in its `expect.rows` file, for {rows.COLUMN}."""


class JobEntry(Struct, kw_only=True):
    owner: str
    """Random. It marks this job's tasks on the hosts, and changes with --fresh."""
    name: str
    label: str
    params: dict[str, str]
    command: str
    split: int | None
    shards: int | None
    revision: str | None = None
    """The one that tasks start on. A job that release 0.1.0 stored has none until its next `run`."""
    revisions: dict[str, Revision] = {}
    """All that it has had, oldest first."""
    then: str | None = None
    """A digest of the `then` that the board's state belongs to."""
    former_owners: list[str] = []
    """Those of the runs that --fresh replaced. Their tasks are stopped wherever they are found."""
    altered_files: dict[str, str] = {}
    """By host, a note that tasks ran there with files that were not their revision's."""
    outputs_each: int | None = None
    """How many outputs each task has, if that is known without reading a file."""
    announced: str | None = None
    """The final state that was last notified."""
    waiting_for: list[str] = []
    stopped_by: Problem | None = None
    """Why its last controller could not go on."""
    refusal: Problem | None = None
    """Why its controller could not take up the last `retry`."""


class Request(Struct, frozen=True):
    """From `retry` or `cancel`, for whichever process controls the job."""

    cancel: bool = False
    numbers: tuple[int, ...] = ()
    lost: bool = False
    revision: Revision | None = None
    rows: list[Row] = []
    """The revision and the rows are the job as it stood when `retry` was given."""


_Body = TypeVar("_Body", JobEntry, TaskEntry, Request)


class JobStore:
    def __init__(self, inventory: Path, wait_s: float = sqlite.WAIT_S) -> None:
        self._path = files.state_folder() / "jobs.sqlite"
        self._inventory = os.fsencode(inventory.resolve())
        with sqlite.explained(self._path):
            self._database = sqlite.connect(self._path, MIGRATIONS, wait_s)
            # WAL would be faster, but it fails on the NFS homes of lab servers. This saves creating a file each time.
            self._database.execute("PRAGMA journal_mode = TRUNCATE")

    def wait_only_briefly(self) -> None:
        self._rows(f"PRAGMA busy_timeout = {sqlite.BRIEF_WAIT_S * 1000:.0f}")

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with sqlite.explained(self._path), sqlite.transaction(self._database):
            yield

    def _rows(self, query: str, *arguments: object) -> list[tuple[bytes, int]]:
        with sqlite.explained(self._path):
            return self._database.execute(query, arguments).fetchall()

    def _decode(self, body: bytes, kind: type[_Body], row: str, fix: str) -> _Body:
        try:
            return msgspec.json.decode(body, type=kind)
        except (msgspec.DecodeError, TypeError) as error:
            message = f"{row} is damaged in {self._path}: {error}"
            raise sqlite.StoreError("journal", message, f"restore the file from a backup, or {fix}") from None

    def jobs(self, of_other_inventories: bool = False) -> list[JobEntry]:
        sign = "!=" if of_other_inventories else "="
        rows = self._rows(f"SELECT body, rowid FROM jobs WHERE inventory {sign} ? ORDER BY rowid", self._inventory)
        fix = "forget that job with the SQL `DELETE FROM jobs WHERE rowid = {}`"
        return [self._decode(body, JobEntry, "the entry of a job", fix.format(rowid)) for body, rowid in rows]

    def tasks(self, job: JobEntry, number: int | None = None, skip_damaged: bool = False) -> list[TaskEntry]:
        which = "" if number is None else f"AND number = {number:d}"
        rows = self._rows(f"SELECT body, number FROM tasks WHERE owner = ? {which} ORDER BY number", job.owner)
        fix, tasks = f"begin again with `fleetctl run {job.label} --fresh`", []
        for body, found in rows:
            try:
                tasks.append(self._decode(body, TaskEntry, f"task {found} of {job.label}", fix))
            except sqlite.StoreError:
                if not skip_damaged:
                    raise
        return tasks

    def save(
        self, job: JobEntry, tasks: Iterable[TaskEntry], replacing: JobEntry | None = None, answered: int = 0
    ) -> None:
        """`answered` is the id of the last request that these changes carry out."""
        encode, database = msgspec.json.encode, self._database
        with self._writing():
            if replacing:
                for table in ("jobs", "tasks"):
                    database.execute(f"DELETE FROM {table} WHERE owner = ?", (replacing.owner,))
            earlier_keys = (self._unstored_key(job.label), replacing and replacing.owner)
            database.execute("UPDATE requests SET owner = ? WHERE owner IN (?, ?)", (job.owner, *earlier_keys))
            row = (job.owner, self._inventory, encode(job))
            database.execute(
                "INSERT INTO jobs VALUES (?, ?, ?) ON CONFLICT (owner) DO UPDATE SET body = excluded.body", row
            )
            database.executemany(
                "REPLACE INTO tasks VALUES (?, ?, ?)", ((job.owner, t.number, encode(t)) for t in tasks)
            )
            database.execute("DELETE FROM requests WHERE owner = ? AND id <= ?", (job.owner, answered))

    def _unstored_key(self, label: str) -> str:
        """Stands for the owner in the requests to a job whose first run has not been stored yet."""
        return f"{self._inventory.hex()} {label}"

    def _request_key(self, label: str) -> str:
        return next((job.owner for job in self.jobs() if job.label == label), self._unstored_key(label))

    def add_request(self, label: str, request: Request) -> int:
        """Returns its number. Numbers only ever rise."""
        with self._writing():
            row = (self._request_key(label), msgspec.json.encode(request))
            return self._database.execute("INSERT INTO requests VALUES (NULL, ?, ?)", row).lastrowid or 0

    def answer(self, number: int) -> None:
        with self._writing():
            self._database.execute("DELETE FROM requests WHERE id = ?", (number,))

    def is_answered(self, number: int) -> bool:
        return not self._rows("SELECT NULL, id FROM requests WHERE id = ?", number)

    def requests_for(self, label: str) -> dict[int, Request]:
        return self._requests(self._request_key(label))

    def requests(self, job: JobEntry) -> dict[int, Request]:
        return self._requests(job.owner)

    def all_requests(self) -> list[Request]:
        """Those for the jobs of every inventory."""
        return list(self._decoded_requests(self._rows("SELECT body, id FROM requests")).values())

    def _requests(self, key: str) -> dict[int, Request]:
        return self._decoded_requests(self._rows("SELECT body, id FROM requests WHERE owner = ? ORDER BY id", key))

    def _decoded_requests(self, rows: list[tuple[bytes, int]]) -> dict[int, Request]:
        fix = "drop it with the SQL `DELETE FROM requests WHERE id = {}`"
        return {number: self._decode(body, Request, "a request", fix.format(number)) for body, number in rows}


def exists() -> bool:
    return (files.state_folder() / "jobs.sqlite").exists()
