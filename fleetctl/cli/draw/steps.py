"""What a command did, or would do."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from fleetctl.cli.draw import summary, views
from fleetctl.cli.draw.screen import Cell, Line, stacked
from fleetctl.cli.draw.tables import table
from fleetctl.report import Report, Step
from fleetctl.text import count, some

MOST_ROWS = 40
"""Beyond this, hosts on which the same thing happened share a row."""

_PAST = {
    "start": "started",
    "restart": "restarted",
    "stop": "stopped",
    "copy": "copied",
    "setup": "set up",
    "drain": "drained",
    "undrain": "undrained",
}
_COUNTED = {"start": "worker", "restart": "worker", "stop": "worker", "drain": "host", "undrain": "host"}


def _verb(step: Step) -> Line:
    if step.action not in _PAST:
        return [(step.action, "red" if step.ok is False else "dim")]
    if step.ok is False:
        return [("failed" if step.action == "start" else f"{step.action} failed", "red")]
    return [(_PAST[step.action] if step.ok else step.action, "yellow" if step.action in ("stop", "drain") else "green")]


def as_restarts(report: Report) -> Report:
    """To a person, a stop and the start that follows it are one step."""
    return replace(report, hosts=tuple(replace(host, steps=_paired(host.steps)) for host in report.hosts))


def _paired(steps: Sequence[Step]) -> tuple[Step, ...]:
    stops = {step.worker: step for step in steps if step.action == "stop" and step.ok is not False}
    restarted = {step.worker for step in steps if step.action == "start" and step.worker in stops}
    paired = []
    for step in steps:
        if step.worker not in restarted:
            paired.append(step)
        elif step.action == "start":
            paired.append(replace(step, action="restart", reason=stops[step.worker].reason.removeprefix("restart: ")))
        elif step is not stops[step.worker]:
            paired.append(step)
    return tuple(paired)


class _Placed(NamedTuple):
    host: str
    model: str
    step: Step


def _grouped(steps: Sequence[_Placed], where: Callable[[_Placed], Hashable]) -> list[list[_Placed]]:
    """Steps that are alike, and in the same place."""
    groups = collections.defaultdict(list)
    for placed in steps:
        step = placed.step
        groups[where(placed), step.pool, step.action, step.ok, step.reason].append(placed)
    return list(groups.values())


def _table(steps: Sequence[_Placed], width: int | None) -> list[Line]:
    several_pools = len({placed.step.pool for placed in steps}) > 1

    def pool(step: Step) -> str:
        return step.pool if several_pools and step.pool else ""

    rows: list[list[Cell]] = []
    by_card = _grouped(steps, lambda placed: (placed.host, placed.step.gpus))
    if len(by_card) <= MOST_ROWS:
        for group in by_card:
            host, model, step = group[0]
            names = views.fold([placed.step.worker for placed in group if placed.step.worker], host)
            rows.append([host, ",".join(map(str, step.gpus)), model, pool(step), _verb(step), names, step.reason])
        return table(["HOST", "GPU", "MODEL|cut", "POOL", "STEP", "WORKERS", "WHY"], rows, width, spare=["MODEL|cut"])
    for group in _grouped(steps, lambda placed: placed.model):
        _, model, step = group[0]
        hosts = some(list(dict.fromkeys(placed.host for placed in group)), 3)
        why = [(f"{step.reason} ", ""), (f"on {hosts}", "dim")]
        rows.append([model, pool(step), _verb(step), f"{len(group):,}", why])
    return table(["MODEL|cut", "POOL", "STEP", ">COUNT", "WHY"], rows, width)


def _outcome(report: Report) -> str:
    tally = collections.Counter((step.action, step.ok) for host in report.hosts for step in host.steps)

    def counted(ok: bool | None) -> dict[str, str]:
        return {action: count(tally[action, ok], noun) for action, noun in _COUNTED.items() if tally[action, ok]}

    if report.dry_run:
        text = " and ".join(f"would {action} {amount}" for action, amount in counted(None).items())
        return f"Dry run: {text or ('nothing to do' if report.ok else 'nothing can be done')}."
    parts = [f"{_PAST[action]} {amount}" for action, amount in counted(True).items()]
    parts += [f"{tally[action, False]} failed to {action}" for action in counted(False)]
    text = ", ".join(parts) or ("nothing to do" if report.ok else "no worker was started or stopped")
    return text.capitalize() + "."


def changes(report: Report, width: int | None, quiet: bool, with_summary: bool = True) -> list[Line]:
    steps = []
    for host in report.hosts:
        models = {gpu.index: gpu.model or "" for gpu in host.gpus or ()}
        for step in host.steps:
            if not quiet or step.action != "hold":
                steps.append(_Placed(host.name, models.get(step.gpus[0], "") if step.gpus else "", step))
    rows = _table(steps, width)
    if quiet:
        return rows
    totals = summary.table_of(report, width, steps=True) if with_summary else []
    return stacked(rows, totals, [[(_outcome(report), "bold")]])
