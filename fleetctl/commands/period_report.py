"""`report`: what a period cost and what it achieved, from the journal alone."""

import os
from pathlib import Path

from fleetctl import files
from fleetctl.errors import UsageError
from fleetctl.inventory.schema import Inventory
from fleetctl.report import PeriodReport
from fleetctl.session.selection import Selection
from fleetctl.store import history
from fleetctl.store.ledger import step_for
from fleetctl.telemetry.period import account_for


def report(inventory: Inventory, selection: Selection, length_s: float, now: float, html: Path | None) -> PeriodReport:
    if not 1 <= length_s <= now:
        raise UsageError("usage", "a report covers at least 1s, and nothing before 1970", "give a time such as 24h")
    if html and os.path.exists(html) and (not html.is_file() or html.samefile(inventory.path)):
        what = "the inventory" if html.is_file() else "not a file"
        raise UsageError("usage", f"{html} is {what}", "give the page a name such as report.html")
    since, step = now - length_s, step_for(length_s)
    with history.opened(inventory.path) as journal:
        account = account_for(journal, since, now, selection, (pool.name for pool in inventory.pools))
        points = journal.ledger.points(since, step, account.series) if html else []
    if html:
        from fleetctl.page.render import render  # Its template library is slow to import.

        narrowing = (*selection.selectors, *selection.pools, *selection.models)
        title = ", ".join([f"{inventory.path.resolve().parent.name}/{inventory.path.name}", *narrowing])
        files.write_atomically(html, render(title, account, points, step).encode(), 0o644)
    return PeriodReport(ok=True, notes=account.notes, report=account.period)
