"""Turning the ledger's slots into plots. All positions are percentages, so that a plot fits any width."""

import collections
import datetime
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fleetctl.report import Period
from fleetctl.store.ledger import Point
from fleetctl.telemetry.period import Span

_MOST_BARS = 300
_MOST_TICKS = 7
_TICK_STEPS_S = (60, 300, 600, 1800, 3600, 7200, 14400, 21600, 43200, 86400, 172800, 432000, 1296000)
Steps = list[tuple[float, float, float]]
"""A value from one time to another, for each time at which it is known."""


class Curve(NamedTuple):
    label: str
    line: str
    area: str
    """Paths in SVG's notation. Both break off where nothing is known."""


class Plot(NamedTuple):
    title: str
    kind: str
    curves: list[Curve]
    levels: list[tuple[float, str]]


def across(period: Period, at: float) -> float:
    return round(100 * (at - period.since) / (period.until - period.since), 3)


def ticks(period: Period) -> list[tuple[float, str]]:
    """Round local times."""
    length_s = period.until - period.since
    step = next((s for s in _TICK_STEPS_S if length_s / s <= _MOST_TICKS), 86400 * math.ceil(length_s / 86400 / 6))
    moment = datetime.datetime.fromtimestamp(period.since).replace(hour=0, minute=0, second=0, microsecond=0)
    found = []
    while moment.timestamp() < period.until:
        if 3 <= (place := across(period, moment.timestamp())) <= 97:
            found.append((place, f"{moment:%H:%M}" if moment.hour or moment.minute else f"{moment:%b} {moment.day}"))
        moment += datetime.timedelta(seconds=step)
    return found


def _short(value: float) -> str:
    size, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if value >= pair[0]), (1, ""))
    return f"{value / size:g}{suffix}"


def _dollars(value: float) -> str:
    return f"${value:,.0f}" if value == int(value) else f"${value:.2f}" if value >= 0.01 else f"${value:g}"


def _curve(period: Period, label: str, steps: Steps, top: float) -> Curve:
    runs: list[list[tuple[float, float]]] = []
    for began, ended, value in steps:
        left, right, height = across(period, began), across(period, ended), round(100 - 100 * value / top, 2)
        if not runs or runs[-1][-1][0] != left:
            runs.append([])
        runs[-1] += [(left, height), (right, height)]
    lines = ["M" + " ".join(f"{x:g},{y:g}" for x, y in run) for run in runs]
    areas = (f"{line}V100H{run[0][0]:g}Z" for line, run in zip(lines, runs, strict=True))
    return Curve(label, "".join(lines), "".join(areas))


def _plot(period: Period, title: str, kind: str, curves: Mapping[str, Steps], show: Callable[[float], str]) -> Plot:
    highest = max((value for steps in curves.values() for *_, value in steps), default=0) or 1
    power = 10.0 ** math.floor(math.log10(highest / 4))
    unit = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= highest / 4)
    unit = max(unit, 1) if kind == "workers" else unit
    count = math.floor(highest / unit * 1.02) + 1
    levels = [(100 - 100 * level / count, show(round(level * unit, 9))) for level in range(count + 1)]
    return Plot(title, kind, [_curve(period, name, s, count * unit) for name, s in curves.items() if s], levels)


def plots(period: Period, points: Sequence[Point], observed: Sequence[Span], step: int) -> list[Plot]:
    """A bar's value is its sum over the time that was observed in it, and it is drawn over only that time."""
    width_s = step * math.ceil((period.until - period.since) / step / _MOST_BARS)
    seen = collections.defaultdict[int, list[Span]](list)
    for began, ended in observed:
        for bar in range(int(began // width_s), math.ceil(ended / width_s)):
            seen[bar].append((max(began, bar * width_s), min(ended, (bar + 1) * width_s)))

    def steps(pool: str, field: str, per_s: float) -> Steps:
        sums = collections.defaultdict[int, float](float)
        for point in points:
            if point.pool == pool and (value := getattr(point, field)) is not None:
                sums[int(point.began // width_s)] += value
        return [
            (began, ended, total * per_s / sum(b - a for a, b in seen[bar]))
            for bar, total in sums.items()
            for began, ended in seen[bar]
        ]

    pools = [pool.pool for pool in period.pools]
    spend = {"all": steps("", "usd", 3600), "idle GPUs": steps("", "idle_usd", 3600)}
    priced = "" if period.usd is not None else ", on hosts that have a price"
    found = [
        _plot(period, f"Dollars an hour{priced}", "spend", spend, _dollars),
        _plot(period, "Workers seen running", "workers", {pool: steps(pool, "worker_s", 1) for pool in pools}, _short),
        *(_plot(period, "Units of work an hour", "rate", {pool: steps(pool, "units", 3600)}, _short) for pool in pools),
    ]
    return [plot for plot in found if plot.curves]
