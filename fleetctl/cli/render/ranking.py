"""The table of `ps --by host`: hosts in the order of their work, with their load and what limits them."""

from fleetctl.cli.render import summary
from fleetctl.cli.render.lines import Cell, Line, hanging, joined, stacked
from fleetctl.cli.render.tables import table
from fleetctl.cli.render.workers import hardware, mean_util, unavailable_row
from fleetctl.report import HostReport, Rate, Report
from fleetctl.telemetry.host_rates import ranked

_HEADERS = [
    *("HOST", "POOL", "GPUS|cut", ">WORKERS", ">$/H", ">UNITS/H", ">UNITS/$"),
    *(">UTIL", ">CPU", ">RAM GiB", ">POWER", ">TEMP", "LIMIT"),
]
_SPARE = ["WORKERS", "$/H", "POWER", "TEMP", "RAM GiB", "UTIL", "CPU"]
_LIMIT_STYLES = {"gpu": "green", "heat": "red"}


def _load(host: HostReport) -> list[Cell]:
    cpu, memory, util = host.cpu, host.memory, mean_util(host)
    watts = [gpu.power_w for gpu in host.gpus or ()]
    hottest = max((gpu.temp_c for gpu in host.gpus or () if gpu.temp_c is not None), default=None)
    return [
        "" if util is None else f"{util}%",
        f"{'?' if cpu.used is None else format(cpu.used, '.1f')}/{round(cpu.cores, 1):g}" if cpu else "?",
        f"{memory.used_mib / 1024:.0f}/{memory.total_mib / 1024:.0f}" if memory else "?",
        f"{sum(filter(None, watts)):,.0f} W" if watts and None not in watts else "",
        "" if hottest is None else f"{hottest} C",
    ]


def _verdict(host: HostReport) -> Line:
    words = [(host.limit, _LIMIT_STYLES.get(host.limit, "yellow"))] if host.limit else []
    words += [(f"{host.behind:.0%} behind", "red")] if host.behind else []
    return joined(words) or [("-", "dim")]


def _row(host: HostReport, rate: Rate | None, with_pool: bool) -> list[Cell]:
    if host.workers is None:
        return unavailable_row(host)
    running = sum(w.state in ("starting", "running") for w in host.workers if rate is None or w.pool == rate.pool)
    return [
        [(host.name, "bold")],
        rate.pool if rate and with_pool else "",
        hardware(host),
        str(running),
        "" if host.usd_per_hour is None else f"{host.usd_per_hour:,.2f}",
        (summary.amount(rate.per_hour) or "?") if rate else "",
        summary.amount(rate.per_usd) if rate else "",
        *_load(host),
        _verdict(host),
    ]


def ranking_table(report: Report, width: int | None) -> list[Line]:
    hosts = ranked([host for host in report.hosts if host.state != "skipped"])
    several_pools = len({rate.pool for _, rate in hosts if rate}) > 1
    lines = table(_HEADERS, [_row(host, rate, several_pools) for host, rate in hosts], width, _SPARE)
    if any(host.behind for host, _ in hosts):
        lines += hanging([], [("Behind: less work on each GPU than on other hosts' GPUs of that model.", "dim")], width)
    if any(host.workers for host, _ in hosts) and not any(rate for _, rate in hosts):
        hint = "Nothing is ranked, because no running worker's pool has a `progress` pattern."
        lines += hanging([], [(hint, "dim")], width)
    return lines


def ps_by_host(report: Report, width: int | None) -> list[Line]:
    return stacked(ranking_table(report, width), summary.summary_table(report, width))
