"""The tables of `ps`: one row for each worker, or for each host."""

import collections
import string
from collections.abc import Iterable, Mapping, Sequence

from fleetctl.cli.render import summary
from fleetctl.cli.render.lines import Cell, Line, bar, joined, sparkline, stacked
from fleetctl.cli.render.tables import table
from fleetctl.plan.names import stem
from fleetctl.report import Gpu, HostReport, Report, Worker
from fleetctl.text import count, duration, some

UtilHistory = Mapping[str, Iterable[int | None]]
"""Recent GPU utilisation in percent, by host name."""
MOST_WORKER_ROWS = 40
"""Above this many rows, `ps` shows one row for each host instead of each worker."""

_STATES = {
    "running": "green",
    "starting": "cyan",
    "stopping": "yellow",
    "stopped": "yellow",
    "finished": "blue",
    "done": "blue",
}
METER_HEADERS = ["MEMORY|bar", ">GiB", "|util", ">UTIL"]
SPARE_COLUMNS = ["PID", "|util", "MEMORY|bar", "AGE", "GiB"]
_SPARE_WHEN_WATCHING = ["PID", "MEMORY|bar", "AGE", "|util", "GiB"]


def fold_names(names: Sequence[str], host: str) -> str:
    """Shorten nc-048b, nc-048c and nc-048d to nc-048[b-d], which also works as a selector."""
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


def meters(gpus: Sequence[Gpu], history: Iterable[int | None] | None = None) -> list[Cell]:
    """Memory and utilisation, each as a bar and a figure."""
    read = [gpu for gpu in gpus if gpu.total_mib and gpu.used_mib is not None]
    used, total = sum(gpu.used_mib or 0 for gpu in read), sum(gpu.total_mib or 0 for gpu in read)
    util = _mean([gpu.util for gpu in gpus])
    unknown = "?" if gpus else ""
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


def workers_and_tasks(host: HostReport) -> list[Worker]:
    return [*(host.workers or ()), *(host.tasks or ())]


def unavailable_row(host: HostReport) -> list[Cell]:
    style = "dim" if host.state == "skipped" else "red"
    return [[(host.name, style)], [(f"{host.state}: {host.reason}", style)]]


def _worker_cells(worker: Worker, with_pool: bool, with_rate: bool) -> list[Cell]:
    pool = (worker.pool or "?") if with_pool else ""
    age = "" if worker.age_s is None else duration(worker.age_s)
    rate = summary.amount(worker.per_hour) if with_rate else ""
    return [worker.name, pool, str(worker.port or ""), str(worker.pid or ""), age, rate, _state(worker)]


def _no_worker_note(host: HostReport, index: int | None, gpu: Gpu | None) -> Line:
    """The note beside a GPU that has no worker row of its own."""
    if gpu and gpu.problem:
        return [(gpu.problem, "red")]
    if sharing := [worker.name for worker in workers_and_tasks(host) if index in worker.gpus[1:]]:
        return [(f"with {some(sharing, 2)}", "dim")]
    return [(count(gpu.running, "other worker") if gpu and gpu.running else "no workers", "dim")]


def _worker_rows(host: HostReport, with_pool: bool, with_rate: bool, history: UtilHistory) -> list[list[Cell]]:
    if host.workers is None:
        return [unavailable_row(host)]
    gpus: dict[int | None, Gpu] = {gpu.index: gpu for gpu in host.gpus or ()}
    by_gpu: dict[int | None, list[Worker]] = {index: [] for index in gpus}
    for worker in workers_and_tasks(host):
        by_gpu.setdefault(worker.gpus[0] if worker.gpus else None, []).append(worker)
    rows: list[list[Cell]] = []
    for index, here in (by_gpu or {None: []}).items():
        gpu = gpus.get(index)
        lead: list[Cell] = ["-", ""] if index is None else [str(index), (gpu and gpu.model) or "?"]
        # The history covers the whole host, so only the host's first row shows it.
        lead += meters([gpu] if gpu else [], () if rows and history else history.get(host.name))
        if not here:
            rows.append(["", *lead, _no_worker_note(host, index, gpu)])
        for worker in here:
            rows.append(["", *lead, *_worker_cells(worker, with_pool, with_rate)])
            lead = [""] * len(lead)
    rows[0][0] = [(host.name, "bold")]
    if host.reason:
        rows.append(["", [(host.reason, "red")]])
    elif host.drained:
        rows.append(["", [("drained: nothing new starts here", "yellow")]])
    return rows


def _per_worker(hosts: Sequence[HostReport], width: int | None, history: UtilHistory, with_rates: bool) -> list[Line]:
    several_pools = len({worker.pool for host in hosts for worker in host.workers or ()}) > 1
    rows = [row for host in hosts for row in _worker_rows(host, several_pools, with_rates, history)]
    headers = [
        "HOST",
        "GPU",
        "MODEL|cut",
        *METER_HEADERS,
        "WORKER",
        "POOL",
        ">PORT",
        ">PID",
        ">AGE",
        ">UNITS/H",
        "STATE",
    ]
    return table(headers, rows, width, _SPARE_WHEN_WATCHING if history else SPARE_COLUMNS)


def _tally(host: HostReport) -> tuple[int, int | None]:
    """How many workers run, and how many are wanted. The latter is None if the GPUs' targets do not add up to it."""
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
        names = fold_names([worker.name for worker in workers if worker.state == state], host.name)
        notes.append((f"{names} {state}", _STATES.get(state, "red")))
    if outdated := sum(worker.outdated for worker in workers):
        notes.append((f"{outdated} outdated", "yellow"))
    if host.tasks:
        notes.append((count(len(host.tasks), "task"), "cyan"))
    return joined(notes)


def hardware(host: HostReport) -> str:
    models = collections.Counter(gpu.model or "?" for gpu in host.gpus or ())
    return " + ".join(f"{number} x {model}" for model, number in models.items()) or (
        "?" if host.gpus is None else "none"
    )


def _per_host(hosts: Sequence[HostReport], width: int | None, history: UtilHistory) -> list[Line]:
    rows: list[list[Cell]] = []
    for host in hosts:
        if host.workers is None:
            rows.append(unavailable_row(host))
            continue
        running, target = _tally(host)
        figure = f"{running}" if target is None else f"{running}/{target}"
        tally = [(figure, "yellow" if running < (target or 0) else "")]
        usage = meters(host.gpus or (), history.get(host.name))
        rows.append([host.name, hardware(host), *usage, tally, _notes(host)])
    headers = ["HOST", "GPUS|cut", *METER_HEADERS, ">WORKERS", "NOTES"]
    return table(headers, rows, width, _SPARE_WHEN_WATCHING if history else SPARE_COLUMNS)


def _needs_attention(host: HostReport) -> bool:
    running, target = _tally(host)
    return host.workers is None or bool(_notes(host)) or running < (target or 0)


def worker_table(
    report: Report, width: int | None, long: bool | None, history: UtilHistory | None = None, worst_first: bool = False
) -> list[Line]:
    """One row for each worker if `long`, or else for each host. None chooses by the size of the fleet."""
    hosts = [host for host in report.hosts if host.state != "skipped"]
    if worst_first:
        hosts.sort(key=lambda host: not _needs_attention(host))
    asked_for_long = long is True
    if long is None:
        long = sum(max(1, len(workers_and_tasks(host)), len(host.gpus or ())) for host in hosts) <= MOST_WORKER_ROWS
    return _per_worker(hosts, width, history or {}, asked_for_long) if long else _per_host(hosts, width, history or {})


def ps(report: Report, width: int | None, long: bool | None) -> list[Line]:
    return stacked(worker_table(report, width, long), summary.summary_table(report, width))
