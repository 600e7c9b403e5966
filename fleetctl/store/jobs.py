"""The job store, `jobs.sqlite`: jobs, their tasks, and each start, which is stored before it is made.

Nothing else knows which tasks are done. The names of these structs' fields are part of the stored format.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from fleetctl import files
from fleetctl.inventory.job import Needs
from fleetctl.inventory.rows import Row
from fleetctl.report import Problem
from fleetctl.store import sqlite
from fleetctl.store.tasks import Attempt, TaskEntry

_VERSION_1 = """
CREATE TABLE IF NOT EXISTS jobs (owner TEXT PRIMARY KEY, inventory BLOB, body BLOB);
CREATE TABLE IF NOT EXISTS tasks (owner TEXT, number INTEGER, body BLOB, PRIMARY KEY (owner, number)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS requests (id INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT, body BLOB)
"""
# The bodies gain revisions, whose fields have defaults. The version keeps 0.1.0, which would drop them, from writing.
_VERSION_2 = "CREATE INDEX IF NOT EXISTS requests_by_owner ON requests (owner)"
_HAS_ATTEMPTS = """instr(CAST(body AS TEXT), '"open":[{') > 0"""
_VERSION_3 = f"""
CREATE TABLE IF NOT EXISTS queue (owner TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS tasks_with_attempts ON tasks (owner) WHERE {_HAS_ATTEMPTS}
"""
MIGRATIONS = (_VERSION_1, _VERSION_2, _VERSION_3)
_TEXT = "CAST(body AS TEXT)"
_LISTED = "(SELECT value FROM json_each(?))"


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


class Submission(Struct, frozen=True):
    """Where a submitted job came from."""

    folder: str
    """The folder on the controller in which `submit` was given."""
    workdir: str
    """Its own folder on the hosts, unless its keys or the queue's defaults name another."""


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
    submission: Submission | None = None
    keys: dict[str, Any] = {}
    """The job keys that were given on the command line. A submitted job has only these, and the queue's defaults."""
    priority: int = 0
    queued_at: float = 0.0
    needs: Needs = Needs()
    after: list[str] = []
    """The jobs that it still waits for."""
    spared: list[tuple[str, int, float]] = []
    """The host and the index of each GPU that `cancel --requeue` has freed for someone else, and until when."""
    sparing: dict[str, float] = {}
    """By attempt that is being stopped, for how long after its end its GPUs are left free."""
    setup_round: int = 0
    """It goes up with each `run` and `retry`. A setup that has failed on a host runs again only in a later round."""
    handed_off: bool = False
    """Hosts may have shares of its tasks, and no controller has served it since."""
    fresh: bool = False
    """It went into the queue from `run --fresh`, so an earlier run's claims do not count against it."""
    definition: dict[str, Any] | None = None
    """The fields of its `Job` that differ from the defaults, as they were when it was put into the queue."""
    after_folder: str | None = None
    """The `workdir` of the job that it comes after."""
    missing_secret: Problem | None = None
    """The background scheduler cannot read a secret that its next task needs."""
    unawaited: bool = False
    """It has been in the queue, and no `wait` has reported its end."""
    cancelled: bool = False
    """A `cancel` stands. Its tasks on silent hosts are still `lost`, so its board need not show that."""
    cancelled_because: str | None = None
    """What became of the job that it was to come after."""
    problems: list[Problem] = []
    """What kept hosts from taking its tasks, when it ended."""

    @property
    def rank(self) -> tuple[int, float]:
        """Lower goes first."""
        return -self.priority, self.queued_at


class Request(Struct, frozen=True):
    """From `retry` or `cancel`, for whichever process controls the job."""

    cancel: bool = False
    numbers: tuple[int, ...] = ()
    lost: bool = False
    revision: Revision | None = None
    rows: list[Row] = []
    """The revision and the rows are the job as it stood when `retry` was given."""
    stop_as: str | None = None
    """Stop the tasks with these `numbers`, and leave them in this state."""
    spare_s: float = 0.0


_Body = TypeVar("_Body", JobEntry, TaskEntry, Request)


class JobStore:
    def __init__(self, inventory: Path, wait_s: float = sqlite.WAIT_S) -> None:
        self._path = files.state_folder() / "jobs.sqlite"
        self._inventory = os.fsencode(inventory.resolve())
        with sqlite.explained(self._path):
            self._database = sqlite.connect(self._path, MIGRATIONS, wait_s)
            # WAL would be faster, but it fails on the NFS homes of lab servers. This saves creating a file each time.
            self._database.execute("PRAGMA journal_mode = TRUNCATE")

    def wait_only_briefly(self, briefly: bool = True) -> None:
        self._rows(f"PRAGMA busy_timeout = {(sqlite.BRIEF_WAIT_S if briefly else sqlite.WAIT_S) * 1000:.0f}")

    def close(self) -> None:
        self._database.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with sqlite.explained(self._path), sqlite.transaction(self._database):
            yield

    def _rows(self, query: str, *arguments: object) -> list[Any]:
        with sqlite.explained(self._path):
            return self._database.execute(query, arguments).fetchall()

    def _decode(self, body: bytes, kind: type[_Body], row: str, fix: str) -> _Body:
        try:
            return msgspec.json.decode(body, type=kind)
        except (msgspec.DecodeError, TypeError) as error:
            message = f"{row} is damaged in {self._path}: {error}"
            raise sqlite.StoreError("journal", message, f"restore the file from a backup, or {fix}") from None

    def jobs(self, of_other_inventories: bool = False) -> list[JobEntry]:
        return self._jobs(f"inventory {'!=' if of_other_inventories else '='} ?")

    def named(self, name: str) -> list[JobEntry]:
        """The jobs with this name or label. A damaged entry may be one of them, so it is an error."""
        names = (f"COALESCE(json_extract({_TEXT}, '$.{key}'), ?2)" for key in ("label", "name"))
        return self._jobs(
            f"inventory = ?1 AND CASE WHEN json_valid({_TEXT}) THEN ?2 IN ({', '.join(names)}) ELSE 1 END", name
        )

    def queued_jobs(self) -> list[JobEntry]:
        return self._jobs("inventory = ? AND owner IN queue")

    def queued_job(self, owner: str) -> JobEntry | None:
        return next(iter(self._jobs("inventory = ? AND owner = ? AND owner IN queue", owner)), None)

    def _jobs(self, condition: str, *arguments: object) -> list[JobEntry]:
        query = f"SELECT body, rowid FROM jobs WHERE {condition} ORDER BY rowid"
        rows = self._rows(query, self._inventory, *arguments)
        fix = "forget that job with the SQL `DELETE FROM jobs WHERE rowid = {}`"
        return [self._decode(body, JobEntry, "the entry of a job", fix.format(rowid)) for body, rowid in rows]

    def tasks(self, job: JobEntry, number: int | None = None, skip_damaged: bool = False) -> list[TaskEntry]:
        which = "" if number is None else f"AND number = {number:d}"
        rows = self._rows(f"SELECT body, number FROM tasks WHERE owner = ? {which} ORDER BY number", job.owner)
        return self._decoded_tasks(job, rows, skip_damaged)

    def tasks_of_each(self, jobs: Sequence[JobEntry]) -> list[list[TaskEntry]]:
        rows: dict[str, list[tuple[bytes, int]]] = {job.owner: [] for job in jobs}
        query = f"SELECT owner, body, number FROM tasks WHERE owner IN {_LISTED} ORDER BY owner, number"
        for owner, body, number in self._rows(query, _as_list(jobs)):
            rows[owner].append((body, number))
        return [self._decoded_tasks(job, rows[job.owner], skip_damaged=False) for job in jobs]

    def counts(self, jobs: Sequence[JobEntry]) -> dict[str, dict[str, int]]:
        """By owner, the number of tasks in each state, without `then`. It is much faster than reading the tasks."""
        counted = f"number >= 0 AND json_valid({_TEXT}) AND NOT COALESCE(json_extract({_TEXT}, '$.dropped'), 0)"
        state = f"COALESCE(json_extract({_TEXT}, '$.state'), 'waiting')"
        query = f"SELECT owner, {state}, COUNT(*) FROM tasks WHERE owner IN {_LISTED} AND {counted} GROUP BY 1, 2"
        counts: dict[str, dict[str, int]] = {job.owner: {} for job in jobs}
        for owner, name, number in self._rows(query, _as_list(jobs)):
            counts[owner][name] = number
        return counts

    def _decoded_tasks(self, job: JobEntry, rows: list[tuple[bytes, int]], skip_damaged: bool) -> list[TaskEntry]:
        fix, tasks = f"begin again with `fleetctl run {job.label} --fresh`", []
        for body, found in rows:
            try:
                tasks.append(self._decode(body, TaskEntry, f"task {found} of {job.label}", fix))
            except sqlite.StoreError:
                if not skip_damaged:
                    raise
        return tasks

    def save(
        self,
        job: JobEntry,
        tasks: Iterable[TaskEntry],
        replacing: JobEntry | None = None,
        answered: int = 0,
        enqueue: bool = False,
        dequeue: bool = False,
    ) -> None:
        """`answered` is the id of the last request that these changes carry out."""
        encode, database = msgspec.json.encode, self._database
        with self._writing():
            if replacing:
                for table in ("jobs", "tasks", "queue"):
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
            if enqueue:
                database.execute("REPLACE INTO queue VALUES (?)", (job.owner,))
            elif dequeue:
                database.execute("DELETE FROM queue WHERE owner = ?", (job.owner,))

    def forget(self, job: JobEntry) -> None:
        with self._writing():
            for table in ("jobs", "tasks", "requests", "queue"):
                self._database.execute(f"DELETE FROM {table} WHERE owner = ?", (job.owner,))

    def change_mark(self) -> object:
        """It changes whenever another connection has written."""
        return self._rows("PRAGMA data_version")[0][0]

    def set_queued(self, job: JobEntry, queued: bool) -> None:
        """The background scheduler serves the jobs that are queued."""
        change = "REPLACE INTO queue SELECT owner FROM jobs" if queued else "DELETE FROM queue"
        with self._writing():
            self._database.execute(f"{change} WHERE owner = ?", (job.owner,))

    def queued(self) -> set[str]:
        """The owners of the queued jobs."""
        query = "SELECT owner, 0 FROM queue JOIN jobs USING (owner) WHERE inventory = ?"
        return {str(owner) for owner, _ in self._rows(query, self._inventory)}

    def open_attempts(self) -> list[tuple[str, Attempt]]:
        """The attempts of all this inventory's jobs whose end has not been seen, each after its job's owner."""
        ours = "owner IN (SELECT owner FROM jobs WHERE inventory = ?)"
        query = f"SELECT body, owner FROM tasks INDEXED BY tasks_with_attempts WHERE {_HAS_ATTEMPTS} AND {ours}"
        found = []
        for body, owner in self._rows(query, self._inventory):
            # A damaged row is reported to whoever reads its own job.
            with contextlib.suppress(msgspec.DecodeError):
                found += [(str(owner), attempt) for attempt in msgspec.json.decode(body, type=TaskEntry).open]
        return found

    def _unstored_key(self, label: str) -> str:
        """Stands for the owner in the requests to a job whose first run has not been stored yet."""
        return f"{self._inventory.hex()} {label}"

    def _request_key(self, label: str) -> str:
        return next((job.owner for job in self.named(label) if job.label == label), self._unstored_key(label))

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


def _as_list(jobs: Sequence[JobEntry]) -> str:
    return msgspec.json.encode([job.owner for job in jobs]).decode()


def exists() -> bool:
    return (files.state_folder() / "jobs.sqlite").exists()
