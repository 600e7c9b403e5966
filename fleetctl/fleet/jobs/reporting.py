"""A job as a report."""

import collections
from collections.abc import Mapping, Sequence

from fleetctl.fleet.jobs.board import UNDER_WAY, Board
from fleetctl.fleet.jobs.outputs import MOST_MISSING_KEPT
from fleetctl.fleet.jobs.runner import Runner
from fleetctl.fleet.jobs.setting import task_name
from fleetctl.ledger import JobEntry, TaskEntry
from fleetctl.plan import placement
from fleetctl.plan.placement import Placement
from fleetctl.report import JobReport, JobsReport, Outputs, Problem, Task
from fleetctl.text import count, some

Planned = Mapping[int, tuple[str, Placement]]


def _task(label: str, task: TaskEntry, planned: Planned) -> Task:
    host, gpus = task.host, task.gpus
    if task.number in planned:
        host, place = planned[task.number]
        gpus = place.gpus
    return Task(
        name=task_name(label, task.number),
        params=task.values,
        state=task.state,
        host=host,
        gpus=gpus,
        attempts=task.attempts,
        exit_code=task.exit_code,
        reason=task.reason,
    )


def job_report(entry: JobEntry, board: Board, controlled: bool, planned: Planned | None = None) -> JobReport:
    listed = board.listed()
    checked = [task.outputs for task in listed if task.outputs and task.state in ("done", "incomplete")]
    outputs = None
    if checked or entry.outputs_each:
        outputs = Outputs(
            expected=sum(found.expected for found in checked)
            + (entry.outputs_each or 0) * (len(listed) - len(checked)),
            found=sum(found.found for found in checked),
            missing=tuple(path for found in checked for path in found.missing)[:MOST_MISSING_KEPT],
        )
    state = board.state()
    return JobReport(
        name=entry.label,
        job=entry.name,
        params=entry.params,
        state=state,
        controlled=controlled,
        waiting_for=tuple(entry.waiting_for) if state in UNDER_WAY else (),
        outputs=outputs,
        tasks=tuple(_task(entry.label, task, planned or {}) for task in [*listed, *filter(None, [board.then])]),
    )


def result(
    runner: Runner, problems: Sequence[Problem] = (), planned: Planned | None = None, notes: tuple[str, ...] = ()
) -> JobsReport:
    errors = (*runner.run.problems, *_host_problems(runner), *problems)
    job = job_report(runner.entry, runner.board, False, planned)
    return JobsReport(ok=not errors, dry_run=runner.run.dry_run, errors=errors, jobs=(job,), notes=notes)


def failures(label: str, board: Board) -> list[Problem]:
    """One for each task that needs a person. Equal causes have equal messages, and so are shown together."""
    problems = []
    for task in [*board.listed(), *filter(None, [board.then])]:
        name = task_name(label, task.number)
        if task.state in ("failed", "incomplete"):
            fix = f"read `fleetctl logs {name}`, then run `fleetctl retry {label}`"
            message = f"a task {'failed' if task.state == 'failed' else 'is incomplete'}: {task.reason}"
            problems.append(Problem(f"task_{task.state}", message, task.host, fix, name, task.log))
        elif task.state == "lost":
            fix = f"run the job again once the host is back, or run it elsewhere with `fleetctl retry {label} --lost`"
            problems.append(
                Problem("task_lost", "a task is lost: its host fell silent, and it may still run", task.host, fix, name)
            )
    return problems


def _host_problems(runner: Runner) -> list[Problem]:
    """What still stands. A host that was away and came back is no failure."""
    problems = []
    for station in runner.stations.values():
        visit = station.visit
        for problem in filter(None, [station.blocked, visit.snapshot.gpus_problem if visit.snapshot else None]):
            visit.complain(problem)
        problems += visit.problems
    return problems


def nowhere_to_run(runner: Runner) -> Problem:
    job, board = runner.setting.job, runner.board
    reasons = collections.defaultdict[str, list[str]](list)
    drained = []
    for station in runner.stations.values():
        snapshot = station.visit.snapshot
        if snapshot and snapshot.drained:
            drained.append(station.name)
        elif snapshot and snapshot.gpus is not None and not station.blocked:
            for line in placement.describe_obstacles(
                placement.placements_if_empty(job, station.visit.host, snapshot).obstacles
            ):
                reasons[line].append(station.name)
    if board.then_is_due:
        first = board.first()
        message = f"`then` cannot run: it belongs on {first and first.host}, the host of the first task"
        return Problem("no_place", message, fix="run the job again once that host can take it")
    if not runner.stations:
        return Problem(
            "no_place", f"no usable host is for the job {job.name}", fix="compare its `hosts` with `fleetctl hosts`"
        )
    if not reasons:
        message = f"{count(board.counts['waiting'], 'task')} could not start: no host can take them now"
        cure = f"`fleetctl undrain {drained[0]}`" if drained else "mend the hosts"
        return Problem("no_place", message, fix=f"{cure}, and run the job again")
    lines = tuple(f"{some(names, 3)}: even when empty, {line}" for line, names in list(reasons.items())[:8])
    fix = "lower `vram` or `gpu_count`, set `group_gpus: true`, or add a larger host"
    return Problem("no_place", f"no card could ever hold a task of {job.name}", fix=fix, log=lines)
