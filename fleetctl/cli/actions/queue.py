"""`submit`, `wait`, and the background scheduler that they start."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

import click
from msgspec.structs import replace

from fleetctl.cli.actions.jobs import notes_shown_once, print_jobs_report
from fleetctl.cli.context import inventory_path, with_controller
from fleetctl.cli.invocation import Names, current
from fleetctl.cli.job_progress import progress_display
from fleetctl.cli.output import print_report
from fleetctl.cli.render.jobs import submission_lines
from fleetctl.commands.submit import submit
from fleetctl.commands.wait import wait
from fleetctl.jobs.bell import Bell
from fleetctl.jobs.service import serve_queue
from fleetctl.report import JobsReport
from fleetctl.text import plain


def submit_job(
    command: Names, name: str | None, keys: Mapping[str, object], then_wait: bool, dry_run: bool, quiet: bool
) -> int:
    with notes_shown_once() as (hooks, without_shown):
        queued = with_controller(lambda controller: submit(controller, command, name, keys, Path.cwd(), dry_run, hooks))
    report = without_shown(queued)
    if dry_run:
        return print_jobs_report(report, quiet)
    if not (then_wait and current().as_json):
        print_report(report, lambda _, width: submission_lines(report, width, quiet, with_hints=not then_wait))
    if not then_wait:
        return 0
    ended = _waited((report.jobs[0].name,), None, quiet)
    return print_jobs_report(replace(ended, notes=(*report.notes, *ended.notes)) if current().as_json else ended, quiet)


def wait_for_jobs(names: Names, timeout_s: float | None, quiet: bool) -> int:
    return print_jobs_report(_waited(names, timeout_s, quiet), quiet)


def _waited(names: Names, timeout_s: float | None, quiet: bool) -> JobsReport:
    current().if_interrupted = "The jobs go on. `fleetctl wait` waits for them again."
    with progress_display(quiet, "Waiting:") as on_progress:
        return with_controller(lambda controller: wait(controller, names, timeout_s, on_progress))


def serve(lock: int, fifo: int) -> int:
    def log(text: str) -> None:
        try:
            click.echo(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {plain(text)}")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # The disk is full, and the jobs matter more than the log.

    bell = Bell(inventory_path(), lock, fifo)
    with_controller(lambda controller: serve_queue(controller, bell, log))
    return 0
