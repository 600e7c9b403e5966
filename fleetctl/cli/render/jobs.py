"""The tables of jobs and tasks, and a running job's progress line."""

import collections
from collections.abc import Mapping, Sequence

from fleetctl.cli.render.lines import Cell, Line, bar, hanging, joined
from fleetctl.cli.render.tables import table
from fleetctl.jobs.progress import Progress
from fleetctl.report import JobReport, JobsReport, Task
from fleetctl.text import count, duration, plain, some

MOST_TASK_ROWS = 60
_MOST_MISSING = 20
_MOST_JOB_ROWS = 40
_MOST_CAUSES = 4
_UNDER_WAY = ("waiting", "running", "lost")
_STYLES = {"done": "green", "running": "cyan", "waiting": "dim", "cancelled": "yellow"}


def _counts(counts: Mapping[str, int]) -> Line:
    others = {state: number for state, number in counts.items() if state != "done"}
    return joined((f"{number:,} {state}", _STYLES.get(state, "red")) for state, number in others.items())


def progress_lines(progress: Progress) -> list[Line]:
    total, done = sum(progress.counts.values()), progress.counts.get("done", 0)
    line: Line = [
        (f"{progress.label} ", "bold"),
        *bar(done / max(1, total), 24, "green"),
        (f" {done:,}/{total:,}  ", ""),
    ]
    if done < total:
        line += _counts(progress.counts)
    elif progress.then:
        line.append((f"then: {progress.then}", "cyan"))
    if progress.remaining_s is not None:
        line.append((f"  about {duration(progress.remaining_s)} left", "dim"))
    lines = [line]
    if progress.counts.get("waiting") or progress.counts.get("lost") or done == total:
        lines += [[(f"  {reason}", "yellow")] for reason in progress.waiting_for[:6]]
    return lines


def _task_row(task: Task, dry_run: bool, with_revision: bool) -> list[Cell]:
    state = "would start" if dry_run and task.state == "waiting" and task.host else task.state
    style = _STYLES.get(state, "green" if dry_run else "red")
    if state == "failed" and task.exit_code:
        state += f" (exit {task.exit_code})"
    values = plain(" ".join(f"{name}={value}" for name, value in task.params.items()))
    tries = str(task.attempts) if task.attempts > 1 else ""
    revision = (task.revision or "") if with_revision else ""
    hosts = some([part.host for part in task.parts], 4) or task.host or ""
    gpus = [",".join(map(str, place.gpus)) for place in task.parts[:4] or (task,) if place.gpus]
    return [task.name, [(state, style)], hosts, "; ".join(gpus), tries, revision, values[:200]]


def task_table(job: JobReport, width: int | None, dry_run: bool, most: int = MOST_TASK_ROWS) -> list[Line]:
    more = len(job.tasks) - most
    revisions, by_rank = set(), collections.defaultdict[tuple[bool, ...], list[Task]](list)
    for task in job.tasks:
        revisions.add(task.revision)
        # If not all tasks fit, those that may need attention are listed first.
        rank = (task.state == "done", task.state == "waiting" and not task.host) if more > 0 else ()
        if len(by_rank[rank]) < most:
            by_rank[rank].append(task)
    tasks = [task for rank in sorted(by_rank) for task in by_rank[rank]]
    rows = [_task_row(task, dry_run, len(revisions - {None}) > 1) for task in tasks[:most]]
    lines = table(["TASK", "STATE", "HOST", "GPU", ">TRIES", "REVISION", "VALUES"], rows, width)
    if more > 0:
        lines.append([(f"... and {count(more, 'more task')}; --json has them all", "dim")])
    return lines


def _details(job: JobReport, width: int | None, dry_run: bool, alone: bool, is_explained: bool) -> list[Line]:
    lines: list[Line] = []
    for reason in job.waiting_for if alone else ():
        lines += hanging([("Left out: " if dry_run else "Waiting: ", "yellow")], plain(reason), width)
    if job.outputs and job.outputs.missing:
        lines.append([(f"Missing from {job.name}:", "red")])
        lines += [[(f"  {plain(path)}", "")] for path in job.outputs.missing[:_MOST_MISSING]]
        if (more := len(job.outputs.missing) - _MOST_MISSING) > 0:
            lines.append([(f"  ... and {more:,} more; see --json", "dim")])
    if not job.controlled and not dry_run and job.state in ("waiting", "running") and not (job.queued or is_explained):
        text = f"{job.name} has no controller. `fleetctl run {job.name}` resumes it."
        lines += hanging([], [(text, "yellow")], width)
    return lines


def _job_row(job: JobReport) -> list[Cell]:
    counts = collections.Counter(task.state for task in job.tasks)
    done, total = counts["done"], counts.total()
    return [
        job.name,
        [(job.state, _STYLES.get(job.state, "red"))],
        bar(done / max(1, total), 10, "green"),
        f"{done:,}/{total:,}",
        f"{job.outputs.found:,}/{job.outputs.expected:,}" if job.outputs else "",
        _counts(counts),
        str(job.place or ""),
        str(job.priority or ""),
    ]


def _shown(jobs: Sequence[JobReport], most: int) -> list[JobReport]:
    """The jobs that have ended, oldest first, and then the queue from its front. A long list loses its far ends."""
    ended = [job for job in jobs if job.state not in _UNDER_WAY]
    queue = sorted((job for job in jobs if job.state in _UNDER_WAY), key=lambda job: job.place or 0)
    ended = ended[-max(most // 4, most - len(queue)) :]
    return [*ended, *queue][:most]


def submission_lines(report: JobsReport, width: int | None, quiet: bool, with_hints: bool) -> list[Line]:
    """With `quiet` it is only the job's name, for a script."""
    (job,) = report.jobs
    if quiet:
        return [[(job.name, "")]]
    tasks = count(len(job.tasks) - job.tasks[-1].name.endswith(".then"), "task")
    place = f", at place {job.place}" if job.place and job.place > 1 else ""
    after = "".join(f"; {reason}" for reason in job.waiting_for)
    lines = [line for note in report.notes for line in hanging([], [(plain(note), "yellow")], width)]
    lines.append([(job.name, "bold"), (f" is queued with {tasks}{place}{after}.", "")])
    hints = "   ".join(f"fleetctl {command} {job.name}" for command in ("jobs", "wait", "results"))
    return [*lines, [(f"  {hints}", "dim")]] if with_hints else lines


def job_tables(report: JobsReport, width: int | None, with_tasks: bool, most_jobs: int = _MOST_JOB_ROWS) -> list[Line]:
    lines: list[Line] = []
    for job in report.jobs:
        if with_tasks and job.tasks:
            lines += [*task_table(job, width, report.dry_run), []]
    shown, alone = _shown(report.jobs, most_jobs), len(report.jobs) == 1
    columns = ["JOB", "STATE", "|bar", ">DONE", ">OUTPUTS", "OTHERS", ">PLACE", ">PRIORITY"]
    lines += table(columns, [_job_row(job) for job in shown], width, ["|bar", "OUTPUTS", "OTHERS"])
    if more := len(report.jobs) - len(shown):
        lines.append([(f"... and {count(more, 'more job')}; --json has them all", "dim")])
    for job in [] if alone else [job for job in shown if job.waiting_for][:_MOST_CAUSES]:
        more_causes = f" (`fleetctl jobs {job.name}` has more)" * (len(job.waiting_for) > 1)
        lines += hanging([(f"{job.name} waits: ", "yellow")], plain(job.waiting_for[0]) + more_causes, width)
    for job in shown:
        is_explained = not report.ok or any(f"controller of {job.name} " in note for note in report.notes)
        lines += _details(job, width, report.dry_run, alone, is_explained)
    for note in report.notes:
        lines += hanging([], [(plain(note), "yellow")], width)
    if not lines and report.ok:
        lines.append([("No job has been run from here yet.", "")])
    return lines
