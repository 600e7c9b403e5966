"""`metrics`: printed once, or served until Ctrl-C or SIGTERM."""

import asyncio
import contextlib
import signal
import sys
import time

from fleetctl.cli.context import with_controller
from fleetctl.cli.invocation import Names, current
from fleetctl.cli.output import print_listing, unread_output_ignored
from fleetctl.cli.render import problems
from fleetctl.cli.render.lines import Line
from fleetctl.cli.render.screen import Screen
from fleetctl.commands.metrics import metrics, readings
from fleetctl.metrics.server import serving
from fleetctl.report import Problem
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection

_LATEST_PASS_S = 120.0
"""How long a pass may be overdue, as when a source hangs, before scrapes fail instead of getting old figures."""


def print_metrics(selectors: Names, pool: Names, gpu: Names, quiet: bool) -> int:
    report, samples = with_controller(
        lambda controller: metrics(controller, Selection(selectors, pool, gpu)), None if quiet else "Counting"
    )
    if current().as_json:
        print_listing(report.errors, notes=report.notes, metrics=samples.to_list())
    else:
        # The format is UTF-8, whatever the locale says.
        sys.stdout.buffer.write(samples.to_text().encode())
        sys.stdout.buffer.flush()
        stderr = Screen(stderr=True)
        stderr.show(problems.grouped(report.errors, stderr.width)[1:])
    return 0 if report.ok else 1


def _log(lines: list[Line]) -> None:
    with unread_output_ignored():
        Screen(stderr=True).show(lines)


def _log_changes(before: tuple[Problem, ...], now: tuple[Problem, ...]) -> None:
    """Tell of each problem when it begins, and say when the last one has ended."""
    known, stamp = set(before), time.strftime("%Y-%m-%d %H:%M:%S")
    if begun := [problem for problem in now if problem not in known]:
        _log([[(stamp, "dim")], *problems.grouped(begun, Screen(stderr=True).width)[1:]])
    elif before and not now:
        _log([[(stamp, "dim"), (" No problem is left.", "")]])


def serve_metrics(
    selectors: Names, pool: Names, gpu: Names, listen: tuple[str, int], every_s: float, quiet: bool
) -> int:
    async def serve(controller: Controller) -> None:
        errors: tuple[Problem, ...] = ()
        stream = readings(controller, lambda: Selection(selectors, pool, gpu), every_s)
        with serving(*listen) as server:
            if not quiet:
                _log([[(f"Serving {server.url} until Ctrl-C.", "")]])
            async with contextlib.aclosing(stream):
                async for report, samples in stream:
                    server.publish(samples.to_text(), every_s + _LATEST_PASS_S)
                    _log_changes(errors, report.errors)
                    errors = report.errors

    async def until_terminated(controller: Controller) -> int:
        task = asyncio.create_task(serve(controller))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        try:
            await task
        except asyncio.CancelledError:
            # Ctrl-C cancels this task too, and has an exit status of its own.
            if (this := asyncio.current_task()) and this.cancelling():
                raise
        return 0

    return with_controller(until_terminated)
