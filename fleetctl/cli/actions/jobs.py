"""`run JOB`, `retry`, `cancel` and `jobs`."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping

import click
from msgspec.structs import replace

from fleetctl.cli.actions.watch import LISTING_TTL_S, display
from fleetctl.cli.context import with_controller
from fleetctl.cli.invocation import Names, current
from fleetctl.cli.job_progress import progress_display
from fleetctl.cli.output import print_json_line, print_report, unread_output_ignored
from fleetctl.cli.render import problems
from fleetctl.cli.render.jobs import job_tables, task_table
from fleetctl.cli.render.lines import Line, hanging
from fleetctl.cli.render.screen import Screen
from fleetctl.commands.cancel import cancel
from fleetctl.commands.cancel_task import LEAVE_FREE_S
from fleetctl.commands.forget import forget
from fleetctl.commands.jobs import list_jobs
from fleetctl.commands.many_jobs import for_each_job, is_glob
from fleetctl.commands.retry import retry
from fleetctl.commands.run import run
from fleetctl.jobs.progress import Hooks
from fleetctl.report import JobsReport
from fleetctl.session.controller import Controller
from fleetctl.text import encodable, plain

_WATCH_EVERY_S = 2.0


def run_job(
    job: str, words: Names, keys: Mapping[str, object], fresh: bool, detach: bool, dry_run: bool, quiet: bool
) -> int:
    params, rest = _split_params(words)
    if rest:
        raise click.UsageError(f"Expected NAME=VALUE, and found {rest[0]!r}. A command goes after --.")
    return _follow(
        lambda controller, hooks: run(controller, job, params, fresh, dry_run, hooks, keys),
        detach and not dry_run,
        quiet,
    )


def retry_job(job: str, words: Names, lost: bool, detach: bool, dry_run: bool, quiet: bool) -> int:
    params, tasks = _split_params(words)
    return _follow(
        lambda controller, hooks: retry(controller, job, params, tasks, lost, dry_run, hooks),
        detach and not dry_run,
        quiet,
    )


def cancel_job(job: str, words: Names, requeue: bool, leave_free_s: float | None, dry_run: bool, quiet: bool) -> int:
    spare_s = LEAVE_FREE_S if leave_free_s is None else leave_free_s
    work = _for_names(job, words, True, lambda c, name, params: cancel(c, name, params, dry_run, requeue, spare_s))
    return print_jobs_report(with_controller(work, "Cancelling"), quiet)


def forget_job(job: str, words: Names, dry_run: bool) -> int:
    work = _for_names(job, words, False, lambda controller, name, params: forget(controller, name, params, dry_run))
    return print_jobs_report(with_controller(work), quiet=False)


def _for_names(
    job: str, words: Names, under_way: bool, work: Callable[[Controller, str, dict[str, str]], Awaitable[JobsReport]]
) -> Callable[[Controller], Awaitable[JobsReport]]:
    params, others = _split_params(words)
    if not (others or is_glob(job)):
        return lambda controller: work(controller, job, params)
    if params:
        raise click.UsageError("NAME=VALUE goes with one job. Name several jobs as `fleetctl jobs` shows them.")
    return lambda controller: for_each_job(
        controller, [job, *others], under_way, lambda name: work(controller, name, {})
    )


def watch_jobs(job: str | None, words: Names) -> int:
    params, screen, as_json = _only_params(words), Screen(), current().as_json

    async def watch(controller: Controller) -> int:
        controller.listing_ttl_s = LISTING_TTL_S
        with contextlib.nullcontext(print) if as_json else display(screen) as show:
            while True:
                report = await list_jobs(controller, job, params)
                if as_json:
                    print_json_line(report)
                else:
                    show(_frame(report, screen, with_tasks=job is not None))
                await asyncio.sleep(_WATCH_EVERY_S)

    current().streaming = True
    with contextlib.suppress(KeyboardInterrupt):
        with_controller(watch)
    return 0


def _frame(report: JobsReport, screen: Screen, with_tasks: bool) -> list[Line]:
    """On a terminal, the tasks give way to the job's own row and to what it waits for."""
    title: Line = [(f"{time.strftime('%H:%M:%S')}  Ctrl-C ends the watch, and the jobs go on", "dim")]
    errors = problems.grouped(report.errors, screen.width)
    if not screen.is_terminal:
        return [title, *job_tables(report, screen.width, with_tasks), *errors]
    summary = [*job_tables(report, screen.width, False, max(4, screen.height - 10)), *errors]
    space, tasks = screen.height - len(summary) - 2, list[Line]()
    if with_tasks and space > 2:
        tasks = [line for job in report.jobs for line in task_table(job, screen.width, False, space - 2)][:space]
    return [title, *tasks, [], *summary] if tasks else [title, *summary]


def print_jobs(job: str | None, words: Names) -> int:
    params = _only_params(words)
    return print_jobs_report(
        with_controller(lambda controller: list_jobs(controller, job, params)),
        quiet=False,
        with_tasks=job is not None,
    )


def _split_params(words: Names) -> tuple[dict[str, str], list[str]]:
    """Separate the NAME=VALUE arguments from the others."""
    pairs = [word.split("=", 1) for word in words if "=" in word]
    if len(params := dict(pairs)) < len(pairs):
        raise click.UsageError("A parameter is given twice.")
    if any(encodable(word) != word for word in words):
        raise click.UsageError("A value is not valid UTF-8.")
    return params, [word for word in words if "=" not in word]


def _only_params(words: Names) -> dict[str, str]:
    params, rest = _split_params(words)
    if rest:
        raise click.UsageError(f"Expected NAME=VALUE, and found {rest[0]!r}.")
    return params


def print_jobs_report(report: JobsReport, quiet: bool, with_tasks: bool = False) -> int:
    with_tasks = with_tasks or report.dry_run
    return print_report(report, lambda _, width: [] if quiet else job_tables(report, width, with_tasks))


def _follow(work: Callable[[Controller, Hooks], Awaitable[JobsReport]], detach: bool, quiet: bool) -> int:
    """Run a job to its end while showing its progress, or until it has been left to the background scheduler."""
    with notes_shown_once() as (hooks, without_shown), progress_display(quiet or detach) as hooks.on_progress:
        hooks.detach = detach
        report = without_shown(with_controller(lambda controller: work(controller, hooks)))
    with unread_output_ignored():
        if detach and report.ok and report.jobs[0].controlled and not current().as_json:
            _print_detached(report, quiet)
        else:
            print_jobs_report(report, quiet)
    return 0 if report.ok else 1


@contextlib.contextmanager
def notes_shown_once() -> Iterator[tuple[Hooks, Callable[[JobsReport], JobsReport]]]:
    """Yields hooks that print a job's notes at once, and a function that takes those notes out of its report."""
    shown: list[str] = []

    def show_note(note: str) -> None:
        shown.append(note)
        with unread_output_ignored():
            _print_note(note)

    def without_shown(report: JobsReport) -> JobsReport:
        return report if current().as_json else replace(report, notes=tuple(n for n in report.notes if n not in shown))

    yield Hooks(on_note=show_note, lazy_tasks=True), without_shown


def _print_note(note: str) -> None:
    """These notes say that something else runs than the user may think, so they are shown even with --quiet."""
    if not current().as_json:
        stderr = Screen(stderr=True)
        stderr.show(hanging([], [(plain(note), "yellow")], stderr.width))


def _print_detached(report: JobsReport, quiet: bool) -> None:
    label = report.jobs[0].name
    for note in report.notes:
        _print_note(note)
    if not quiet:
        click.echo(f"{label} runs in the background, and you can log out.")
        click.echo(f"  fleetctl jobs {label}\n  fleetctl wait {label}\n  fleetctl cancel {label}")
