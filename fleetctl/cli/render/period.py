"""The summary and the tables of `report`."""

import time
from collections.abc import Sequence

from fleetctl.cli.render.lines import Cell, Line, hanging
from fleetctl.cli.render.tables import table
from fleetctl.report import Happening, HostSpend, ModelSpend, PeriodReport
from fleetctl.telemetry.wording import dollars, ranked, summary, units
from fleetctl.text import plain

_MOST_ROWS = 20
_SPEND = [">SPENT", ">IDLE", "POOL", ">UNITS", ">UNITS/$", ">CRASHES"]


def _when(at: float) -> str:
    return time.strftime("%b %d %H:%M", time.localtime(at))


def _spend(name: str, row: HostSpend | ModelSpend) -> list[list[Cell]]:
    money = [name, dollars(row.usd), dollars(row.idle_usd)]
    work = [[w.pool, units(w.units), units(w.per_usd), f"{w.crashes:,}"] for w in row.pools] or [[""] * 4]
    return [[*([""] * 3 if number else money), *cells] for number, cells in enumerate(work)]


def _happening(event: Happening) -> list[list[Cell]]:
    return [[_when(event.at), event.kind, event.host or "", plain(event.message)]]


def _section(headers: Sequence[str], groups: Sequence[list[list[Cell]]], width: int | None) -> list[Line]:
    """A terminal gets the first rows of a long table, and a pipe gets all."""
    shown = groups[:_MOST_ROWS] if width else groups
    lines = table(headers, [row for group in shown for row in group], width, spare=["UNITS", "LATEST", "POOL"])
    if rest := len(groups) - len(shown):
        lines.append([(f"and {rest:,} more, which --html and --json have", "dim")])
    return [[], *lines] if lines else []


def period_lines(report: PeriodReport, width: int | None, quiet: bool, html: str | None) -> list[Line]:
    period = report.report
    lines = [line for sentence in summary(period) for line in hanging([], sentence, width)]
    if quiet:
        return [] if html else lines
    lines += _section(["MODEL|cut", *_SPEND], [_spend(row.model, row) for row in period.models], width)
    lines += _section(["HOST|cut", *_SPEND], [_spend(row.name, row) for row in ranked(period.hosts)], width)
    crashes: list[list[list[Cell]]] = [
        [[c.host, c.pool, f"{c.count:,}", [(c.cause, "red")], _when(c.last_at), plain(c.last_line or "")]]
        for c in period.crashes
    ]
    lines += _section(["CRASHED ON|cut", "POOL", ">TIMES", "CAUSE", "LATEST", "LAST LINE"], crashes, width)
    for events in (period.changes, period.jobs):
        lines += _section(["WHEN", "EVENT", "ON", "WHAT"], [_happening(event) for event in reversed(events)], width)
    lines.append([])
    for note in (*report.notes, *([f"The page is in {plain(html)}."] if html else [])):
        lines += hanging([], [(note, "dim")], width)
    return lines
