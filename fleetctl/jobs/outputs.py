"""Checking whether tasks' expected outputs are on a host."""

import glob
import re
from collections.abc import Sequence

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.inventory.expansion import fill_path
from fleetctl.inventory.job import RUN
from fleetctl.inventory.rows import Row, has_column, read_rows
from fleetctl.inventory.template import Value, fields
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.lazy import batches
from fleetctl.model import Host
from fleetctl.plan.tasks import MAX_TASKS
from fleetctl.remote.client import AgentClient
from fleetctl.remote.launch_spec import workdir_of
from fleetctl.report import Outputs
from fleetctl.store.jobs import TaskEntry
from fleetctl.transport.channel import Refused

MAX_MISSING_KEPT = 1000
_PATHS_PER_REQUEST = 5000
_WILDCARD = re.compile(r"[*?[]")
Columns = dict[str, list[str]]


class BadRows(FleetError):
    """The file of `expect.rows` is missing or malformed. This is the job's fault, and not the host's."""


def distinct(rows: Sequence[Row], columns: Sequence[str]) -> Columns:
    found = {column: dict.fromkeys(row[column] for row in rows if column in row) for column in columns}
    return {column: [word for value in values for word in _words(value)] for column, values in found.items()}


def _words(value: Value) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def _merged(row: Row, values: Row, users_own: set[str]) -> Row:
    """The task's values win over the row's, but a column called `run` wins over fleetctl's own {run}."""
    return row | values | ({RUN: row[RUN]} if RUN in row and RUN not in users_own else {})


class OutputChecker:
    """One check of one host. Each file of rows is read once."""

    def __init__(self, resolved: ResolvedJob, task_count: int, host: Host, agent: AgentClient) -> None:
        self._resolved = resolved
        self._task_count = task_count
        self._host = host
        self._agent = agent
        self._workdir = workdir_of(resolved.job, host)
        self._files: dict[str, Sequence[Row] | None] = {}

    async def rows(self, task: TaskEntry, required: bool) -> Sequence[Row] | None:
        """The rows that name the task's outputs. Raises BadRows if they are malformed."""
        job, values = self._resolved.job, self._resolved.values(task, self._task_count, self._host.name)
        if not job.expect or not job.expect.rows:
            return [{}]
        path = fill_path(job.expect.rows, values)
        if path not in self._files:
            data = await self._fetch(path)
            try:
                self._files[path] = None if data is None else self._read(files.decode(data, path), path, values)
            except FleetError as error:
                raise BadRows("rows", error.message, error.fix) from None
        if required and self._files[path] is None:
            raise BadRows("rows", f"there is no {path}, which is to name the outputs", "check `expect` and `workdir`")
        return self._files[path]

    def _read(self, text: str, path: str, values: Row) -> Sequence[Row]:
        job = self._resolved.job
        assert job.expect
        used = [f for template in job.expect.templates for f in fields(template) if f.name not in values]
        wanted = [*(f.name for f in used if f.certain and not f.escaped), *job.listed_columns()]
        wanted += [f.name for f in used if not f.certain and not f.escaped and has_column(text, path, f.name, wanted)]
        return read_rows(text, path, list(dict.fromkeys(wanted)), MAX_TASKS)

    async def _fetch(self, path: str) -> bytes | None:
        try:
            return await self._agent.read_rows(self._workdir, path)
        except Refused as error:
            raise BadRows("rows", error.message, error.fix) from None

    async def check(self, tasks: Sequence[TaskEntry], required: bool = True) -> list[tuple[Outputs, Columns] | None]:
        """Each task's outputs and columns, or None for a task whose file of rows is not there."""
        job = self._resolved.job
        assert job.expect
        expected: list[tuple[list[str], Columns] | None] = []
        globs: dict[str, str] = {}
        for task in tasks:
            rows, values = (
                await self.rows(task, required),
                self._resolved.values(task, self._task_count, self._host.name),
            )
            paths = []
            for row in rows or ():
                merged = _merged(row, values, {*task.values, *self._resolved.params})
                for template in job.expect.templates:
                    paths.append(fill_path(template, merged))
                    if _WILDCARD.search(template):
                        globs[paths[-1]] = fill_path(template, merged, glob.escape)
            columns = distinct(rows or (), job.listed_columns()) if job.expect.rows else {}
            expected.append((list(dict.fromkeys(paths)), columns) if rows else None)
        everything, absent = [path for entry in expected if entry for path in entry[0]], set[str]()
        for batch in batches(everything, _PATHS_PER_REQUEST):
            absent |= await self._agent.find_missing(self._workdir, batch, {p: globs[p] for p in batch if p in globs})

        def result(paths: list[str], columns: Columns) -> tuple[Outputs, Columns]:
            missing = [path for path in paths if path in absent]
            return Outputs(len(paths), len(paths) - len(missing), tuple(missing[:MAX_MISSING_KEPT])), columns

        return [entry and result(*entry) for entry in expected]
