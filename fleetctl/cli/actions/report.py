"""`report`."""

import functools
import time
from pathlib import Path

from fleetctl.cli.context import load_inventory
from fleetctl.cli.invocation import Names
from fleetctl.cli.output import print_report
from fleetctl.cli.render.period import period_lines
from fleetctl.commands.period_report import report
from fleetctl.session.selection import Selection


def print_period(selectors: Names, pool: Names, gpu: Names, since_s: float, html: str | None, quiet: bool) -> int:
    page = None if html is None else Path(html)
    found = report(load_inventory(), Selection(selectors, pool, gpu), since_s, time.time(), page)
    return print_report(found, functools.partial(period_lines, quiet=quiet, html=html))
