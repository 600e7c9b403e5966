"""A job of the inventory, with its parameters filled in: its rows, its tasks' values, and their launch specs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from fleetctl import files
from fleetctl.agent.messages import LaunchSpec
from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory.job import LAUNCH_PLACEHOLDERS, Job
from fleetctl.inventory.program import digest
from fleetctl.inventory.rows import SUFFIXES, Row, read_rows
from fleetctl.inventory.schema import Inventory
from fleetctl.inventory.template import Value, fill, placeholders
from fleetctl.model import Host, Snapshot
from fleetctl.plan import tasks
from fleetctl.plan.placement import Placement
from fleetctl.remote.launch_spec import program_spec, workdir_of
from fleetctl.store.jobs import THEN, JobEntry, TaskEntry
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


class ResolvedJob:
    def __init__(self, inventory: Inventory, name: str, given: Mapping[str, str], label: str | None = None) -> None:
        job = job_named(inventory, name)
        self.params = tasks.resolve_params(job, given)
        self.label = label or tasks.label_of(job, self.params)
        self.job = replace(job, constants={**self.params, "job": name})
        self._folder = inventory.path.parent

    @classmethod
    def of_entry(cls, inventory: Inventory, entry: JobEntry) -> "ResolvedJob":
        """The job of a stored entry. One that has left the inventory gets a stand-in, so that it can be cancelled."""
        try:
            return cls(inventory, entry.name, entry.params, entry.label)
        except UsageError:
            stand_in = Job(name=entry.name, command=entry.command, params=dict(entry.params))
            return cls(replace(inventory, jobs=(stand_in,)), entry.name, entry.params, entry.label)

    def check_values(self, listed: Sequence[TaskEntry]) -> None:
        """Refuse an edited command that uses a value which the stored tasks do not have."""
        for name in set(self.job.used_by_tasks()) - self.job.own_names():
            if any(name not in task.values for task in listed):
                raise UsageError(
                    "job_changed", f"the tasks of {self.label} have no {{{name}}}", "begin again with --fresh"
                )

    def rows(self) -> list[Row]:
        job = self.job
        if not isinstance(job.each, str):
            return tasks.product(job, job.each) if isinstance(job.each, dict) else list(job.each or [{}])
        path = Path(self._folder, os.path.expanduser(fill(job.each, job.constants)))
        wanted = [name for name in job.used_by_tasks() if name not in job.own_names()]
        if not (job.expect and job.expect.rows):
            wanted += job.listed_columns()
        try:
            if not path.name.lower().endswith(SUFFIXES):
                raise FleetError("rows", f"{path} is no .csv, .jsonl or .txt file", "give it one of those endings")
            rows = read_rows(files.read_text(path), str(path), list(dict.fromkeys(wanted)), tasks.MAX_TASKS)
        except FleetError as error:
            raise UsageError(error.code, error.message, error.fix) from None
        tasks.check_count(job, len(rows))
        if clash := next((name for name in job.used_by_tasks() if name in job.own_names() and name in rows[0]), None):
            message = f"{{{clash}}} is both a column of {path} and one of the job's own placeholders"
            raise UsageError("rows", message, "rename the column")
        # A task is known by the values that it uses, so a column of notes can change without making it another.
        used = {
            *wanted,
            *(name for text in (job.expect.templates if job.expect else ()) for name in placeholders(text)),
        }
        return [{name: value for name, value in row.items() if name in used} for row in rows] if wanted else rows

    def values(self, task: TaskEntry, task_count: int, host: str) -> dict[str, str]:
        numbers = {"task": str(task.number), "task_number": str(task.number + 1), "task_count": str(task_count)}
        own = {name: value for name, value in task.values.items() if name not in LAUNCH_PLACEHOLDERS}
        return {**own, **self.job.constants, **numbers, "host": host}

    def check_outputs_differ(self, listed: Sequence[TaskEntry]) -> None:
        """Refuse two tasks that expect the same path, since one task's file would be taken for the other's."""
        expect, owners = self.job.expect, dict[object, int]()
        if not expect or len(listed) < 2:
            return
        for task in listed:
            values = _Lenient(self.values(task, len(listed), "HOST"))
            for template in expect.templates:
                path = os.path.normpath(fill(template, values))
                by_rows = expect.rows and any(name not in values for name in placeholders(template))
                first = owners.setdefault((fill(expect.rows or "", values), path) if by_rows else path, task.number)
                if first != task.number:
                    names = " and ".join(task_name(self.label, number) for number in (first, task.number))
                    raise UsageError("same_output", f"{names} both expect {path}", "put {task} or a value in `expect`")

    def for_task(self, task: TaskEntry) -> Job:
        """The definition that a task runs. `then` has its own command and GPUs, in the job's folder and environment."""
        job = self.job
        if task.number != THEN or job.then is None:
            return job
        known = {*job.constants, *LAUNCH_PLACEHOLDERS, "task_count"}
        return replace(
            job,
            command=job.then.command,
            env={name: value for name, value in job.env.items() if known >= set(placeholders(value))},
            activate=job.activate if known >= set(placeholders(job.activate or "")) else None,
            gpu_count=job.then.gpu_count,
            gpus=job.gpus and job.gpus[: job.then.gpu_count],
            vram_mib=job.vram_mib if job.then.gpu_count and not job.group_gpus else None,
            group_gpus=False,
            per_gpu=1,
            log=None,
        )

    def claim_name(self, host: Host) -> str:
        """The name of the job's claim. It covers the folder, since two projects may both have a job `train`."""
        return f"{self.label}-{digest(workdir_of(self.job, host))[:8]}"

    def launch_spec(
        self,
        task: TaskEntry,
        key: str,
        owner: str,
        host: Host,
        snapshot: Snapshot,
        placement: Placement,
        values: Mapping[str, Value],
    ) -> LaunchSpec:
        job, title = self.for_task(task), task_name(self.label, task.number)
        spec = program_spec(job, title, host, snapshot, placement.gpus, {**values, "worker": title})
        for gpu, share in zip(spec["gpus"], placement.shares_mib, strict=False):
            gpu["vram_mib"] = share
        extra = {"title": title, "owner": owner, "claim": self.claim_name(host)}
        return spec | {"name": key, "pool": self.label, "timeout_s": job.timeout_s, "extra": extra}


class _Lenient(dict[str, str]):
    """Values that leave an unknown placeholder as it is."""

    def __missing__(self, name: str) -> str:
        return f"{{{name}}}"
