"""What a command did, or would do."""

import collections
from collections.abc import Sequence

from msgspec.structs import replace

from fleetctl.cli.draw import summary, views
from fleetctl.cli.draw.screen import Cell, Line, table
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
    hosts = []
    for host in report.hosts:
        stops = {step.worker: step for step in host.steps if step.action == "stop" and step.ok is not False}
        starts = {step.worker for step in host.steps if step.action == "start"}
        steps = [
            replace(step, action="restart", reason=stops[step.worker].reason.removeprefix("restart: "))
            if step.action == "start" and step.worker in stops
            else step
            for step in host.steps
            if not (step is stops.get(step.worker) and step.worker in starts)
        ]
        hosts.append(replace(host, steps=tuple(steps)))
    return replace(report, hosts=tuple(hosts))


def _rows(report: Report, steps: list[tuple[str, Step]], width: int | None) -> list[Line]:
    pools = len({step.pool for _, step in steps}) > 1
    groups: dict[object, list[tuple[str, Step]]] = collections.defaultdict(list)
    for host, step in steps:
        groups[host, step.pool, step.gpus, step.action, step.ok, step.reason].append((host, step))
    models = {(host.name, gpu.index): gpu.model for host in report.hosts for gpu in host.gpus or ()}

    def model(host: str, step: Step) -> str:
        return (models.get((host, step.gpus[0])) or "") if step.gpus else ""

    if len(groups) <= MOST_ROWS:
        rows: list[list[Cell]] = []
        for (host, step), *rest in groups.values():
            names = views.fold([s.worker for s in (step, *(other for _, other in rest)) if s.worker], host)
            place = [host, ",".join(map(str, step.gpus)), model(host, step), step.pool or "" if pools else ""]
            rows.append([*place, _verb(step), names, step.reason])
        return table(["HOST", "GPU", "MODEL|cut", "POOL", "STEP", "WORKERS", "WHY"], rows, width, spare=["MODEL|cut"])
    groups.clear()
    for host, step in steps:
        groups[model(host, step), step.pool, step.action, step.ok, step.reason].append((host, step))
    rows = []
    for key, members in groups.items():
        host, step = members[0]
        hosts = some(list(dict.fromkeys(name for name, _ in members)), 3)
        why: Line = [(f"{key[-1]} ", ""), (f"on {hosts}", "dim")]  # type: ignore[index]
        rows.append([model(host, step), step.pool or "" if pools else "", _verb(step), f"{len(members):,}", why])
    return table(["MODEL|cut", "POOL", "STEP", ">COUNT", "WHY"], rows, width)


def _outcome(report: Report, steps: Sequence[Step]) -> Line:
    done = collections.Counter((step.action, step.ok) for step in steps)
    if report.dry_run:
        parts = [
            f"would {action} {count(done[action, None], noun)}"
            for action, noun in _COUNTED.items()
            if done[action, None]
        ]
        return [
            (f"Dry run: {' and '.join(parts) or ('nothing to do' if report.ok else 'nothing can be done')}.", "bold")
        ]
    parts = [
        f"{_PAST[action]} {count(done[action, True], noun)}" for action, noun in _COUNTED.items() if done[action, True]
    ]
    parts += [f"{done[action, False]} failed to {action}" for action in _COUNTED if done[action, False]]
    text = ", ".join(parts) or ("nothing to do" if report.ok else "no worker was started or stopped")
    return [(text[0].upper() + text[1:] + ".", "bold")]


def changes(report: Report, width: int | None, quiet: bool, with_summary: bool = True) -> list[Line]:
    steps = [(host.name, step) for host in report.hosts for step in host.steps if not quiet or step.action != "hold"]
    rows = _rows(report, steps, width) if steps else []
    if quiet:
        return rows
    blocks = [rows, summary.table_of(report, width, steps=True) if with_summary else []]
    return [line for block in blocks if block for line in [*block, []]] + [
        _outcome(report, [step for _, step in steps])
    ]
