"""Checking whether tasks' expected outputs are on a host."""

import glob
import re
from collections.abc import Callable, Container, Iterator, Sequence

from msgspec import Struct

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.inventory.expansion import fill_path
from fleetctl.inventory.job import RUN
from fleetctl.inventory.program import digest
from fleetctl.inventory.rows import Row, has_column, read_rows
from fleetctl.inventory.template import Value, fields
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.lazy import batches
from fleetctl.model import Host
from fleetctl.plan.tasks import MAX_TASKS
from fleetctl.remote.client import AgentClient
from fleetctl.remote.launch_spec import workdir_of
from fleetctl.report import Outputs
from fleetctl.store.tasks import TaskEntry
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


def _places(template: str, values: Row, escape: Callable[[str], str] = str) -> list[str]:
    """Where to look for a path. A value's leading `~` is text, as it is in the command.

    The home is looked at too, because many programs expand that `~` themselves.
    """
    path = fill_path(template, values, escape)
    return [f"./{path}", path] if path.startswith("~") and template.startswith("{") else [path]


class _Expected(Struct, frozen=True):
    places: dict[str, list[str]]
    """For each of a task's paths, where it may be."""
    globs: dict[str, str]
    columns: Columns

    def outputs(self, present: Container[str]) -> Outputs:
        missing = [path for path, places in self.places.items() if not any(place in present for place in places)]
        return Outputs(len(self.places), len(self.places) - len(missing), tuple(missing[:MAX_MISSING_KEPT]))


def _requests(expected: Sequence[_Expected]) -> Iterator[tuple[list[str], dict[str, str]]]:
    globs = {place: pattern for entry in expected for place, pattern in entry.globs.items()}
    everything = (place for entry in expected for places in entry.places.values() for place in places)
    for batch in batches(everything, _PATHS_PER_REQUEST):
        yield batch, {place: globs[place] for place in batch if place in globs}


class DatedOutputs(Struct, frozen=True):
    outputs: Outputs
    columns: Columns
    changed_ns: dict[str, int]
    """For each output that is there, when it last changed."""

    @property
    def fingerprint(self) -> str:
        """It stays the same for as long as nothing touches the outputs."""
        return digest(sorted(self.changed_ns.items()))

    def older_than(self, moment: float | None) -> list[str]:
        """The outputs that have not changed since a moment on the host's clock."""

        def is_older(changed_ns: int) -> bool:
            # Files are dated by a clock that lags by a tick, and some file systems keep only whole seconds.
            slack_s = 0.02 if changed_ns % 10**9 else 2
            return moment is not None and changed_ns < (moment - slack_s) * 1e9

        return [path for path, changed_ns in self.changed_ns.items() if is_older(changed_ns)]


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
            data = await self._fetch(_places(job.expect.rows, values))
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

    async def _fetch(self, places: list[str]) -> bytes | None:
        try:
            for place in places:
                if (data := await self._agent.read_rows(self._workdir, place)) is not None:
                    return data
            return None
        except Refused as error:
            raise BadRows("rows", error.message, error.fix) from None

    async def _expected(self, task: TaskEntry, required: bool) -> _Expected | None:
        job, rows = self._resolved.job, await self.rows(task, required)
        assert job.expect
        if not rows:
            return None
        values = self._resolved.values(task, self._task_count, self._host.name)
        expected = _Expected({}, {}, distinct(rows, job.listed_columns()) if job.expect.rows else {})
        for row in rows:
            merged = _merged(row, values, {*task.values, *self._resolved.params})
            for template in job.expect.templates:
                places = expected.places[fill_path(template, merged)] = _places(template, merged)
                if _WILDCARD.search(template):
                    expected.globs.update(zip(places, _places(template, merged, glob.escape), strict=True))
        return expected

    async def check(self, tasks: Sequence[TaskEntry], required: bool = True) -> list[tuple[Outputs, Columns] | None]:
        """Each task's outputs and columns, or None for a task whose file of rows is not there."""
        expected, present = [await self._expected(task, required) for task in tasks], set[str]()
        for batch, globs in _requests(list(filter(None, expected))):
            present |= set(batch) - await self._agent.find_missing(self._workdir, batch, globs)
        return [(entry.outputs(present), entry.columns) if entry else None for entry in expected]

    async def examine(self, task: TaskEntry) -> DatedOutputs:
        """One task's outputs, with the times at which they changed. Raises BadRows if its rows are not there."""
        expected, dates = await self._expected(task, required=True), dict[str, int]()
        assert expected
        for batch, globs in _requests([expected]):
            dates |= await self._agent.date_outputs(self._workdir, batch, globs)
        found = {path: [dates[p] for p in places if p in dates] for path, places in expected.places.items()}
        latest = {path: max(times) for path, times in found.items() if times}
        return DatedOutputs(expected.outputs(dates), expected.columns, latest)
