"""The table of steps that a command took, or would take in a dry run."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from fleetctl.cli.render import summary
from fleetctl.cli.render.lines import Cell, Line, hanging, stacked
from fleetctl.cli.render.tables import table
from fleetctl.cli.render.workers import fold_names
from fleetctl.report import Report, Step
from fleetctl.text import count, some

MOST_ROWS = 40
"""Above this many rows, equal steps on different hosts are merged into one row."""

_PAST_TENSE = {
    "start": "started",
    "restart": "restarted",
    "stop": "stopped",
    "copy": "copied",
    "put back": "put back",
    "restore": "restored",
    "setup": "set up",
    "drain": "drained",
    "undrain": "undrained",
    "collect": "collected",
    "release": "released",
}
_COUNTED_NOUNS = {
    "start": "worker",
    "restart": "worker",
    "put back": "worker",
    "stop": "worker",
    "drain": "host",
    "undrain": "host",
    "release": "host",
}


def _verb(step: Step) -> Line:
    if step.action not in _PAST_TENSE:
        return [(step.action, "red" if step.ok is False else "dim")]
    if step.ok is False:
        return [("failed" if step.action == "start" else f"{step.action} failed", "red")]
    return [
        (
            _PAST_TENSE[step.action] if step.ok else step.action,
            "yellow" if step.action in ("stop", "drain") else "green",
        )
    ]


def as_restarts(report: Report) -> Report:
    """Show each worker's stop and the start that follows it as one "restart" step."""
    return replace(report, hosts=tuple(replace(host, steps=_merge_restarts(host.steps)) for host in report.hosts))


def _merge_restarts(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Pair each start with the worker's last stop. A worker is started a second time only to be put back."""
    started: set[str | None] = set()
    merged: dict[int, Step] = {}
    stopped_at: dict[str | None, int] = {}
    for position, step in enumerate(steps):
        if step.action == "stop" and step.ok is not False:
            stopped_at[step.worker] = position
        elif step.action == "start" and step.worker in stopped_at:
            # Only cosmetic: the STEP column already says "restart", so the reason need not repeat it.
            reason = merged.pop(stopped_at.pop(step.worker)).reason.removeprefix("restart: ")
            remarks = step.reason.partition("; restart; ")[2]
            step = replace(step, action="restart", reason=f"{reason}; {remarks}" if remarks else reason)
        if steps[position].action == "start":
            step = replace(step, action="put back") if step.worker in started else step
            started.add(step.worker)
        merged[position] = step
    return tuple(merged.values())


class _HostStep(NamedTuple):
    host: str
    model: str
    step: Step


def _grouped(steps: Sequence[_HostStep], where: Callable[[_HostStep], Hashable]) -> list[list[_HostStep]]:
    """Group the steps that differ only in their worker and for which `where` gives the same key."""
    groups = collections.defaultdict(list)
    for item in steps:
        step = item.step
        groups[where(item), step.pool, step.action, step.ok, step.reason].append(item)
    return list(groups.values())


def _table(steps: Sequence[_HostStep], width: int | None) -> list[Line]:
    several_pools = len({item.step.pool for item in steps}) > 1

    def pool(step: Step) -> str:
        return step.pool if several_pools and step.pool else ""

    rows: list[list[Cell]] = []
    by_gpu = _grouped(steps, lambda item: (item.host, item.step.gpus))
    if len(by_gpu) <= MOST_ROWS:
        for group in by_gpu:
            host, model, step = group[0]
            names = fold_names([item.step.worker for item in group if item.step.worker], host)
            rows.append([host, ",".join(map(str, step.gpus)), model, pool(step), _verb(step), names, step.reason])
        return table(["HOST", "GPU", "MODEL|cut", "POOL", "STEP", "WORKERS", "WHY"], rows, width, spare=["MODEL|cut"])
    for group in _grouped(steps, lambda item: item.model):
        _, model, step = group[0]
        hosts = some(list(dict.fromkeys(item.host for item in group)), 3)
        why = [(f"{step.reason} ", ""), (f"on {hosts}", "dim")]
        rows.append([model, pool(step), _verb(step), f"{len(group):,}", why])
    return table(["MODEL|cut", "POOL", "STEP", ">COUNT", "WHY"], rows, width)


def _outcome(report: Report) -> str:
    tally = collections.Counter((step.action, step.ok) for host in report.hosts for step in host.steps)

    def counted(ok: bool | None) -> dict[str, str]:
        return {action: count(tally[action, ok], noun) for action, noun in _COUNTED_NOUNS.items() if tally[action, ok]}

    if report.dry_run:
        text = " and ".join(f"would {action} {amount}" for action, amount in counted(None).items())
        return f"Dry run: {text or ('nothing to do' if report.ok else 'nothing can be done')}."
    parts = [f"{_PAST_TENSE[action]} {amount}" for action, amount in counted(True).items()]
    parts += [f"{tally[action, False]} failed to {action}" for action in counted(False)]
    text = ", ".join(parts) or ("nothing to do" if report.ok else "no worker was started or stopped")
    return text.capitalize() + "."


def _notes(report: Report, width: int | None) -> list[Line]:
    return [line for note in report.notes for line in hanging([], [(note, "yellow")], width)]


def changes(report: Report, width: int | None, quiet: bool, with_summary: bool = True) -> list[Line]:
    steps = []
    for host in report.hosts:
        models = {gpu.index: gpu.model or "" for gpu in host.gpus or ()}
        for step in host.steps:
            if not quiet or step.action != "hold":
                steps.append(_HostStep(host.name, models.get(step.gpus[0], "") if step.gpus else "", step))
    rows = _table(steps, width)
    if quiet:
        return rows
    totals = summary.summary_table(report, width, with_starts=True) if with_summary else _notes(report, width)
    return stacked(rows, totals, [[(_outcome(report), "bold")]])
