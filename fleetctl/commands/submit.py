"""`submit`: freezing the current folder, and queueing a command that is to run in it."""

import itertools
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory.hosts import safe_name
from fleetctl.inventory.job import BUILT_IN, NODE_PLACEHOLDERS, RUN
from fleetctl.inventory.notes import notes_on_exclusions
from fleetctl.inventory.template import fields
from fleetctl.jobs import entries, preview, reporting, revisions, waiting
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import Board
from fleetctl.jobs.control import JobControl
from fleetctl.jobs.places import places_in_the_queue
from fleetctl.jobs.progress import Hooks
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.jobs.scheduler import Scheduler
from fleetctl.plan import tasks
from fleetctl.remote.command_line import read_command
from fleetctl.report import JobsReport
from fleetctl.session.controller import Controller
from fleetctl.store.jobs import Submission
from fleetctl.text import encodable, nearest, some

JOBS_FOLDER = "~/fleetctl-jobs"
_MAX_NAME = 60


async def submit(
    controller: Controller,
    command: Sequence[str],
    name: str | None,
    given: Mapping[str, object],
    folder: Path,
    dry_run: bool,
    hooks: Hooks,
) -> JobsReport:
    """One word as `command` is a line for the shell. `given` are the job's other keys, as an inventory has them."""
    script = command[0] if len(command) == 1 else shlex.join(command)
    if not script.strip():
        raise UsageError(
            "usage", "there is no command to submit", "write it after --: `fleetctl submit -- python train.py`"
        )
    if encodable(text := json.dumps([script, name, given, str(folder)], ensure_ascii=False)) != text:
        raise UsageError("usage", "the command, an option or the folder's name is not valid UTF-8", "write it in UTF-8")
    async with JobControl(controller, dry_run) as control:
        label = await _take_a_name(controller, control, name, script)
        keys = {**given, "command": _with_other_braces_as_text(script, given)}
        submission = Submission(str(folder), f"{JOBS_FOLDER}/{label}-{os.urandom(3).hex()}")
        resolved = ResolvedJob(controller.inventory, label, {}, label, keys, submission)
        scheduler = await control.scheduler()
        scheduler.dependencies.check(label, resolved.job.after)
        job, rows = ActiveJob(resolved, entries.new(resolved), Board([])), resolved.rows()
        job.hooks = hooks
        tasks.check_count(resolved.job, len(rows))
        job.update_rows(resolved, rows)
        resolved.check_outputs_differ(job.board.view())
        hosts = scheduler.session.listing.hosts
        for note in (*resolved.notes(rows, ()), *_unused_values(resolved), *notes_on_exclusions(resolved.job, hosts)):
            job.note(note)
        revisions.adopt(job.entry, revisions.freeze(scheduler.session, resolved.job), rows)
        job.set_definition(resolved)
        await _refuse_if_impossible(scheduler, job, everyone=dry_run)
        report = await control.enqueue(job)
        if dry_run:
            return report
        place = places_in_the_queue(control.store, controller.inventory.path).get(job.entry.owner)
        waiting_for = (waiting.comes_after(job.entry),) if job.entry.after else ()
        return replace(report, jobs=(replace(report.jobs[0], place=place, waiting_for=waiting_for),))


def _mapping(value: object) -> Mapping[str, object]:
    return value if isinstance(value, Mapping) else {}


async def _take_a_name(controller: Controller, control: JobControl, name: str | None, script: str) -> str:
    """The job's lock is taken first, so two submissions at one moment cannot get the same name."""
    inventory = controller.inventory
    declared = {program.name for program in (*inventory.jobs, *inventory.pools)}

    def is_stored(label: str) -> bool:
        return bool(control.store.named(label))

    if name is None:
        stem, used = _stem(script), {entry.label for entry in control.store.jobs()}
        numbers = (re.fullmatch(rf"{re.escape(stem)}-([0-9]{{1,9}})", label) for label in used)
        for number in itertools.count(max((int(match[1]) for match in numbers if match), default=0) + 1):
            label = f"{stem}-{number}"
            if label not in declared and await control.lock(label, give_up=lambda: True) and not is_stored(label):
                return label
    assert name is not None
    if not name or safe_name(name) != name or len(name) > _MAX_NAME or re.search(r"\.([0-9]+|then)$", name):
        rule = f"up to {_MAX_NAME} letters, digits and ._-, and it cannot end as a task's name does, such as .3"
        raise UsageError("usage", f"{name[:80]!r} cannot be a job's name", f"a name has {rule}")
    if name in declared:
        raise UsageError("name_taken", f"the inventory has a job or a pool called {name}", "choose another --name")
    deadline = controller.clock.monotonic() + 0.5
    if (
        is_stored(name)
        or not await control.lock(name, lambda: controller.clock.monotonic() >= deadline)
        or is_stored(name)
    ):
        fix = f"choose another --name, or drop that job once it has ended: `fleetctl jobs --forget {name}`"
        raise UsageError("name_taken", f"there is a job called {name} already", fix)
    return name


def _stem(script: str) -> str:
    runs = read_command(script)
    program = Path(runs.script).stem if runs.script else runs.module or Path(script.split()[0]).name
    return safe_name(program.replace(".", "-"))[:40] or "job"


def _with_other_braces_as_text(script: str, given: Mapping[str, object]) -> str:
    """Braces are common in a one-liner for awk or Python. Only a likely slip, such as {sede}, is left to be refused."""
    swept = list(_mapping(given.get("each")))
    known = {
        *BUILT_IN,
        RUN,
        *swept,
        *(f"rows.{name}" for name in swept),
        *(NODE_PLACEHOLDERS if "nodes" in given else ()),
    }
    unused = [name for name in swept if name not in {field.name for field in fields(script)}]
    for field in reversed(fields(script)):
        is_a_word = re.search(rf"(?:^|[ =])'?{re.escape(script[field.start : field.end])}'?(?: |$)", script)
        may_be_a_slip = bool(nearest(field.name, unused)) or (is_a_word and "awk" not in script)
        if field.certain and not field.escaped and field.name not in known and not may_be_a_slip:
            script = f"{script[: field.start]}{{{script[field.start : field.end]}}}{script[field.end :]}"
    return script


def _unused_values(resolved: ResolvedJob) -> list[str]:
    job = resolved.job
    used = job.used_by_tasks(job.written_columns)
    unused = [f"{{{name}}}" for name in job.written_columns if name not in used]
    return [f"The command does not use {some(unused)}, so some tasks will do the same work."] if unused else []


async def _refuse_if_impossible(scheduler: Scheduler, job: ActiveJob, everyone: bool) -> None:
    """One host that could take a task is enough, so a slow or dead host holds nothing up."""
    session, definition = scheduler.session, job.definition
    if error := waiting.over_max_gpus(job.label, definition, session.inventory):
        raise error
    scheduler.find_hosts(job)
    await scheduler.survey(job, everyone=True, until=None if everyone else lambda: preview.has_room_when_empty(job))
    if preview.has_room_when_empty(job):
        return
    doubts = [*waiting.hosts_that_may_be_mended(job, session.listing), *(p.message for p in session.listing.problems)]
    if doubts:
        job.note(f"No host can take {job.label} now, and it waits a day for one ({some(doubts, 3)}).")
        return
    problem = reporting.nowhere_to_run(job)
    fix = "--gpu names a model and --gpu-count a number; ask for less with that, --vram or --nodes, or check --hosts"
    fix = fix if job.hosts else "compare --hosts with `fleetctl hosts`"
    raise FleetError("no_place", "; ".join([problem.message, *problem.log[:3]]), fix)
