"""Running `rebalance`: once, as a timer's tick, or on and on."""

import asyncio
import contextlib
import time
from pathlib import Path

from fleetctl import files, inventory, journal
from fleetctl.cli.draw import steps
from fleetctl.cli.draw.screen import Line
from fleetctl.cli.options import Names, given
from fleetctl.cli.running import finish, print_json_line, with_fleet
from fleetctl.errors import FleetError, UsageError
from fleetctl.fleet import Fleet
from fleetctl.report import Report


def run(selectors: Names, pool: Names, gpu: Names, every_s: float | None, dry_run: bool, quiet: bool) -> int:
    path = inventory.find(given.get("inventory"))

    def draw(report: Report, width: int | None) -> list[Line]:
        lines = steps.changes(report, width, quiet)
        if every_s and (lines or report.errors):
            lines.insert(0, [(time.strftime("%Y-%m-%d %H:%M:%S"), "dim")])
        return lines

    async def one(fleet: Fleet) -> Report:
        return await fleet.rebalance(*selectors, pool=pool, gpu=gpu, dry_run=dry_run)

    async def forever(fleet: Fleet, every_s: float) -> int:
        # The first pass refuses a wrong selector. After that, hosts may come and go.
        began, report = time.monotonic(), await one(fleet)
        while True:
            if given.get("as_json"):
                print_json_line(report)
            else:
                finish(report, draw)
            await asyncio.sleep(every_s - (time.monotonic() - began))
            began = time.monotonic()
            fleet._engine.reload()
            try:
                report = await one(fleet)
            except UsageError as error:
                report = Report(ok=False, dry_run=dry_run, errors=(error.problem(),))

    def once() -> int:
        try:
            report = with_fleet(one, None if quiet else "Rebalancing")
        except FleetError as error:
            if not dry_run:
                _note_failure(path, error)
            raise
        return finish(report, draw, whole=not (selectors or pool or gpu))

    if every_s:
        return with_fleet(lambda fleet: forever(fleet, every_s))
    if not quiet or dry_run or given.get("as_json"):
        return once()
    # A timer's tick is skipped while an earlier one still runs.
    with files.held("tick", path, *selectors, *pool, *gpu) as ours:
        return once() if ours else 0


def _note_failure(inventory_path: Path, error: FleetError) -> None:
    """Nobody may be reading cron's mail, so `cron show` must be able to tell."""
    with contextlib.suppress(FleetError), journal.opened(inventory_path) as book:
        book.note_pass(time.time(), False, error.message)
