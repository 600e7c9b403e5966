"""`run JOB`, `retry`, `cancel` and `jobs`."""

from collections.abc import Awaitable, Callable

import click
from msgspec.structs import replace

from fleetctl.cli.context import with_controller
from fleetctl.cli.detach import Detached, report_begun, start_in_background, take_parent_pipe
from fleetctl.cli.invocation import Names, current
from fleetctl.cli.job_progress import progress_display
from fleetctl.cli.output import print_report, unread_output_ignored
from fleetctl.cli.render.jobs import job_tables
from fleetctl.cli.render.lines import hanging
from fleetctl.cli.render.screen import Screen
from fleetctl.commands.cancel import cancel
from fleetctl.commands.jobs import list_jobs
from fleetctl.commands.retry import retry
from fleetctl.commands.run import run
from fleetctl.jobs.progress import Hooks
from fleetctl.report import JobsReport
from fleetctl.session.controller import Controller
from fleetctl.text import encodable, plain

_DETACHED_PATIENCE_S = 86400.0


def run_job(job: str, words: Names, fresh: bool, detach: bool, dry_run: bool, quiet: bool) -> int:
    params, rest = _split_params(words)
    if rest:
        raise click.UsageError(f"Expected NAME=VALUE, and found {rest[0]!r}. A command goes after --.")
    return _follow(
        lambda controller, hooks: run(controller, job, params, fresh, dry_run, hooks),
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


def cancel_job(job: str, words: Names, dry_run: bool, quiet: bool) -> int:
    params = _only_params(words)
    return _print(with_controller(lambda controller: cancel(controller, job, params, dry_run), "Cancelling"), quiet)


def print_jobs(job: str | None, words: Names) -> int:
    params = _only_params(words)
    return _print(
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


def _print(report: JobsReport, quiet: bool, with_tasks: bool = False) -> int:
    with_tasks = with_tasks or report.dry_run
    return print_report(report, lambda _, width: [] if quiet else job_tables(report, width, with_tasks))


def _follow(work: Callable[[Controller, Hooks], Awaitable[JobsReport]], detach: bool, quiet: bool) -> int:
    """Run a job to its end while showing its progress, or hand it to a background process."""
    parent_pipe = take_parent_pipe()
    if detach and parent_pipe is None:
        return _detach(quiet)
    shown: list[str] = []

    def show_note(note: str) -> None:
        shown.append(note)
        with unread_output_ignored():
            _print_note(note)

    with progress_display(quiet) as on_progress:
        hooks = Hooks(on_progress, on_note=show_note, lazy_tasks=True)
        if parent_pipe is not None:
            hooks.on_begun = lambda label: report_begun(parent_pipe, label, shown)
            hooks.patience_s = _DETACHED_PATIENCE_S
        report = with_controller(lambda controller: work(controller, hooks))
    if not current().as_json:
        report = replace(report, notes=tuple(note for note in report.notes if note not in shown))
    with unread_output_ignored():
        _print(report, quiet)
    return 0 if report.ok else 1


def _print_note(note: str) -> None:
    """These notes say that something else runs than the user may think, so they are shown even with --quiet."""
    if not current().as_json:
        stderr = Screen(stderr=True)
        stderr.show(hanging([], [(plain(note), "yellow")], stderr.width))


def _detach(quiet: bool) -> int:
    as_json = current().as_json
    started = start_in_background(as_json)
    if not isinstance(started, Detached):
        return started
    label = started.label
    if as_json:
        report = with_controller(lambda controller: list_jobs(controller, label, {}))
        return _print(replace(report, notes=(*started.notes, *report.notes)), quiet)
    for note in started.notes:
        _print_note(note)
    if not quiet:
        click.echo(f"{label} runs in the background, and you can log out.")
        click.echo(f"  fleetctl jobs {label}\n  fleetctl cancel {label}")
        click.echo(f"The controller's output goes to {started.log}")
    return 0
