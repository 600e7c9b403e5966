"""The tables of ps, gpus, hosts and doctor."""

import collections
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from fleetctl.cli.draw import summary
from fleetctl.cli.draw.screen import Cell, Line, bar, hanging, joined, sparkline, stacked
from fleetctl.cli.draw.tables import table
from fleetctl.plan.names import stem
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
    prefix = stem(host)
    letters = [name[-1] for name in names if name[:-1] == prefix and name[-1] in string.ascii_lowercase]
    if len(letters) < 2:
        return " ".join(names)
    runs = "".join(letter if letter in letters else " " for letter in string.ascii_lowercase).split()
    folded = "".join(run if len(run) < 3 else f"{run[0]}-{run[-1]}" for run in runs)
    rest = [name for name in names if name[:-1] != prefix or name[-1] not in letters]
    if len(rest) > 4:
        rest = [f"and {len(rest):,} more"]
    return " ".join([f"{prefix}[{folded}]", *rest])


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
    busy: Cell = ""
    if history is not None:
        busy = sparkline(history)
    elif util is not None:
        busy = bar(util / 100, 5, "green")
    return [
        bar(used / total, 8, "yellow" if used > 0.92 * total else "cyan") if read else "",
        f"{used / 1024:.0f}/{total / 1024:.0f}" if read else unknown,
        busy,
        unknown if util is None else f"{util}%",
    ]


def _state(worker: Worker) -> Line:
    adopted = worker.adopted and worker.state == "running"
    line = [("adopted" if adopted else worker.state, _STATES.get(worker.state, "red"))]
    if worker.state in ("backoff", "failed") and worker.exit_code is not None:
        line.append((f", exit {worker.exit_code}", "yellow"))
    if worker.restarts:
        line.append((f", {count(worker.restarts, 'restart')}", "yellow"))
    if worker.outdated:
        line.append((", outdated", "yellow"))
    return line


def _occupants(host: HostReport) -> list[Worker]:
    return [*(host.workers or ()), *(host.tasks or ())]


def _absent(host: HostReport) -> list[Cell]:
    style = "dim" if host.state == "skipped" else "red"
    return [[(host.name, style)], [(f"{host.state}: {host.reason}", style)]]


def _worker_cells(worker: Worker, with_pool: bool) -> list[Cell]:
    pool = (worker.pool or "?") if with_pool else ""
    age = "" if worker.age_s is None else duration(worker.age_s)
    return [worker.name, pool, str(worker.port or ""), str(worker.pid or ""), age, _state(worker)]


def _vacancy(host: HostReport, index: int | None, card: Gpu | None) -> Line:
    """What stands beside a card that is no worker's first."""
    if card and card.problem:
        return [(card.problem, "red")]
    if sharing := [worker.name for worker in _occupants(host) if index in worker.gpus[1:]]:
        return [(f"with {some(sharing, 2)}", "dim")]
    return [(count(card.running, "other worker") if card and card.running else "no workers", "dim")]


def _worker_rows(host: HostReport, with_pool: bool, history: History) -> list[list[Cell]]:
    if host.workers is None:
        return [_absent(host)]
    cards: dict[int | None, Gpu] = {gpu.index: gpu for gpu in host.gpus or ()}
    by_card: dict[int | None, list[Worker]] = {index: [] for index in cards}
    for worker in _occupants(host):
        by_card.setdefault(worker.gpus[0] if worker.gpus else None, []).append(worker)
    rows: list[list[Cell]] = []
    for index, here in (by_card or {None: []}).items():
        card = cards.get(index)
        lead: list[Cell] = ["-", ""] if index is None else [str(index), (card and card.model) or "?"]
        # The history is the host's, so it stands on the host's first row.
        lead += _meters([card] if card else [], () if rows and history else history.get(host.name))
        if not here:
            rows.append(["", *lead, _vacancy(host, index, card)])
        for worker in here:
            rows.append(["", *lead, *_worker_cells(worker, with_pool)])
            lead = [""] * len(lead)
    rows[0][0] = [(host.name, "bold")]
    if host.reason:
        rows.append(["", [(host.reason, "red")]])
    elif host.drained:
        rows.append(["", [("drained: nothing new starts here", "yellow")]])
    return rows


def _per_worker(hosts: Sequence[HostReport], width: int | None, history: History) -> list[Line]:
    several_pools = len({worker.pool for host in hosts for worker in host.workers or ()}) > 1
    rows = [row for host in hosts for row in _worker_rows(host, several_pools, history)]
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
    notes = []
    if host.drained:
        notes.append(("drained", "yellow"))
    if host.reason:
        notes.append((host.reason, "red"))
    notes += [(f"GPU {gpu.index}: {gpu.problem}", "red") for gpu in host.gpus or () if gpu.problem]
    for state in dict.fromkeys(worker.state for worker in workers if worker.state != "running"):
        names = fold([worker.name for worker in workers if worker.state == state], host.name)
        notes.append((f"{names} {state}", _STATES.get(state, "red")))
    if outdated := sum(worker.outdated for worker in workers):
        notes.append((f"{outdated} outdated", "yellow"))
    if host.tasks:
        notes.append((count(len(host.tasks), "task"), "cyan"))
    return joined(notes)


def _per_host(hosts: Sequence[HostReport], width: int | None, history: History) -> list[Line]:
    rows: list[list[Cell]] = []
    for host in hosts:
        if host.workers is None:
            rows.append(_absent(host))
            continue
        models = collections.Counter(gpu.model or "?" for gpu in host.gpus or ())
        cards = " + ".join(f"{number} x {model}" for model, number in models.items())
        running, target = _tally(host)
        figure = f"{running}" if target is None else f"{running}/{target}"
        tally = [(figure, "yellow" if running < (target or 0) else "")]
        meters = _meters(host.gpus or (), history.get(host.name))
        rows.append([host.name, cards or ("?" if host.gpus is None else "none"), *meters, tally, _notes(host)])
    headers = ["HOST", "GPUS|cut", *_METERS, ">WORKERS", "NOTES"]
    return table(headers, rows, width, _SPARE_IN_A_WATCH if history else _SPARE)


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
        long = sum(max(1, len(_occupants(host)), len(host.gpus or ())) for host in hosts) <= MOST_WORKER_ROWS
    draw = _per_worker if long else _per_host
    return draw(hosts, width, history or {})


def ps(report: Report, width: int | None, long: bool | None) -> list[Line]:
    return stacked(workers(report, width, long), summary.table_of(report, width))


def _held_by(host: HostReport, gpu: Gpu) -> Line:
    holders = []
    if names := [worker.name for worker in _occupants(host) if gpu.index in worker.gpus and worker.pid]:
        holders.append(fold(names, host.name))
    # The desktop and the driver hold a little on an idle card.
    if gpu.others_mib and gpu.others_mib >= 256:
        holders.append(f"others ({gpu.others_mib / 1024:.1f} GiB)")
    line = joined((holder, "") for holder in holders)
    if gpu.problem:
        line.append((f"; {gpu.problem}" if holders else gpu.problem, "red"))
    if not line:
        line.append(("?" if gpu.used_mib is None else "free", "green"))
    if gpu.shared_memory:
        line.append((" (memory shared with the CPU)", "dim"))
    return line


def gpus(report: Report, width: int | None) -> list[Line]:
    rows: list[list[Cell]] = []
    for host in report.hosts:
        if host.gpus:
            for gpu in host.gpus:
                rows.append([host.name, str(gpu.index), gpu.model or "?", *_meters([gpu]), _held_by(host, gpu)])
        elif host.gpus is not None:
            rows.append([host.name, [("no NVIDIA GPU", "dim")]])
        elif host.state == "up":
            rows.append([host.name, [(host.reason or "", "red")]])
        elif host.state != "skipped":
            rows.append(_absent(host))
    if not rows:
        return summary.uncounted(report, width)
    return table(["HOST", "GPU", "MODEL|cut", *_METERS, "HELD BY"], rows, width, _SPARE)


def _login(host: HostReport) -> str:
    """The user and the port are unknown where ssh's config cannot be read."""
    if host.address == "local" and host.port is None:
        return "local"
    user = f"{host.user}@" if host.user else ""
    address = f"[{host.address}]" if ":" in (host.address or "") else host.address
    port = f":{host.port}" if host.port else ""
    return f"{user}{address}{port}"


def _listed_row(host: HostReport) -> list[Cell]:
    price = "" if host.usd_per_hour is None else f"{host.usd_per_hour:.2f}"
    tags = plain(" ".join(host.tags))
    return [host.name, plain(_login(host)), host.listed_gpus or "", price, host.source or "", tags]


def hosts(report: Report, width: int | None) -> list[Line]:
    usable = [host for host in report.hosts if host.state != "skipped"]
    cost = sum(host.usd_per_hour or 0 for host in usable)
    foot = [[(count(len(usable), "host") + (f", ${cost:,.2f} an hour." if cost else "."), "bold")]]
    reasons: dict[str, list[str]] = collections.defaultdict(list)
    for host in report.hosts:
        if host.state == "skipped":
            reasons[host.reason or ""].append(host.name)
    for reason, names in reasons.items():
        foot += hanging([("Left out: ", "dim")], f"{some(names, 12)}: {plain(reason)}", width)
    rows = [_listed_row(host) for host in usable]
    return stacked(table(["HOST", "LOGIN", "GPUS", ">$/H", "SOURCE", "TAGS"], rows, width, ["SOURCE", "GPUS"]), foot)


def checks(results: Sequence["Check"], notes: Sequence[str], width: int | None) -> list[Line]:
    rows: list[list[Cell]] = []
    for check in results:
        mark = ("✓", "green") if check.ok else ("✗", "red")
        rows.append([[mark], check.name, check.detail])
    lines = table(["", "", ""], rows, width)
    for note in notes:
        lines += hanging([("! ", "yellow")], note, width)
    return lines
