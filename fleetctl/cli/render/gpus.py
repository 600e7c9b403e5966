"""The table of `gpus`: each GPU, and what holds its memory."""

from fleetctl.cli.render import summary
from fleetctl.cli.render.lines import Cell, Line, joined, stacked
from fleetctl.cli.render.tables import table
from fleetctl.cli.render.workers import (
    METER_HEADERS,
    SPARE_COLUMNS,
    fold_names,
    meters,
    unavailable_row,
    workers_and_tasks,
)
from fleetctl.report import Gpu, GpuHolder, HostReport, Report
from fleetctl.text import plain

_MOST_NAMED = 3


def _holder(holder: GpuHolder) -> str:
    name = plain(f"{holder.user}'s {holder.program or 'process'}") if holder.user else "others"
    return name if holder.used_mib is None else f"{name} ({holder.used_mib / 1024:.1f} GiB)"


def _others(gpu: Gpu) -> list[str]:
    named = [holder for holder in gpu.others or () if holder.user][:_MOST_NAMED]
    rest_mib = (gpu.others_mib or 0) - sum(holder.used_mib or 0 for holder in named)
    # The desktop and the driver use a little memory on an idle GPU.
    return [_holder(holder) for holder in named + [GpuHolder(None, None, rest_mib)] * (rest_mib >= 256)]


def _held_by(host: HostReport, gpu: Gpu) -> Line:
    holders = []
    if names := [worker.name for worker in workers_and_tasks(host) if gpu.index in worker.gpus and worker.pid]:
        holders.append(fold_names(names, host.name))
    holders += _others(gpu)
    line = joined((holder, "") for holder in holders)
    if gpu.problem:
        line.append((f"; {gpu.problem}" if holders else gpu.problem, "red"))
    if not line:
        line.append(("free", "green") if gpu.idle else ("?" if gpu.idle is None else "in use", ""))
    if gpu.shared_memory:
        line.append((" (memory shared with the CPU)", "dim"))
    return line


def gpu_table(report: Report, width: int | None) -> list[Line]:
    rows: list[list[Cell]] = []
    for host in report.hosts:
        if host.gpus:
            for gpu in host.gpus:
                rows.append([host.name, str(gpu.index), gpu.model or "?", *meters([gpu]), _held_by(host, gpu)])
        elif host.gpus is not None:
            rows.append([host.name, [("no NVIDIA GPU", "dim")]])
        elif host.state == "up":
            rows.append([host.name, [(host.reason or "", "red")]])
        elif host.state != "skipped":
            rows.append(unavailable_row(host))
    if not rows:
        return summary.uncounted(report, width)
    lines = table(["HOST", "GPU", "MODEL|cut", *METER_HEADERS, "HELD BY"], rows, width, SPARE_COLUMNS)
    return stacked(lines, summary.notes(report, width))
