"""The search of `tune`: which count of workers to measure next, and which one to choose in the end.

After each window it estimates the whole curve, and measures the count that is most likely to change the choice. It
never more than doubles the highest count that has worked, and it chooses only a count that it has measured.
"""

import math
import statistics
from collections.abc import Collection, Sequence

from msgspec import Struct

from fleetctl.plan.curve import Estimate, Window, estimate

TOLERANCE = 0.02
"""The choice is the fewest workers whose rate is within this of the best."""
MAX_WINDOWS = 20
_WORKER_COST = 0.04
"""While searching, twice the workers must do about 3 % more to count as better."""
_WORTH_A_WINDOW = 0.0012
"""The search ends once no measurement is expected to improve the choice by this much."""
_NORMAL = statistics.NormalDist()


class Search(Struct, frozen=True):
    before: int
    """The present count, where the search begins."""
    limit: int
    windows: Sequence[Window] = ()
    failed: Collection[int] = ()
    """The counts at which a worker crashed. Each is an upper bound."""
    room: int | None = None
    """The highest count that the hosts have room for, once that is known."""

    @property
    def ceiling(self) -> int:
        return min([self.limit, self.limit if self.room is None else self.room, *(count - 1 for count in self.failed)])

    @property
    def usable(self) -> list[Window]:
        return [window for window in self.windows if window.count <= self.ceiling]


class Choice(Struct, frozen=True):
    best: int
    rates: dict[int, float]
    """The estimated rate at each count that was measured."""


def next_count(search: Search) -> int | None:
    """The count for the next window, or None when the search is over."""
    windows, ceiling = search.usable, search.ceiling
    if ceiling < 1 or (windows and len(search.windows) >= MAX_WINDOWS):
        return None
    if not windows:
        return max(1, ceiling // 2 if search.failed else min(search.before, ceiling))
    if len(windows) == 1:
        return windows[0].count  # The difference between two windows shows the noise.
    measured, curve = {window.count for window in windows}, estimate(windows, search.limit)
    # Crashes cost the user work, so the gap below the lowest one is halved, and not walked down.
    below_crashes = ((max(measured) + count) // 2 for count in search.failed)
    reach = min(ceiling, 2 * max(measured), *below_crashes)
    worth = {count: _value_of_measuring(count, curve, ceiling) for count in range(1, reach + 1)}
    if max(worth.values()) >= _WORTH_A_WINDOW:
        return max(worth, key=worth.__getitem__)
    # The grid's curves are smooth, and a real one may not be, so the neighbours of the choice are measured too.
    favourite = _fewest_near_the_best(curve, range(1, reach + 1))
    chosen = _fewest_near_the_best(curve, measured)
    checks = (favourite, chosen - 1, chosen + 1)
    return next((count for count in checks if 1 <= count <= reach and count not in measured), None)


def _value_of_measuring(count: int, curve: Estimate, ceiling: int) -> float:
    """By how much a few windows at this count are expected to improve the choice. This is the knowledge gradient."""
    utility = [mean - _WORKER_COST * math.log(position + 1) for position, mean in enumerate(curve.mean[:ceiling])]
    best, row = utility.index(max(utility)), curve.covariance[count - 1]
    spread = math.sqrt(row[count - 1] + curve.noise**2 / 3)
    gains = [0.0]
    for position, value in enumerate(utility):
        if swing := abs(row[position] - row[best]) / spread:
            z = (value - utility[best]) / swing
            gains.append(swing * (z * _NORMAL.cdf(z) + _NORMAL.pdf(z)))
    return max(gains)


def _fewest_near_the_best(curve: Estimate, counts: Collection[int]) -> int:
    enough = max(curve.mean[count - 1] for count in counts) + math.log(1 - TOLERANCE)
    return min(count for count in counts if curve.mean[count - 1] >= enough)


def choose(search: Search) -> Choice | None:
    """None if no count worked."""
    if not (windows := search.usable):
        return None
    measured, curve = sorted({window.count for window in windows}), estimate(windows, search.limit)
    best = _fewest_near_the_best(curve, measured)
    means = {count: statistics.fmean(w.rate for w in windows if w.count == count) for count in measured}
    if best > search.before and means[best] <= means.get(search.before, 0):
        best = search.before  # More workers must have been seen to do more.
    return Choice(best, {count: math.exp(curve.mean[count - 1]) for count in measured})
