"""Running a command against the fleet: the event loop, the progress bar, the output and the exit status."""

import asyncio
import contextlib
import getpass
import json
import os
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from fleetctl.cli import names
from fleetctl.cli.draw import problems
from fleetctl.cli.draw.screen import Line, Screen
from fleetctl.cli.options import given
from fleetctl.errors import FleetError, UsageError
from fleetctl.report import JobsReport, Problem, Report

if TYPE_CHECKING:
    from rich.progress import Progress

    from fleetctl.fleet import Fleet

T = TypeVar("T")
R = TypeVar("R", Report, JobsReport)


class _Bar:
    """Progress on stderr, if that is a terminal."""

    def __init__(self, label: str | None) -> None:
        self._label = label
        self._progress: Progress | None = None
        if label and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = (progress.SpinnerColumn(), "{task.description}", progress.BarColumn(30), "{task.fields[done]}")
            self._progress = progress.Progress(
                *columns, progress.TimeElapsedColumn(), console=Console(stderr=True), transient=True
            )
            self._task = self._progress.add_task("Listing hosts", total=None, done="")

    def update(self, done: int, total: int) -> None:
        if self._progress:
            text = f"{done}/{total}"
            self._progress.update(self._task, description=self._label, completed=done, total=total + 0.01, done=text)

    def shown(self) -> contextlib.AbstractContextManager[object]:
        return self._progress or contextlib.nullcontext()

    def ask_passphrase(self, path: str) -> str | None:
        if self._progress:
            self._progress.stop()
        try:
            return getpass.getpass(f"Passphrase for {path}: ")
        except EOFError:
            return None
        finally:
            if self._progress:
                self._progress.start()


def with_fleet(work: Callable[["Fleet"], Awaitable[T]], label: str | None = None) -> T:
    from fleetctl.fleet import Fleet

    bar = _Bar(label)

    async def main() -> T:
        async with Fleet(given.get("inventory"), on_progress=bar.update) as fleet:
            if sys.stdin and sys.stdin.isatty():
                fleet._engine.connections.ask_passphrase = bar.ask_passphrase
            given["inventory_path"] = fleet._engine.inventory.path
            with bar.shown():
                return await work(fleet)

    return asyncio.run(main())


def print_json(document: Any) -> None:
    print(msgspec.json.format(json.dumps(msgspec.to_builtins(document)), indent=1), flush=True)


def print_listing(errors: Sequence[Problem] = (), **fields: object) -> None:
    """The document of a command that reports on no hosts."""
    print_json({"version": 1, "ok": not errors, "errors": errors, **fields})


def print_json_line(report: Report) -> None:
    """One of a stream of documents."""
    given["streaming"] = True
    print(json.dumps(report.to_dict()), flush=True)


def finish(report: R, draw: Callable[[R, int | None], Iterable[Line]], whole: bool = False, **more: object) -> int:
    """Print a report, and return the exit status. `whole` says that it covers the whole fleet.

    `more` are further fields for the JSON.
    """
    if whole and isinstance(report, Report):
        names.remember(given["inventory_path"], report)
    if given.get("as_json"):
        print_json(report.to_dict() | more)
    else:
        screen = Screen()
        lines = list(draw(report, screen.width))
        screen.show(lines)
        errors = Screen(stderr=True)
        complaints = problems.grouped(report.errors, errors.width)
        errors.show(complaints if lines else complaints[1:])  # The first is an empty line.
    return 0 if report.ok else 1


def print_failure(problem: Problem) -> None:
    """The document of a command that got nowhere. It has the lists of both shapes."""
    print_json(Report(ok=False, errors=(problem,)).to_dict() | {"jobs": []})


def discard_output() -> None:
    """Once stdout has failed, Python's own flush at exit would fail again, and say so."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def explain(error: Exception) -> int:
    """Print a failure that ended the command, and return the exit status."""
    if isinstance(error, OSError) and error.strerror:
        subject = f"{error.filename}: " if error.filename else ""
        error = FleetError("controller", f"{subject}{error.strerror}", "check this machine's disk and paths")
    if not isinstance(error, FleetError):
        raise error
    try:
        if given.get("as_json"):
            print_failure(error.problem())
        sys.stdout.flush()
    except OSError:
        discard_output()
    Screen(stderr=True).show(problems.fatal(error.problem()))
    return 2 if isinstance(error, UsageError) else 1
