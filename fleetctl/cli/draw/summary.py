"""The summary per GPU model, and what it leaves out."""

import collections
from collections.abc import Sequence

from fleetctl.cli.draw.screen import Cell, Line, bar, hanging, table
from fleetctl.report import Report, Summary
from fleetctl.text import count, some


def _amount(units: float | None) -> str:
    if units is None:
        return ""
    return f"{units / 1e6:,.1f}M" if units >= 1e7 else f"{units:,.0f}" if units >= 100 else f"{units:.3g}"


def _total(rows: Sequence[Summary]) -> Summary:
    prices, targets = [row.usd_per_hour for row in rows], [row.target for row in rows if row.target is not None]
    return Summary(
        pool="",
        model="total",
        hosts=0,
        gpus=sum(row.gpus for row in rows),
        running=sum(row.running for row in rows),
        target=sum(targets) if targets else None,
        started=sum(row.started for row in rows),
        usd_per_hour=None if None in prices else sum(filter(None, prices)),
        per_hour=sum(row.per_hour or 0 for row in rows) or None,
    )


def table_of(report: Report, width: int | None, steps: bool = False) -> list[Line]:
    several = len({row.pool for row in report.summary}) > 1
    planned = collections.Counter(
        (step.pool, next((gpu.model for gpu in host.gpus or () if gpu.index in step.gpus), None))
        for host in report.hosts
        for step in host.steps
        if step.action == "start"
    )
    # Pools may share cards, so a sum over several would count those twice.
    total = [_total(report.summary)] if len(report.summary) > 1 and not several else []
    up = sum(host.state == "up" for host in report.hosts)
    rows: list[list[Cell]] = []
    for row in [*report.summary, *total]:
        full = row.target is not None and row.running >= row.target
        new = (planned[row.pool, row.model] if row.pool else planned.total()) if report.dry_run else row.started
        rows.append(
            [
                row.pool if several else "",
                [(row.model or "per host", "" if row.pool else "bold")],
                f"{row.hosts or up:,}",
                f"{row.gpus:,}" if row.gpus else "",
                bar(row.running / row.target, 10, "green" if full else "yellow") if row.target else "",
                f"{row.running:,}/{'?' if row.target is None else format(row.target, ',')}",
                [(f"+{new:,}", "green")] if steps and new else "",
                "" if row.usd_per_hour is None else f"{row.usd_per_hour:,.2f}",
                _amount(row.per_hour),
                _amount(row.per_usd),
            ]
        )
    headers = [
        "POOL",
        "MODEL|cut",
        ">HOSTS",
        ">GPUS",
        "|bar",
        ">RUNNING",
        ">TO START" if report.dry_run else ">STARTED",
        ">$/H",
        ">UNITS/H",
        ">UNITS/$",
    ]
    return (
        (table(headers, rows, width, ["|bar", "HOSTS"]) if rows else [])
        + uncounted(report, width)
        + _idle(report, width)
    )


def uncounted(report: Report, width: int | None) -> list[Line]:
    lines = []
    for state in ("unreachable", "error", "busy", "skipped"):
        if names := [host.name for host in report.hosts if host.state == state]:
            what = {"error": "unusable", "skipped": "not running"}.get(state, state)
            text = f"Not counted: {count(len(names), 'host')} {what} ({some(names, 4)})"
            lines += hanging([], [(text, "dim" if state == "skipped" else "red")], width)
    lines += [line for note in report.notes for line in hanging([], [(note, "yellow")], width)]
    if not report.hosts and report.ok:
        lines += hanging([], "No hosts are listed. `fleetctl hosts` says what was left out.", width)
    return lines


def _idle(report: Report, width: int | None) -> list[Line]:
    names, cards, cost = [], 0, 0.0
    for host in report.hosts:
        idle = [gpu for gpu in host.gpus or () if gpu.idle]
        if idle and host.usd_per_hour and host.gpus:
            whole = len(idle) == host.gpu_count
            names.append(host.name if whole else f"{host.name} GPU {','.join(str(gpu.index) for gpu in idle)}")
            cards += len(idle)
            cost += host.usd_per_hour * len(idle) / (host.gpu_count or 1)
    text = f"Idle and paid for: {count(cards, 'GPU')}, ${cost:,.2f} an hour ({some(names)})"
    return hanging([], [(text, "yellow")], width) if names else []
