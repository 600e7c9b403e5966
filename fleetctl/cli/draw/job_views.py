"""Jobs and their tasks."""

import collections
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fleetctl.cli.draw.screen import Cell, Line, bar, hanging, table
from fleetctl.report import JobReport, JobsReport, Task
from fleetctl.text import count, duration, plain

if TYPE_CHECKING:
    from fleetctl.fleet.jobs.runner import Status

MOST_TASK_ROWS = 60
_MOST_MISSING = 20
_STYLES = {"done": "green", "running": "cyan", "waiting": "dim", "cancelled": "yellow"}


def _counts(counts: Mapping[str, int]) -> Line:
    parts = [(f"{number:,} {state}", _STYLES.get(state, "red")) for state, number in counts.items() if state != "done"]
    return [piece for part in parts for piece in ((", ", ""), part)][1:]


def progress(status: "Status") -> list[Line]:
    total, done = sum(status.counts.values()), status.counts.get("done", 0)
    line: Line = [(f"{status.label} ", "bold"), *bar(done / max(1, total), 24, "green"), (f" {done:,}/{total:,}  ", "")]
    line += _counts(status.counts) if done < total else [(f"then: {status.then}" if status.then else "", "cyan")]
    line += [] if status.remaining_s is None else [(f"  about {duration(status.remaining_s)} left", "dim")]
    shown = status.waiting_for[:6] if status.counts.get("waiting") or status.counts.get("lost") or done == total else []
    return [line, *([(f"  {reason}", "yellow")] for reason in shown)]


def _task_rows(job: JobReport, width: int | None, dry_run: bool) -> list[Line]:
    tasks = list(job.tasks)
    if len(tasks) > MOST_TASK_ROWS:
        # Those that someone may have to act on come first.
        tasks.sort(key=lambda task: (task.state == "done", task.state == "waiting" and not task.host))

    def row(task: Task) -> list[Cell]:
        state = "would start" if dry_run and task.state == "waiting" and task.host else task.state
        status = f" (exit {task.exit_code})" if task.state == "failed" and task.exit_code else ""
        values = plain(" ".join(f"{name}={value}" for name, value in task.params.items()))
        tries = str(task.attempts) if task.attempts > 1 else ""
        where = [task.host or "", ",".join(map(str, task.gpus))]
        return [
            task.name,
            [(state + status, _STYLES.get(state, "green" if dry_run else "red"))],
            *where,
            tries,
            values[:200],
        ]

    lines = table(["TASK", "STATE", "HOST", "GPU", ">TRIES", "VALUES"], list(map(row, tasks[:MOST_TASK_ROWS])), width)
    more = len(tasks) - MOST_TASK_ROWS
    return lines + ([[(f"... and {count(more, 'more task')}; --json has them all", "dim")]] if more > 0 else [])


def _details(job: JobReport, width: int | None, dry_run: bool) -> list[Line]:
    lines: list[Line] = []
    for reason in job.waiting_for:
        lines += hanging([("Left out: " if dry_run else "Waiting: ", "yellow")], plain(reason), width)
    if job.outputs and job.outputs.missing:
        lines.append([(f"Missing from {job.name}:", "red")])
        lines += [[(f"  {plain(path)}", "")] for path in job.outputs.missing[:_MOST_MISSING]]
        more = len(job.outputs.missing) - _MOST_MISSING
        lines += [[(f"  ... and {more:,} more; see --json", "dim")]] if more > 0 else []
    if not job.controlled and not dry_run and job.state in ("waiting", "running"):
        lines += hanging(
            [], [(f"{job.name} has no controller. `fleetctl run {job.name}` resumes it.", "yellow")], width
        )
    return lines


def jobs(report: JobsReport, width: int | None, with_tasks: bool) -> list[Line]:
    rows: list[list[Cell]] = []
    lines: list[Line] = []
    for job in report.jobs:
        lines += [*_task_rows(job, width, report.dry_run), []] if with_tasks and job.tasks else []
        counts = collections.Counter(task.state for task in job.tasks)
        outputs = f"{job.outputs.found:,}/{job.outputs.expected:,}" if job.outputs else ""
        done = [bar(counts["done"] / max(1, counts.total()), 10, "green"), f"{counts['done']:,}/{counts.total():,}"]
        rows.append([job.name, [(job.state, _STYLES.get(job.state, "red"))], *done, outputs, _counts(counts)])  # type: ignore[list-item]
    lines += table(["JOB", "STATE", "|bar", ">DONE", ">OUTPUTS", "OTHERS"], rows, width, ["|bar"]) if rows else []
    lines += [line for job in report.jobs for line in _details(job, width, report.dry_run)]
    lines += [line for note in report.notes for line in hanging([], [(note, "yellow")], width)]
    return lines or ([[("No job has been run from here yet.", "")]] if report.ok else [])
