"""The summary table with a row for each GPU model, and the notes on hosts that it does not count."""

import collections
from collections.abc import Sequence

from fleetctl.cli.render.lines import Cell, Line, bar, hanging
from fleetctl.cli.render.tables import table
from fleetctl.report import HostReport, Report, Summary
from fleetctl.text import count, duration, some


def amount(units: float | None) -> str:
    if units is None:
        return ""
    if units >= 1e7:
        return f"{units / 1e6:,.1f}M"
    return f"{units:,.0f}" if units >= 100 else f"{units:.3g}"


def _total(rows: Sequence[Summary], hosts: int) -> Summary:
    prices = [row.usd_per_hour for row in rows]
    targets = [row.target for row in rows if row.target is not None]
    return Summary(
        pool="",
        model="total",
        hosts=hosts,
        gpus=sum(row.gpus for row in rows),
        running=sum(row.running for row in rows),
        target=sum(targets) if targets else None,
        started=sum(row.started for row in rows),
        usd_per_hour=None if None in prices else sum(filter(None, prices)),
        per_hour=sum(row.per_hour or 0 for row in rows) or None,
    )


def _starts(report: Report) -> collections.Counter[tuple[str | None, str | None]]:
    """The workers that were started, or would be, by pool and model."""
    if not report.dry_run:
        return collections.Counter({(row.pool, row.model): row.started for row in report.summary})
    return collections.Counter(
        (step.pool, next((gpu.model for gpu in host.gpus or () if gpu.index in step.gpus), None))
        for host in report.hosts
        for step in host.steps
        if step.action == "start"
    )


def _row(row: Summary, with_pool: bool, new: int) -> list[Cell]:
    unread = row.target is None and not row.running
    full = row.target is not None and row.running >= row.target
    return [
        row.pool if with_pool else "",
        [(row.model or "per host", "" if row.pool else "bold")],
        f"{row.hosts:,}",
        f"{row.gpus:,}" if row.gpus else "",
        bar(row.running / row.target, 10, "green" if full else "yellow") if row.target else "",
        "?" if unread else f"{row.running:,}/{'?' if row.target is None else format(row.target, ',')}",
        [(f"+{new:,}", "green")] if new else "",
        "" if row.usd_per_hour is None else f"{row.usd_per_hour:,.2f}",
        amount(row.per_hour),
        amount(row.per_usd),
    ]


def summary_table(report: Report, width: int | None, with_starts: bool = False) -> list[Line]:
    """`with_starts` adds a column of the workers that were started, or would be in a dry run."""
    several_pools = len({row.pool for row in report.summary}) > 1
    new = _starts(report) if with_starts else collections.Counter()
    rows = [_row(row, several_pools, new[row.pool, row.model]) for row in report.summary]
    # Pools may share GPUs, so a sum over several would count those twice.
    if len(rows) > 1 and not several_pools:
        hosts = sum(host.state == "up" or _billed(host) > 0 for host in report.hosts)
        rows.append(_row(_total(report.summary, hosts), False, new.total()))
    started = ">TO START" if report.dry_run else ">STARTED"
    headers = ["POOL", "MODEL|cut", ">HOSTS", ">GPUS", "|bar", ">RUNNING", started, ">$/H", ">UNITS/H", ">UNITS/$"]
    below = _backlogs(report, width) + uncounted(report, width) + _idle_cost(report, width)
    return table(headers, rows, width, ["|bar", "HOSTS"]) + below


def _backlogs(report: Report, width: int | None) -> list[Line]:
    """A backlog belongs to a pool and not to a model, so it has a line of its own."""
    lines = []
    for row in {row.pool: row for row in report.summary if row.backlog is not None}.values():
        text = f"Backlog of {row.pool}: {amount(row.backlog)}"
        if row.backlog and row.eta_s is None:
            text += "; a time to finish needs a rate from every running worker, on all of the pool's hosts"
        elif row.eta_s:
            cost = "" if row.usd_to_finish is None else f" and ${row.usd_to_finish:,.2f}"
            text += f", about {duration(row.eta_s)}{cost} to finish"
        lines += hanging([], text, width)
    return lines


def _billed(host: HostReport) -> float:
    """Dollars an hour for a host that could not be counted."""
    return (host.usd_per_hour or 0) if host.state in ("unreachable", "error", "busy") else 0


def uncounted(report: Report, width: int | None) -> list[Line]:
    lines = []
    for state in ("unreachable", "error", "busy", "skipped"):
        if names := [host.name for host in report.hosts if host.state == state]:
            what = {"error": "unusable", "skipped": "not running"}.get(state, state)
            text = f"Not counted: {count(len(names), 'host')} {what} ({some(names, 4)})"
            if cost := sum(_billed(host) for host in report.hosts if host.state == state):
                text += f", still billed at ${cost:,.2f} an hour"
            lines += hanging([], [(text, "dim" if state == "skipped" else "red")], width)
    lines += notes(report, width)
    if not report.hosts and report.ok:
        lines += hanging([], "No hosts are listed. `fleetctl hosts` says what was left out.", width)
    return lines


def notes(report: Report, width: int | None) -> list[Line]:
    return [line for note in report.notes for line in hanging([], [(note, "yellow")], width)]


def _idle_cost(report: Report, width: int | None) -> list[Line]:
    names, idle_count, cost = [], 0, 0.0
    for host in report.hosts:
        idle = [gpu for gpu in host.gpus or () if gpu.idle]
        if idle and host.usd_per_hour:
            whole = len(idle) == host.gpu_count
            names.append(host.name if whole else f"{host.name} GPU {','.join(str(gpu.index) for gpu in idle)}")
            idle_count += len(idle)
            cost += host.usd_per_hour * len(idle) / (host.gpu_count or 1)
    text = f"Idle and paid for: {count(idle_count, 'GPU')}, ${cost:,.2f} an hour ({some(names)})"
    return hanging([], [(text, "yellow")], width) if names else []
