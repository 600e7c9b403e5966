"""Whether a search has shown well enough that its choice should replace the present count."""

import math
import statistics
from collections.abc import Sequence

from fleetctl.plan.curve import Window, estimate
from fleetctl.plan.search import Search

_DEVIATIONS = 2
_ACCEPTABLE_LOSS = 0.05
"""Fewer workers must surely lose less than this. More workers must surely gain."""


def _scatter(windows: Sequence[Window]) -> float:
    """The standard deviation among windows at the same count, which may be above any that the estimate allows for."""
    by_count = [[math.log(w.rate) for w in windows if w.count == count] for count in {w.count for w in windows}]
    squares = sum(statistics.pvariance(values) * len(values) for values in by_count)
    return math.sqrt(squares / max(1, len(windows) - len(by_count)))


def least_gain(search: Search, count: int, other: int) -> float:
    """The gain of one measured count over another that is left once the noise is allowed for."""
    curve, one, two = estimate(search.usable, search.limit), count - 1, other - 1
    variance = curve.covariance[one][one] + curve.covariance[two][two] - 2 * curve.covariance[one][two]
    deviation = math.sqrt(max(0, variance)) * max(1, _scatter(search.usable) / curve.noise)
    return math.expm1(curve.mean[one] - curve.mean[two] - _DEVIATIONS * deviation)


def doubt_about(search: Search, best: int) -> str | None:
    """Why the choice may be no better than the present count, or None if it is sure enough to be written."""
    before, measured = search.before, {window.count for window in search.usable}
    if best == before:
        return None
    if (failed := min(search.failed, default=math.inf)) <= before:
        worked = max(window.count for window in search.windows)
        return f"{worked} had worked before {failed} failed, so the cause may be another" if worked >= failed else None
    # Twice the choice can stand in for a present count that is out of reach, since the curve has flattened by then.
    if before not in measured and max(measured) < 2 * best:
        why = f"give --max {before} or more" if before > search.limit else "a trial host has no room for it"
        return f"it was not compared with the present count; {why}"
    enough = 0 if best > before else -_ACCEPTABLE_LOSS
    if least_gain(search, best, before if before in measured else max(measured)) <= enough:
        return "the windows vary too much to tell; give a longer --window"
    return None
