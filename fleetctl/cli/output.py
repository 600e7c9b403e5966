"""Prints results and errors, as text or as JSON, and chooses the exit status."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from fleetctl.cli.completion import remember_names
from fleetctl.cli.invocation import current
from fleetctl.cli.render import problems
from fleetctl.cli.render.lines import Line
from fleetctl.cli.render.screen import Screen
from fleetctl.errors import FleetError, UsageError
from fleetctl.lazy import LazySequence, batches
from fleetctl.report import CleanReport, JobsReport, PeriodReport, Problem, Report, TuneReport

R = TypeVar("R", CleanReport, Report, PeriodReport, JobsReport, TuneReport)


def _print_json(document: Any) -> None:
    """A lazy sequence in the document is printed in batches, in place of a marker."""
    marker, sequences = os.urandom(16).hex(), []

    def set_aside(sequence: LazySequence[object]) -> list[str]:
        sequences.append(sequence)
        return [marker] if sequence else []

    text = _indented(msgspec.to_builtins(document, enc_hook=set_aside))
    for sequence in filter(None, sequences):
        before, _, text = text.partition(f'"{marker}"')
        head, _, indent = before.rpartition("\n")
        for batch in batches(sequence):
            items = _indented(msgspec.to_builtins(batch)).removeprefix("[").removesuffix("\n]")
            print(head, items.replace("\n", "\n" + indent[1:]), sep="", end="")
            head = ","
    print(text, flush=True)


def _indented(document: Any) -> str:
    return msgspec.json.format(json.dumps(document), indent=1)


def print_listing(errors: Sequence[Problem] = (), **fields: object) -> None:
    """Print the JSON document of a command whose result is not a report on hosts or jobs."""
    _print_json({"version": 1, "ok": not errors, "errors": errors, **fields})


def print_json_line(report: Report | JobsReport) -> None:
    """Print a report on a single line, for a command that prints one report after another."""
    current().streaming = True
    print(json.dumps(report.to_dict()), flush=True)


def print_report(
    report: R, render: Callable[[R, int | None], Iterable[Line]], whole_fleet: bool = False, **json_fields: object
) -> int:
    """Print a report, with its errors on stderr, and return the exit status.

    `render` takes the report and the terminal's width. With --json it is not called, and `json_fields` are added to
    the document. A report on the `whole_fleet` also refreshes the names for shell completion.
    """
    invocation = current()
    if whole_fleet and isinstance(report, Report) and invocation.loaded_inventory:
        remember_names(invocation.loaded_inventory, report)
    if invocation.as_json:
        _print_json(msgspec.structs.asdict(report) | json_fields)
    else:
        screen = Screen()
        lines = list(render(report, screen.width))
        screen.show(lines)
        stderr = Screen(stderr=True)
        errors = problems.grouped(report.errors, stderr.width)
        stderr.show(errors if lines else errors[1:])  # The first line is empty, to set the errors off from the report.
    return 0 if report.ok else 1


def print_failure(problem: Problem) -> None:
    """Print the JSON document of a command that failed outright. It has the lists of every kind of report."""
    _print_json(Report(ok=False, errors=(problem,)).to_dict() | {"jobs": [], "groups": []})


def discard_output() -> None:
    """Point a broken stdout at /dev/null. Otherwise Python's flush at exit would fail again and print a warning."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def unread_output_ignored() -> Iterator[None]:
    """For a job's controller, which goes on when its reader has left, its terminal has closed or its log is full."""
    try:
        yield
    except OSError:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_error(error: Exception, as_json: bool) -> int:
    """Print the error that ended the command, and return the exit status. An unexpected error is raised again."""
    if isinstance(error, OSError) and error.strerror:
        subject = f"{error.filename}: " if error.filename else ""
        error = FleetError("controller", f"{subject}{error.strerror}", "check this machine's disk and paths")
    if not isinstance(error, FleetError):
        raise error
    try:
        if as_json:
            print_failure(error.problem())
        sys.stdout.flush()
    except OSError:
        discard_output()
    Screen(stderr=True).show(problems.fatal(error.problem()))
    return 2 if isinstance(error, UsageError) else 1
