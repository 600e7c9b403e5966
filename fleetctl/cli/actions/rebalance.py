"""`rebalance`: run once, from a timer, or repeatedly with --every."""

import asyncio
import time

from fleetctl import files
from fleetctl.cli.context import inventory_path, with_fleet
from fleetctl.cli.invocation import Names, current
from fleetctl.cli.output import print_json_line, print_report
from fleetctl.cli.render import steps
from fleetctl.cli.render.lines import Line
from fleetctl.commands.cron import record_failed_pass
from fleetctl.errors import FleetError, UsageError
from fleetctl.fleet import Fleet
from fleetctl.report import Report


def run_rebalance(selectors: Names, pool: Names, gpu: Names, every_s: float | None, dry_run: bool, quiet: bool) -> int:
    path, as_json = inventory_path(), current().as_json

    def render(report: Report, width: int | None) -> list[Line]:
        lines = steps.changes(report, width, quiet)
        if every_s and (lines or report.errors):
            lines.insert(0, [(time.strftime("%Y-%m-%d %H:%M:%S"), "dim")])
        return lines

    async def one_pass(fleet: Fleet) -> Report:
        return await fleet.rebalance(*selectors, pool=pool, gpu=gpu, dry_run=dry_run)

    async def repeat(fleet: Fleet, every_s: float) -> int:
        # A selector that matches nothing ends the command only in the first pass. Later, its hosts may come back.
        began, report = time.monotonic(), await one_pass(fleet)
        while True:
            if as_json:
                print_json_line(report)
            else:
                print_report(report, render)
            await asyncio.sleep(every_s - (time.monotonic() - began))
            began = time.monotonic()
            fleet._engine.reload()
            try:
                report = await one_pass(fleet)
            except UsageError as error:
                report = Report(ok=False, dry_run=dry_run, errors=(error.problem(),))

    def run_once() -> int:
        try:
            report = with_fleet(one_pass, None if quiet else "Rebalancing")
        except FleetError as error:
            if not dry_run:
                record_failed_pass(path, error)
            raise
        return print_report(report, render, whole_fleet=not (selectors or pool or gpu))

    if every_s:
        return with_fleet(lambda fleet: repeat(fleet, every_s))
    if not quiet or dry_run or as_json:
        return run_once()
    # Timers run `rebalance --quiet`. Skip this pass if an earlier one with the same selection is still running.
    with files.held("tick", path, *selectors, *pool, *gpu) as acquired:
        return run_once() if acquired else 0
