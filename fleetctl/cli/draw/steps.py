"""What a command did, or would do."""

import collections
import re
from collections.abc import Sequence

from fleetctl.cli.draw import views
from fleetctl.cli.draw.screen import Cell, Line, table
from fleetctl.report import Report, Step
from fleetctl.text import count, some

MOST_ROWS = 40
"""Beyond this, hosts on which the same thing happened share a row."""

_VERBS = {
    ("start", True): ("started", "green"),
    ("start", None): ("start", "green"),
    ("start", False): ("failed", "red"),
    ("stop", True): ("stopped", "yellow"),
    ("stop", None): ("stop", "yellow"),
    ("stop", False): ("stop failed", "red"),
}


def _verb(step: Step) -> Line:
    return [_VERBS.get((step.action, step.ok), (step.action, "red" if step.ok is False else "dim"))]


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
        reason = re.sub(r"; \S+ was ", "; replaces one that was ", step.reason)
        groups[model(host, step), step.pool, step.action, step.ok, reason].append((host, step))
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
            f"would {action} {count(done[action, None], 'worker')}"
            for action in ("start", "stop")
            if done[action, None]
        ]
        return [(f"Dry run: {' and '.join(parts) or 'nothing to do'}.", "bold")]
    verbs = {"start": "started", "stop": "stopped"}
    parts = [f"{verb} {count(done[action, True], 'worker')}" for action, verb in verbs.items() if done[action, True]]
    parts += [f"{done[action, False]} failed to {action}" for action in verbs if done[action, False]]
    text = ", ".join(parts) or ("nothing to do" if report.ok else "nothing was changed")
    return [(text[0].upper() + text[1:] + ".", "bold")]


def changes(report: Report, width: int | None, quiet: bool, with_summary: bool = True) -> list[Line]:
    steps = [(host.name, step) for host in report.hosts for step in host.steps if not quiet or step.action != "hold"]
    rows = _rows(report, steps, width) if steps else []
    if quiet:
        return rows
    blocks = [rows, views.summary(report, width, steps=True) if with_summary else []]
    return [line for block in blocks if block for line in [*block, []]] + [
        _outcome(report, [step for _, step in steps])
    ]
