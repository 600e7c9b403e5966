"""Filling the page's template. Every value is escaped, so labels and log lines stay text."""

import time
from collections.abc import Sequence

import jinja2

from fleetctl.page import plots
from fleetctl.store.ledger import Point
from fleetctl.telemetry import wording
from fleetctl.telemetry.period import Account
from fleetctl.text import duration, encodable, plain


def render(title: str, account: Account, points: Sequence[Point], step: int) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fleetctl.page", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "usd": wording.dollars,
        "units": wording.units,
        "duration": duration,
        "plain": plain,
        "when": lambda at: time.strftime("%b %d %H:%M", time.localtime(at)),
    }
    period = account.period
    page = environment.get_template("report.html").render(
        title=title,
        period=period,
        notes=account.notes,
        zone=time.strftime("%Z", time.localtime(period.until)),
        plots=plots.plots(period, points, account.observed, step),
        ticks=plots.ticks(period),
        gaps=[(plots.across(period, a), plots.across(period, b), a, b) for a, b in period.gaps],
        hosts=wording.ranked(period.hosts),
        colours={pool.pool: f"c{number % 6}" for number, pool in enumerate(period.pools)},
    )
    return encodable(page)
