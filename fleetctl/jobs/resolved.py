"""A job with its parameters filled in: its rows, its tasks' values, and their launch specs."""

import array
import contextlib
import copy
import fnmatch
import glob
import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fleetctl import files
from fleetctl.agent.messages import LaunchSpec
from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory.job import RUN, Expect, Job, with_keys
from fleetctl.inventory.notes import notes_on_program
from fleetctl.inventory.program import digest
from fleetctl.inventory.ranges import is_range
from fleetctl.inventory.rows import SUFFIXES, Row, has_column, read_rows
from fleetctl.inventory.schema import Inventory
from fleetctl.inventory.template import LAUNCH_PLACEHOLDERS, Value, fields, fill, formatted, placeholders
from fleetctl.jobs.matching import FileColumns
from fleetctl.model import MAX_OCCUPANTS, Host, Snapshot
from fleetctl.plan import tasks
from fleetctl.plan.placement import Placement
from fleetctl.remote.launch_spec import program_spec, workdir_of
from fleetctl.store.jobs import JobEntry, Revision, Submission
from fleetctl.store.tasks import THEN, Attempt, TaskEntry
from fleetctl.text import nearest


def job_named(inventory: Inventory, name: str) -> Job:
    for job in inventory.jobs:
        if job.name == name:
            return job
    near, names = nearest(name, (job.name for job in inventory.jobs)), ", ".join(job.name for job in inventory.jobs)
    fix = f"did you mean {near}?" if near else f"it has {names}" if names else "add it under `jobs:`"
    raise UsageError("no_match", f"the inventory has no job {name}", fix)


def task_name(label: str, number: int) -> str:
    return f"{label}.{'then' if number == THEN else number}"


def part_name(task: str, rank: int | None) -> str:
    return task if rank is None else f"{task}.rank{rank}"


class ResolvedJob:
    def __init__(
        self,
        inventory: Inventory,
        name: str,
        given: Mapping[str, str],
        label: str | None = None,
        keys: Mapping[str, object] | None = None,
        submission: Submission | None = None,
        stored: Job | None = None,
    ) -> None:
        """`keys` are job keys from the command line. With a `submission`, the job is not one of the inventory's."""
        self.keys, self.submission = dict(keys or {}), submission
        if stored:
            job = stored
        elif submission:
            job = inventory.queue.job(name, self.keys, {"workdir": submission.workdir, "strict": "true"})
            job = replace(job, snapshot_of=None if "workdir" in self.keys else submission.folder)
        else:
            job = with_keys(job_named(inventory, name), self.keys)
        self.params = tasks.resolve_params(job, given)
        self.label = label or tasks.label_of(job, self.params)
        self.job = replace(job, constants={RUN: f"{{{RUN}}}", **self.params, "job": name})
        self._unfrozen_constants = self.job.constants
        self.folder = Path(submission.folder) if submission else inventory.path.parent
        """The folder on the controller that its relative paths start from."""

    @classmethod
    def present(cls, inventory: Inventory, entry: JobEntry) -> "ResolvedJob":
        """The job of a stored entry, as the inventory has it now."""
        return cls(inventory, entry.name, entry.params, entry.label, entry.keys, entry.submission)

    @classmethod
    def of_entry(cls, inventory: Inventory, entry: JobEntry) -> "ResolvedJob":
        """The job as it was put into the queue, or else as the inventory has it.

        One that has left the inventory gets a stand-in, so that it can be cancelled.
        """
        if entry.definition:
            with contextlib.suppress(msgspec.ValidationError):
                stored = msgspec.convert(entry.definition, Job)
                return cls(inventory, entry.name, entry.params, entry.label, entry.keys, entry.submission, stored)
        try:
            return cls.present(inventory, entry)
        except UsageError:
            stand_in = Job(name=entry.name, command=entry.command, params=dict(entry.params))
            return cls(replace(inventory, jobs=(stand_in,)), entry.name, entry.params, entry.label)

    def at(self, revision: Revision, entry: JobEntry) -> "ResolvedJob":
        """The same job, with a revision's frozen keys in place of the inventory's."""
        frozen, first = copy.copy(self), next(iter(entry.revisions), "")
        frozen.job = replace(
            self.job,
            command=revision.command,
            workdir=revision.workdir,
            activate=revision.activate,
            env=revision.env,
            strict=revision.strict,
            expect=Expect(rows=revision.expect_rows, paths=revision.expect_paths) if revision.expect_paths else None,
            constants={**self.job.constants, RUN: self.params.get(RUN, f"{self.label}-{first}")},
        )
        return frozen

    def _needed_columns(self) -> list[str]:
        return [name for name in self.job.used_by_tasks() if name not in {RUN, *self.job.own_names()}]

    @property
    def then_digest(self) -> str | None:
        then = self.job.then
        return digest(then.command, then.gpu_count) if then else None

    def check_values(self, rows: Sequence[Row]) -> None:
        """Refuse a command that uses a value which the rows do not have."""
        for name in self._needed_columns():
            if any(name not in row for row in rows):
                message = f"the tasks of {self.label} have no {{{name}}}"
                raise UsageError("job_changed", message, "begin again with --fresh")

    def _wanted_columns(self) -> list[str]:
        job = self.job
        return self._needed_columns() + ([] if job.expect and job.expect.rows else job.listed_columns())

    def rows(self, stored: Sequence[TaskEntry] = ()) -> Sequence[Row]:
        """The rows of `each`. Those of a file have all its columns. `stored` are the tasks of a job that goes on."""
        job = self.job
        if isinstance(job.each, str):
            rows = self._rows_of_file(job.each)
        elif isinstance(job.each, dict):
            rows = tasks.product(job, job.each, self._ranges_stored_as_text(stored))
        else:
            rows = job.each or [{}]
        self._check_formats(rows)
        return rows

    def range_texts(self) -> set[tuple[str, str]]:
        """The names and values in `each` that are read as ranges only when the job is run."""
        each = self.job.each if isinstance(self.job.each, dict) else {}
        return {(name, c) for name in each for c in each[name] if isinstance(c, str) and is_range(c, self.params)}

    def _ranges_stored_as_text(self, stored: Sequence[TaskEntry]) -> set[tuple[str, Value]]:
        """Release 0.1.0 took `0..20..5` as text. A job that it began keeps those tasks."""
        texts = self.range_texts()
        return {pair for task in (stored if texts else ()) for pair in task.values.items() if pair in texts}

    def notes(self, rows: Sequence[Row], stored: Sequence[TaskEntry]) -> list[str]:
        """Notes on what stays text, although something else may be meant."""
        return notes_on_program(self.job, rows[0]) + [
            f"{self.label} began with `{text}` as one value of {name}, not as a range, and keeps it until --fresh."
            for name, text in sorted(self._ranges_stored_as_text(stored))
        ]

    def _check_formats(self, rows: Sequence[Row]) -> None:
        for name, spec in dict.fromkeys((f.name, f.format) for f in self.job.optional_fields() if f.format):
            column = (row[name] for row in rows if name in row)
            for value in [self.params[name]] if name in self.params else column:
                if formatted(value, spec) is None:
                    kind = "number" if spec[-1] in "efg" else "whole number"
                    message = f"{{{name}:{spec}}} in {self.job.name} needs a {kind}, and one value is {value!r:.80}"
                    fix = f"write {{{name}}} for the value as it is, or {{{{{name}:{spec}}}}} for the text itself"
                    raise UsageError("usage", message, fix)

    def _rows_of_file(self, template: str) -> Sequence[Row]:
        job = self.job
        path = Path(files.under(self.folder, fill(template, job.constants)))
        try:
            if not path.name.lower().endswith(SUFFIXES):
                raise FleetError("rows", f"{path} is no .csv, .jsonl or .txt file", "give it one of those endings")
            rows = self._read_rows(files.read_text(path), str(path))
        except FleetError as error:
            raise UsageError(error.code, error.message, error.fix) from None
        tasks.check_count(job, len(rows))
        used = job.used_by_tasks(rows[0])
        if clash := next((name for name in used if name in job.own_names() and name in rows[0]), None):
            message = f"{{{clash}}} is both a column of {path} and one of the job's own placeholders"
            raise UsageError("rows", message, "rename the column")
        return rows

    def _read_rows(self, text: str, path: str) -> Sequence[Row]:
        job, wanted = self.job, list(dict.fromkeys(self._wanted_columns()))
        # {run} is the file's column of that name if it has one, and otherwise fleetctl's own placeholder.
        for name in job.used_by_tasks({field.name for field in job.optional_fields()}):
            if name not in {*wanted, *job.own_names()} and has_column(text, path, name, wanted):
                wanted.append(name)
        return read_rows(text, path, wanted, tasks.MAX_TASKS)

    def file_columns(self, rows: Sequence[Row]) -> FileColumns | None:
        """A task keeps only the columns that the job uses, so a column of notes can change without harm."""
        job, columns = self.job, rows[0].keys()
        if not isinstance(job.each, str):
            return None
        wanted = {*self._wanted_columns(), *(job.used_by_tasks(columns) & columns)}
        templates = job.expect.templates if job.expect else ()
        outputs = (name for text in templates for name in placeholders(text, columns))
        shards = ("start", "end") if job.split else (tasks.SHARD,) if job.shards else ()
        used = frozenset({*wanted, *outputs, *shards}) if wanted else None
        return FileColumns(used, frozenset(job.used_only_beside_the_work(columns)))

    def is_shared(self, template: str) -> bool:
        """Whether a template has one value for all the tasks on a host."""
        return {"host", "task_count", *self.job.constants} >= {
            field.name for field in fields(template) if not field.escaped
        }

    def values(self, task: TaskEntry, task_count: int, host: str) -> Row:
        numbers = {"task": str(task.number), "task_number": str(task.number + 1), "task_count": str(task_count)}
        own = {name: value for name, value in task.values.items() if name not in LAUNCH_PLACEHOLDERS}
        run = {RUN: own[RUN]} if RUN in own and RUN not in self.params else {}
        return {**own, **self.job.constants, **run, **numbers, "host": host}

    def _outputs(self, task: TaskEntry, task_count: int) -> list[tuple[object, str]]:
        """Each expected path, after a key that is equal for two tasks that would write the same files."""
        expect, values, found = (
            self.job.expect,
            _Lenient(self.values(task, task_count, "HOST")),
            list[tuple[object, str]](),
        )
        for template in expect.templates if expect else ():
            path = os.path.normpath(fill(template, values))
            rows = (
                expect and expect.rows
                if any(f.name not in values and not f.escaped for f in fields(template))
                else None
            )
            found.append(((fill(rows, values), path) if rows else path, path))
        return found

    def output_keys(self, task: TaskEntry, task_count: int) -> list[object]:
        return [key for key, _ in self._outputs(task, task_count)]

    def check_outputs_differ(self, listed: Sequence[TaskEntry]) -> None:
        """Refuse two tasks that expect the same path, since one task's file would be taken for the other's."""
        if not (expect := self.job.expect):
            return
        task_count = len(listed)
        # Hashes take a fraction of the paths' memory. Only the paths whose hash repeats are compared.
        hashes = array.array("q", (hash(key) for task in listed for key in self.output_keys(task, task_count)))
        repeated, owners = _repeated(hashes), dict[object, int]()
        for task in listed if repeated else ():
            for key, path in self._outputs(task, task_count):
                if hash(key) in repeated and (first := owners.setdefault(key, task.number)) != task.number:
                    names = " and ".join(task_name(self.label, number) for number in (first, task.number))
                    raise UsageError("same_output", f"{names} both expect {path}", "put {task} or a value in `expect`")
        for template in expect.templates:
            if "*" in template and not expect.rows:
                _check_globs_differ([self._glob(template, task, task_count) for task in listed])

    def _glob(self, template: str, task: TaskEntry, task_count: int) -> str:
        return fill(template, _Lenient(self.values(task, task_count, "HOST")), glob.escape)

    def for_task(self, task: TaskEntry) -> Job:
        """The definition that a task runs. `then` has its own command and GPUs, in the job's folder and environment."""
        job = self.job
        if task.number != THEN or job.then is None:
            return job
        known = {*job.constants, *LAUNCH_PLACEHOLDERS, "task_count"}
        own = {*job.own_names(), *job.written_columns}
        return replace(
            job,
            command=job.then.command,
            env={name: value for name, value in job.env.items() if known >= set(placeholders(value, own))},
            activate=job.activate if known >= set(placeholders(job.activate or "", own)) else None,
            gpu_count=job.then.gpu_count,
            gpus=job.gpus and job.gpus[: job.then.gpu_count],
            vram_mib=job.vram_mib if job.then.gpu_count and not job.group_gpus else None,
            group_gpus=False,
            per_gpu=1,
            per_host=None if job.then.gpu_count else MAX_OCCUPANTS,
            nodes=None,
            log=None,
        )

    def claim_name(self, host: Host) -> str:
        """The name of the job's claim. It covers the folder, since two projects may both have a job `train`."""
        # {run} stays unfilled, so that a controller that has not frozen the job arrives at the same name.
        workdir = workdir_of(replace(self.job, constants=self._unfrozen_constants), host)
        own_folder = [self.submission.workdir] if self.submission else []
        return f"{self.label}-{digest(workdir, *own_folder)[:8]}"

    def launch_spec(
        self,
        task: TaskEntry,
        attempt: Attempt,
        owner: str,
        host: Host,
        snapshot: Snapshot,
        placement: Placement,
        values: Mapping[str, Value],
    ) -> LaunchSpec:
        job, title = self.for_task(task), part_name(task_name(self.label, task.number), attempt.rank)
        spec = program_spec(job, title, host, snapshot, placement.gpus, {**values, "worker": title})
        for gpu, share in zip(spec["gpus"], placement.shares_mib, strict=False):
            gpu["vram_mib"] = share
        extra = {"title": title, "owner": owner, "claim": self.claim_name(host)}
        return spec | {"name": attempt.key, "pool": self.label, "timeout_s": job.timeout_s, "extra": extra}


def _repeated(hashes: Sequence[int]) -> set[int]:
    parts = [array.array("q") for _ in range(64)]
    for number in hashes:
        parts[number % len(parts)].append(number)
    return {one for part in parts for one, other in itertools.pairwise(sorted(part)) if one == other}


def _check_globs_differ(patterns: list[str]) -> None:
    """Refuse `out/1*` beside `out/10*`. Such globs are neighbours when sorted, from the front or from the back."""
    for direction in (1, -1):
        for index, pattern in enumerate(patterns):
            patterns[index] = pattern[::direction]
        patterns.sort()
        for pair in itertools.pairwise(patterns):
            for wide, narrow in itertools.permutations(pattern[::direction] for pattern in pair):
                alike = wide.count("/") == narrow.count("/") and all(piece in narrow for piece in wide.split("*"))
                if alike and fnmatch.fnmatchcase(narrow, wide):
                    message = f"one task expects {wide}, which also matches another's {narrow}"
                    raise UsageError("same_output", message, "put a / or another character between the value and the *")


class _Lenient(dict[str, Value]):
    """Values that leave an unknown placeholder as it is."""

    def __missing__(self, name: str) -> str:
        return f"{{{name}}}"
