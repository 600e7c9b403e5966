"""Estimating a GPU's rate at every count of workers, from a few noisy windows.

The estimate is a weighted average over a grid of plausible curves. Each rises, flattens at a knee, and may then
decline. A curve is weighted by how well it fits the windows, at each of several levels of noise. The real curve may
differ a little from all of them at any count, so with little noise the estimate follows the measurements exactly.
Rates are handled as logarithms, so that a difference of 0.02 is a gain of 2 %.
"""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

_NOISE_LEVELS = (0.007, 0.025, 0.05, 0.09)
_MISFIT = 0.02
"""How far the real curve is taken to lie from the nearest one of the grid, at each count."""
_WARM_UP = 0.06
"""How much slower a new worker is taken to be in its first window. The doubt about that is as large."""
_CURVES_KEPT = 60


class Window(Struct, frozen=True):
    """One measurement of the total rate on a GPU."""

    count: int
    rate: float
    new_share: float = 0.0
    """The share of the workers that had only just started."""


class Estimate(Struct, frozen=True):
    """The lists have an entry for each count, from 1."""

    mean: list[float]
    covariance: list[list[float]]
    noise: float


class _Fit(NamedTuple):
    log_weight: float
    curve: tuple[float, ...]
    scale: float
    noise: float


class _Point(NamedTuple):
    """The windows at one count, as one measurement."""

    position: int
    value: float
    variance: float


@functools.lru_cache(maxsize=8)
def _curves(limit: int) -> list[tuple[float, tuple[float, ...]]]:
    """Each curve, after the logarithm of its prior weight."""
    knees = [0.5, *(1.22**step for step in range(math.ceil(math.log(3 * limit, 1.22))))]
    declines = {0: 3.0, 0.02: 1.0, 0.05: 1.0, 0.11: 1.0, 0.25: 0.3}
    curves = []
    for knee, sharpness, decline in itertools.product(knees, (1.2, 2, 4, 16), declines):
        rises = (math.log(count) - math.log1p((count / knee) ** sharpness) / sharpness for count in range(1, limit + 1))
        falls = (math.log1p(decline * max(0, count - knee)) for count in range(1, limit + 1))
        curves.append((math.log(declines[decline]), tuple(map(operator.sub, rises, falls))))
    return curves


def _points(windows: Sequence[Window], noise: float) -> tuple[list[_Point], float]:
    """Also returns the log-likelihood of the differences among windows at the same count."""
    points, likelihood = [], 0.0
    for count in sorted({window.count for window in windows}):
        here = [window for window in windows if window.count == count]
        values = [math.log(window.rate) + _WARM_UP * window.new_share for window in here]
        weights = [1 / (noise**2 + (_WARM_UP * window.new_share) ** 2) for window in here]
        mean = sum(map(operator.mul, values, weights)) / sum(weights)
        scatter = sum(weight * (value - mean) ** 2 for value, weight in zip(values, weights, strict=True))
        likelihood += (sum(map(math.log, weights)) - math.log(sum(weights)) - scatter) / 2
        points.append(_Point(count - 1, mean, 1 / sum(weights)))
    return points, likelihood


def _fits(points: list[_Point], likelihood: float, noise: float, limit: int) -> list[_Fit]:
    terms = [(point.position, point.value, 1 / (point.variance + _MISFIT**2)) for point in points]
    total = sum(weight for *_, weight in terms)
    likelihood += (sum(math.log(weight) for *_, weight in terms) - math.log(total)) / 2
    fits = []
    for prior, curve in _curves(limit):
        first = second = 0.0
        for position, value, weight in terms:
            gap = value - curve[position]
            first += weight * gap
            second += weight * gap * gap
        fits.append(_Fit(prior + likelihood - (second - first * first / total) / 2, curve, first / total, noise))
    return fits


def _sample(fits: list[_Fit]) -> list[_Fit]:
    """Evenly spaced draws by weight, so that the sums below need few terms."""
    best = max(fit.log_weight for fit in fits)
    running = list(itertools.accumulate(math.exp(fit.log_weight - best) for fit in fits))
    return [fits[bisect.bisect(running, running[-1] * (draw + 0.5) / _CURVES_KEPT)] for draw in range(_CURVES_KEPT)]


def estimate(windows: Sequence[Window], limit: int) -> Estimate:
    """`windows` must not be empty, and must have positive rates, at counts up to `limit`."""
    by_noise = {noise: _points(windows, noise) for noise in _NOISE_LEVELS}
    fits = _sample([fit for noise, found in by_noise.items() for fit in _fits(*found, noise, limit)])
    rows, own_variance = [], [0.0] * limit
    for fit in fits:
        row, variance = [value + fit.scale for value in fit.curve], [_MISFIT**2] * limit
        for position, value, noise_variance in by_noise[fit.noise][0]:
            trust = _MISFIT**2 / (_MISFIT**2 + noise_variance)
            row[position] += trust * (value - row[position])
            variance[position] *= 1 - trust
        rows.append(row)
        own_variance = list(map(operator.add, own_variance, variance))
    mean = [sum(column) / len(fits) for column in zip(*rows, strict=True)]
    gaps = [[row[position] - mean[position] for row in rows] for position in range(limit)]
    covariance = [[sum(map(operator.mul, one, other)) / len(fits) for other in gaps] for one in gaps]
    for position in range(limit):
        covariance[position][position] += own_variance[position] / len(fits)
    return Estimate(mean, covariance, sum(fit.noise for fit in fits) / len(fits))
