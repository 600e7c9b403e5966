"""`rebalance`: run once, from a timer, or repeatedly with --every."""

import asyncio
import time

from fleetctl import files
from fleetctl.cli.context import inventory_path, with_controller
from fleetctl.cli.invocation import Names, current
from fleetctl.cli.output import print_json_line, print_report
from fleetctl.cli.render import steps
from fleetctl.cli.render.lines import Line
from fleetctl.commands import fill
from fleetctl.commands.cron import record_failed_pass
from fleetctl.errors import FleetError, UsageError
from fleetctl.report import Report
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection


def run_rebalance(selectors: Names, pool: Names, gpu: Names, every_s: float | None, dry_run: bool, quiet: bool) -> int:
    path, as_json = inventory_path(), current().as_json

    def render(report: Report, width: int | None) -> list[Line]:
        lines = steps.changes(report, width, quiet)
        if every_s and (lines or report.errors):
            lines.insert(0, [(time.strftime("%Y-%m-%d %H:%M:%S"), "dim")])
        return lines

    async def one_pass(controller: Controller) -> Report:
        return await fill.rebalance(controller, Selection(selectors, pool, gpu), dry_run)

    async def repeat(controller: Controller, every_s: float) -> int:
        # A selector that matches nothing ends the command only in the first pass. Later, its hosts may come back.
        began, report = time.monotonic(), await one_pass(controller)
        while True:
            if as_json:
                print_json_line(report)
            else:
                print_report(report, render)
            await asyncio.sleep(every_s - (time.monotonic() - began))
            began = time.monotonic()
            controller.reload()
            try:
                report = await one_pass(controller)
            except UsageError as error:
                report = Report(ok=False, dry_run=dry_run, errors=(error.problem(),))

    def run_once() -> int:
        try:
            report = with_controller(one_pass, None if quiet else "Rebalancing")
        except FleetError as error:
            if not dry_run:
                record_failed_pass(path, error)
            raise
        return print_report(report, render, whole_fleet=not (selectors or pool or gpu))

    if every_s:
        return with_controller(lambda controller: repeat(controller, every_s))
    if not quiet or dry_run or as_json:
        return run_once()
    # Timers run `rebalance --quiet`. Skip this pass if an earlier one with the same selection is still running.
    with files.held("tick", path, *selectors, *pool, *gpu) as acquired:
        return run_once() if acquired else 0
