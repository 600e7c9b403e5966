"""Turning a job's state into its report."""

import collections
import shlex
from collections.abc import Mapping, Sequence
from typing import cast

from msgspec.structs import replace

from fleetctl.inventory.gpu_names import covers, short_name
from fleetctl.jobs import local_then, parts, shares
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.jobs.outputs import MAX_MISSING_KEPT
from fleetctl.jobs.resolved import task_name
from fleetctl.jobs.revisions import note_on_mixed_revisions
from fleetctl.lazy import LazySequence
from fleetctl.plan.placement import Placement, describe_obstacles, placements_if_empty
from fleetctl.report import JobReport, JobsReport, Outputs, Problem, Task, TaskPart
from fleetctl.session.session import Session
from fleetctl.store.jobs import JobEntry
from fleetctl.store.tasks import TaskEntry, Uncollected
from fleetctl.text import count, some

_MAX_TASK_NOTES = 20
_NOT_FOUND = 127
Planned = Mapping[int, Sequence[tuple[str, Placement]]]
"""In a dry run, the host and the GPUs that each task would get, or each of its parts."""


def _parts(task: TaskEntry, planned: Planned) -> tuple[TaskPart, ...]:
    if len(places := planned.get(task.number, ())) > 1:
        return tuple(TaskPart(rank=n, host=at[0], gpus=at[1].gpus, state="waiting") for n, at in enumerate(places))
    if places or not task.parts:
        return ()
    states = {a.rank: "lost" if a.silent_since else "done" if a.awaits_peers else None for a in parts.under_way(task)}
    return tuple(
        TaskPart(rank=n, host=part.host, gpus=part.gpus, state=states.get(n) or part.state, exit_code=part.exit_code)
        for n, part in enumerate(task.parts)
    )


def _task(entry: JobEntry, task: TaskEntry, planned: Planned) -> Task:
    host, gpus = task.host, task.gpus
    if task.number in planned:
        host, placement = planned[task.number][0]
        gpus = placement.gpus
    is_in_a_share = bool(task.open) and all(map(shares.is_in_a_share, task.open))
    state = "waiting" if task.state == "running" and is_in_a_share else task.state
    return Task(
        name=task_name(entry.label, task.number),
        params={name: value if isinstance(value, str) else shlex.join(value) for name, value in task.values.items()},
        state=state,
        host=host,
        gpus=gpus,
        attempts=task.attempts - sum(map(shares.is_in_a_share, task.open)),
        exit_code=task.exit_code,
        reason=task.reason,
        revision=entry.revision if task.state == "waiting" else task.revision,
        result=task.result,
        started_at=None if state == "waiting" else task.started_at,
        duration_s=task.duration_s,
        parts=_parts(task, planned),
    )


def job_report(
    entry: JobEntry, board: Board, controlled: bool, planned: Planned | None = None, lazy: bool = False
) -> JobReport:
    """With no controller, the board is first told whether a `then` on this machine has ended."""
    if not controlled:
        local_then.catch_up(board)
    listed, then, places = board.view(), board.then, planned or {}
    size = len(listed)
    tasks = LazySequence(size + bool(then), lambda n: _task(entry, then if then and n == size else listed[n], places))
    checked = [task.outputs for task in board.touched() if task.outputs and task.state in ("done", "incomplete")]
    outputs = None
    if checked or entry.outputs_each:
        outputs = Outputs(
            expected=sum(found.expected for found in checked)
            + (entry.outputs_each or 0) * (len(listed) - len(checked)),
            found=sum(found.found for found in checked),
            missing=tuple(path for found in checked for path in found.missing)[:MAX_MISSING_KEPT],
        )
    state = board.state()
    if state == "running" and board.open and all(shares.is_in_a_share(a) for _, a in board.open.values()):
        state = "waiting"
    return JobReport(
        name=entry.label,
        job=entry.name,
        params=entry.params,
        state=state,
        controlled=controlled,
        waiting_for=(*entry.waiting_for, *_awaited_outputs(board, controlled)) if state in UNDER_WAY else (),
        outputs=outputs,
        tasks=cast(tuple[Task, ...], tasks) if lazy else tuple(tasks),
        priority=entry.priority,
    )


def _troubles(board: Board) -> dict[tuple[str | None, Problem], dict[int, Uncollected]]:
    """The outputs that could not be fetched, by their host and the cause, and then by their task's number."""
    found = collections.defaultdict[tuple[str | None, Problem], dict[int, Uncollected]](dict)
    for task, host, uncollected in board.uncollected_ends():
        if uncollected.trouble and uncollected.ended_as != "cancelled":
            found[host, uncollected.trouble][task.number] = uncollected
    return found


def _awaited_outputs(board: Board, controlled: bool) -> list[str]:
    lines = [f"{host}: outputs cannot be collected: {trouble.message}" for host, trouble in _troubles(board)]
    if board.uncollected and not lines and not controlled:
        numbers = {number for number, _ in board.uncollected}
        return [f"a controller, to collect the outputs of {count(len(numbers), 'task')}"]
    return lines[:_MAX_TASK_NOTES]


def note_on_old_outputs(entry: JobEntry, board: Board) -> list[str]:
    """A note if tasks are done on outputs that were there before they began. Only those are done and have a reason."""
    tasks = [task for task in board.touched() if task.state == "done" and task.reason]
    if not tasks:
        return []
    first, *others = (task_name(entry.label, task.number) for task in tasks)
    likewise = f" The same goes for {some(others, 3)}." if others else ""
    advice = "That is right if the program skips finished work; if not, delete the output and retry the task by name."
    return [f"{first} is done, on {tasks[0].reason}.{likewise} {advice}"]


def _note_on_unmatched_metrics(entry: JobEntry, board: Board) -> list[str]:
    names = list((entry.definition or {}).get("metrics", ()))
    results = [task.result or {} for task in board.touched() if task.state == "done" and task.attempts] if names else []
    unmatched = [name for name in names if results and not any(name in result for result in results)]
    return [f"No line in the logs of {entry.label} has matched the metric {some(unmatched)}."] if unmatched else []


def notes_on(entry: JobEntry, board: Board, with_troubles: bool = True) -> list[str]:
    """What a reader of the results should know. Tasks with the same note share it."""
    names_by_note = collections.defaultdict[str, list[str]](list)
    for task in [*board.touched(), *filter(None, [board.then])]:
        for note in (*(f"In the command, {note}." for note in task.notes), *task.result_notes, *task.collect_notes):
            names_by_note[note].append(task_name(entry.label, task.number))
    shared = [f"{some(names, 3)}: {note}" for note, names in list(names_by_note.items())[:_MAX_TASK_NOTES]]
    altered = list(entry.altered_files.values())[:_MAX_TASK_NOTES]
    shared += [
        f"The outputs of {entry.label} on {host} are not collected: {trouble.message}."
        for (host, trouble), ends in list(_troubles(board).items())[:_MAX_TASK_NOTES]
        if with_troubles and next(iter(ends.values())).ended_as
    ]
    return (
        note_on_mixed_revisions(entry, board)
        + note_on_old_outputs(entry, board)
        + altered
        + _note_on_unmatched_metrics(entry, board)
        + shared
    )


def result(
    session: Session,
    job: ActiveJob,
    problems: Sequence[Problem] = (),
    planned: Planned | None = None,
    notes: tuple[str, ...] = (),
) -> JobsReport:
    errors = (*session.problems, *_host_problems(job), *problems)
    report = job_report(job.entry, job.board, False, planned, job.hooks.lazy_tasks)
    hosts_by_note = collections.defaultdict[str, list[str]](list)
    for name, here in job.hosts.items():
        for note in dict.fromkeys(here.visit.notes):
            hosts_by_note[note].append(name)
    of_hosts = [f"{some(names, 3)}: {note}" for note, names in hosts_by_note.items()]
    of_tasks = notes_on(job.entry, job.board, with_troubles=not any(p.code == "not_collected" for p in problems))
    notes = tuple(dict.fromkeys([*session.notes, *job.notes, *of_hosts, *of_tasks, *notes]))
    return JobsReport(ok=not errors, dry_run=session.dry_run, errors=errors, jobs=(report,), notes=notes)


def failures(label: str, board: Board) -> list[Problem]:
    """A problem for each task that needs attention. Equal causes have equal messages, so they are shown together."""
    problems = []
    for task in [*board.listed(), *filter(None, [board.then])]:
        name = task_name(label, task.number)
        if task.state in ("failed", "incomplete"):
            logs = f"{label} --failed" if board.counts["failed"] + board.counts["incomplete"] > 1 else name
            fix = f"read `fleetctl logs {logs}`, then run `fleetctl retry {label}`"
            if task.exit_code == _NOT_FOUND:
                fix = f"a program was not found: correct the command or `activate`, and run `fleetctl retry {label}`"
                fix += "; to change a submitted job's command, submit it again"
            message = f"a task {'failed' if task.state == 'failed' else 'is incomplete'}: {task.reason}"
            problems.append(Problem(f"task_{task.state}", message, task.host, fix, name, task.log))
        elif task.state == "lost":
            fix = f"run the job again once the host is back, or run it elsewhere with `fleetctl retry {label} --lost`"
            problems.append(
                Problem("task_lost", "a task is lost: its host fell silent, and it may still run", task.host, fix, name)
            )
    for (host, trouble), numbers in _troubles(board).items():
        names = some([task_name(label, number) for number in numbers], 3)
        message = f"the outputs of {names} are not collected: {trouble.message}"
        fix = f"{trouble.fix or 'mend that'}; `fleetctl retry {label}` then fetches them"
        problems.append(Problem("not_collected", message, host, fix))
    return problems


def _host_problems(job: ActiveJob) -> list[Problem]:
    """The problems that still stand. A host that was away and came back is no failure."""
    problems: list[Problem] = []
    for name, here in job.hosts.items():
        snapshot = here.visit.snapshot
        standing = filter(None, [here.blocked, snapshot.gpus_problem if snapshot else None])
        problems += dict.fromkeys([*here.visit.problems, *(replace(problem, host=name) for problem in standing)])
    return problems


def nowhere_to_run(active: ActiveJob) -> Problem:
    """Why no host can take the waiting tasks."""
    job, board = active.definition, active.board
    reasons = collections.defaultdict[str, list[str]](list)
    drained = []
    for name, here in active.hosts.items():
        snapshot = here.visit.snapshot
        if snapshot and snapshot.drained:
            drained.append(name)
        elif snapshot and snapshot.gpus is not None and not here.blocked:
            for line in describe_obstacles(placements_if_empty(job, here.host, snapshot).obstacles):
                reasons[line].append(name)
    if board.then_is_due:
        first = board.first()
        message = f"`then` cannot run: it belongs on {first and first.host}, the host of the first task"
        return Problem("no_place", message, fix="run the job again once that host can take it")
    if not active.hosts:
        return Problem(
            "no_place", f"no usable host is for the job {job.name}", fix="compare its `hosts` with `fleetctl hosts`"
        )
    lines = tuple(f"{some(names, 3)}: even when empty, {line}" for line, names in list(reasons.items())[:8])
    counted = ((h, h.visit.snapshot) for h in active.hosts.values() if not h.blocked and job.runs_on(h.host))
    able = [h.host.name for h, snapshot in counted if snapshot and placements_if_empty(job, h.host, snapshot).free]
    if 0 < len(able) < (job.nodes or 1):
        message = f"a task of {job.name} needs {job.nodes} hosts at once, and only {some(able, 3)} could take a part"
        fix = "lower `nodes`, or add or mend a host; `hosts` and `gpu` limit the choice"
        return Problem("no_place", message, fix=fix, log=(*lines, *(f"{name}: it is drained" for name in drained[:8])))
    if not reasons:
        message = f"{count(board.counts['waiting'], 'task')} could not start: no host can take them now"
        cure = f"`fleetctl undrain {drained[0]}`" if drained else "mend the hosts"
        if any(here.blocked for here in active.hosts.values()):
            return Problem(
                "no_place", message, fix=f"mend what the hosts report, and run `fleetctl retry {active.label}`"
            )
        return Problem("no_place", message, fix=f"{cure}, and run the job again")
    gpus = (gpu for here in active.hosts.values() if here.visit.snapshot for gpu in here.visit.snapshot.gpus or ())
    named = [gpu for gpu in gpus if gpu.name] if job.models else []
    if named and not any(covers(key, gpu.name or "", gpu.total_mib) for key in job.models for gpu in named):
        models = some(sorted({short_name(gpu.name or "") for gpu in named}))
        fix = "`gpu` names a model, and `gpu_count` says how many"
        return Problem("no_place", f"no host has a GPU of the model {some(job.models)}; they have {models}", fix=fix)
    fix = "lower `vram` or `gpu_count`, set `group_gpus: true`, or add a larger host"
    return Problem("no_place", f"no GPU could ever hold a task of {job.name}", fix=fix, log=lines)
