"""The tables of ps, gpus, hosts and doctor."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from fleetctl.cli.draw import summary
from fleetctl.cli.draw.screen import Cell, Line, bar, hanging, sparkline, table
from fleetctl.report import Gpu, HostReport, Report, Worker
from fleetctl.text import count, duration, plain, some

if TYPE_CHECKING:
    from fleetctl.fleet.doctor import Check

History = Mapping[str, Iterable[int | None]]
MOST_WORKER_ROWS = 40
"""Beyond this, `ps` has a row for each host."""

_STATES = {
    "running": "green",
    "starting": "cyan",
    "stopping": "yellow",
    "stopped": "yellow",
    "finished": "blue",
    "done": "blue",
}
_METERS = ["MEMORY|bar", ">GiB", "|util", ">UTIL"]
_SPARE = ["PID", "|util", "MEMORY|bar", "AGE", "GiB"]
_SPARE_IN_A_WATCH = ["PID", "MEMORY|bar", "AGE", "|util", "GiB"]


def fold(names: Sequence[str], host: str) -> str:
    """nc-048b, nc-048c and nc-048d as nc-048[b-d], which is also a selector for them."""
    stem = host if host[-1].isdigit() else host + "-"
    letters = sorted(name[-1] for name in names if re.fullmatch(re.escape(stem) + "[a-z]", name))
    if len(letters) < 2:
        return " ".join(names)
    runs = re.findall(r"\S+", "".join(chr(code) if chr(code) in letters else " " for code in range(97, 123)))
    folded = "".join(run if len(run) < 3 else f"{run[0]}-{run[-1]}" for run in runs)
    rest = [name for name in names if name[:-1] != stem or name[-1] not in letters]
    return " ".join([f"{stem}[{folded}]", *(rest if len(rest) <= 4 else [f"and {len(rest):,} more"])])


def mean_util(host: HostReport) -> int | None:
    return _mean([gpu.util for gpu in host.gpus or ()])


def _mean(values: Sequence[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return round(sum(known) / len(known)) if known else None


def _meters(cards: Sequence[Gpu], history: Iterable[int | None] | None = None) -> list[Cell]:
    """Memory and utilisation, each as a bar and a figure."""
    read = [card for card in cards if card.total_mib and card.used_mib is not None]
    used, total = sum(card.used_mib or 0 for card in read), sum(card.total_mib or 0 for card in read)
    util = _mean([card.util for card in cards])
    unknown = "?" if cards else ""
    return [
        bar(used / total, 8, "yellow" if used > 0.92 * total else "cyan") if read else "",
        f"{used / 1024:.0f}/{total / 1024:.0f}" if read else unknown,
        sparkline(history) if history is not None else "" if util is None else bar(util / 100, 5, "green"),
        unknown if util is None else f"{util}%",
    ]


def _state(worker: Worker) -> Line:
    adopted = worker.adopted and worker.state == "running"
    line = [("adopted" if adopted else worker.state, _STATES.get(worker.state, "red"))]
    notes = [
        f"exit {worker.exit_code}" if worker.state in ("backoff", "failed") and worker.exit_code is not None else "",
        count(worker.restarts, "restart") if worker.restarts else "",
        "outdated" if worker.outdated else "",
    ]
    return line + [(f", {note}", "yellow") for note in notes if note]


def _absent(host: HostReport) -> list[Cell]:
    style = "dim" if host.state == "skipped" else "red"
    return [[(host.name, style)], [(f"{host.state}: {host.reason}", style)]]


def _per_worker(hosts: Sequence[HostReport], width: int | None, history: History) -> list[Line]:
    several = len({worker.pool for host in hosts for worker in host.workers or ()}) > 1
    rows: list[list[Cell]] = []
    for host in hosts:
        if host.workers is None:
            rows.append(_absent(host))
            continue
        first, cards = len(rows), {gpu.index: gpu for gpu in host.gpus or ()}
        places: dict[int | None, list[Worker]] = {index: [] for index in cards}
        for worker in (*host.workers, *(host.tasks or ())):
            places.setdefault(worker.gpus[0] if worker.gpus else None, []).append(worker)
        for index, here in (places or {None: []}).items():
            card = cards.get(index) if index is not None else None
            sharing = [w.name for others in places.values() for w in others if index in w.gpus[1:]]
            lead: list[Cell] = [
                "-" if index is None else str(index),
                (card and card.model) or ("" if index is None else "?"),
            ]
            # The history is the host's, so it stands on the host's first row.
            lead += _meters([card] if card else [], history.get(host.name) if len(rows) == first or not history else ())
            for worker in here:
                age = "" if worker.age_s is None else duration(worker.age_s)
                facts = [worker.pool or "?" if several else "", str(worker.port or ""), str(worker.pid or ""), age]
                rows.append(["", *lead, worker.name, *facts, _state(worker)])
                lead = [""] * len(lead)
            if not here:
                others = count(card.running, "other worker") if card and card.running else "no workers"
                what = (card and card.problem) or (f"with {some(sharing, 2)}" if sharing else others)
                rows.append(["", *lead, [(what, "red" if card and card.problem else "dim")]])
        rows[first][0] = [(host.name, "bold")]
        if host.reason or host.drained:
            rows.append(["", [(host.reason or "drained: nothing new starts here", "red" if host.reason else "yellow")]])
    headers = ["HOST", "GPU", "MODEL|cut", *_METERS, "WORKER", "POOL", ">PORT", ">PID", ">AGE", "STATE"]
    return table(headers, rows, width, _SPARE_IN_A_WATCH if history else _SPARE)


def _tally(host: HostReport) -> tuple[int, int | None]:
    """Workers running, and wanted. The latter is None where the cards do not tell it."""
    workers = host.workers or ()
    running = sum(worker.state in ("running", "starting") for worker in workers)
    targets = [gpu.target for gpu in host.gpus or ()]
    simple = targets and None not in targets and all(len(worker.gpus) == 1 for worker in workers)
    return running, sum(filter(None, targets)) if simple else None


def _notes(host: HostReport) -> Line:
    workers = host.workers or ()
    notes = [("drained", "yellow")] if host.drained else []
    notes += [(host.reason, "red")] if host.reason else []
    notes += [(f"GPU {gpu.index}: {gpu.problem}", "red") for gpu in host.gpus or () if gpu.problem]
    for state in dict.fromkeys(worker.state for worker in workers if worker.state != "running"):
        names = fold([worker.name for worker in workers if worker.state == state], host.name)
        notes.append((f"{names} {state}", _STATES.get(state, "red")))
    if outdated := sum(worker.outdated for worker in workers):
        notes.append((f"{outdated} outdated", "yellow"))
    if host.tasks:
        notes.append((count(len(host.tasks), "task"), "cyan"))
    return [piece for note in notes for piece in ((", ", ""), note)][1:]


def _per_host(hosts: Sequence[HostReport], width: int | None, history: History) -> list[Line]:
    rows: list[list[Cell]] = []
    for host in hosts:
        if host.workers is None:
            rows.append(_absent(host))
            continue
        models = collections.Counter(gpu.model or "?" for gpu in host.gpus or ())
        cards = " + ".join(f"{number} x {model}" for model, number in models.items())
        running, target = _tally(host)
        tally = [
            (f"{running}" if target is None else f"{running}/{target}", "yellow" if running < (target or 0) else "")
        ]
        meters = _meters(host.gpus or (), history.get(host.name))
        rows.append([host.name, cards or ("?" if host.gpus is None else "none"), *meters, tally, _notes(host)])
    return table(
        ["HOST", "GPUS|cut", *_METERS, ">WORKERS", "NOTES"], rows, width, _SPARE_IN_A_WATCH if history else _SPARE
    )


def _troubled(host: HostReport) -> bool:
    running, target = _tally(host)
    return host.workers is None or bool(_notes(host)) or running < (target or 0)


def workers(
    report: Report, width: int | None, long: bool | None, history: History | None = None, worst_first: bool = False
) -> list[Line]:
    hosts = [host for host in report.hosts if host.state != "skipped"]
    if worst_first:
        hosts.sort(key=lambda host: not _troubled(host))
    if long is None:
        sizes = (max(1, len(host.workers or ()) + len(host.tasks or ()), len(host.gpus or ())) for host in hosts)
        long = sum(sizes) <= MOST_WORKER_ROWS
    return (_per_worker if long else _per_host)(hosts, width, history or {}) if hosts else []


def ps(report: Report, width: int | None, long: bool | None) -> list[Line]:
    rows, foot = workers(report, width, long), summary.table_of(report, width)
    return [*rows, *([[]] if rows and foot else []), *foot]


def gpus(report: Report, width: int | None) -> list[Line]:
    rows: list[list[Cell]] = []
    for host in report.hosts:
        if host.gpus is None and host.state != "skipped":
            rows.append([host.name, [(host.reason or "", "red")]] if host.state == "up" else _absent(host))
        elif host.gpus == ():
            rows.append([host.name, [("no NVIDIA GPU", "dim")]])
        for gpu in host.gpus or ():
            names = [w.name for w in (*(host.workers or ()), *(host.tasks or ())) if gpu.index in w.gpus and w.pid]
            # The desktop and the driver hold a little on an idle card.
            others = f"others ({gpu.others_mib / 1024:.1f} GiB)" if gpu.others_mib and gpu.others_mib >= 256 else ""
            holders = ", ".join(filter(None, (fold(names, host.name), others)))
            held: Line = (
                [(holders, "")] if holders or gpu.problem else [("free" if gpu.used_mib is not None else "?", "green")]
            )
            held += [(("; " if holders else "") + gpu.problem, "red")] if gpu.problem else []
            held += [(" (memory shared with the CPU)", "dim")] if gpu.shared_memory else []
            rows.append([host.name, str(gpu.index), gpu.model or "?", *_meters([gpu]), held])
    return (
        table(["HOST", "GPU", "MODEL|cut", *_METERS, "HELD BY"], rows, width, _SPARE)
        if rows
        else summary.uncounted(report, width)
    )


def hosts(report: Report, width: int | None) -> list[Line]:
    usable = [host for host in report.hosts if host.state != "skipped"]
    rows: list[list[Cell]] = []
    for host in usable:
        address = f"[{host.address}]" if ":" in (host.address or "") else host.address
        login = "local" if host.port is None else f"{host.user}@{address}:{host.port}"
        price = "" if host.usd_per_hour is None else f"{host.usd_per_hour:.2f}"
        rows.append(
            [host.name, plain(login), host.listed_gpus or "", price, host.source or "", plain(" ".join(host.tags))]
        )
    lines = table(["HOST", "LOGIN", "GPUS", ">$/H", "SOURCE", "TAGS"], rows, width, ["SOURCE", "GPUS"]) if rows else []
    reasons: dict[str, list[str]] = collections.defaultdict(list)
    for host in report.hosts:
        if host.state == "skipped":
            reasons[host.reason or ""].append(host.name)
    cost = sum(host.usd_per_hour or 0 for host in usable)
    lines += [[]] if lines else []
    lines.append([(count(len(usable), "host") + (f", ${cost:,.2f} an hour." if cost else "."), "bold")])
    for reason, names in reasons.items():
        lines += hanging([("Left out: ", "dim")], f"{some(names, 12)}: {plain(reason)}", width)
    return lines


def checks(results: Sequence["Check"], notes: Sequence[str], width: int | None) -> list[Line]:
    rows: list[list[Cell]] = [[[("✓", "green") if c.ok else ("✗", "red")], c.name, c.detail] for c in results]
    return table(["", "", ""], rows, width) + [
        line for note in notes for line in hanging([("! ", "yellow")], note, width)
    ]
