"""A group's search as the report shows it."""

import statistics

from msgspec.structs import replace

from fleetctl.plan.doubt import doubt_about, least_gain
from fleetctl.plan.groups import Group
from fleetctl.plan.search import Search, choose
from fleetctl.report import Trial, TuneGroup
from fleetctl.text import count
from fleetctl.tuning.group import GroupSearch

NO_HOST = "no host can be used"


def describe(group: Group, reason: str, tried_on: list[str] | None = None) -> TuneGroup:
    """A group with no result."""
    return TuneGroup(
        pool=group.pool.name,
        model=group.model,
        hosts=tuple(member.host.name for member in group.members),
        tried_on=tuple([member.host.name for member in group.tried] if tried_on is None else tried_on),
        before=group.before,
        reason=reason,
    )


def result_of(run: GroupSearch) -> TuneGroup:
    group, search = run.group, run.search
    rates = {
        number: statistics.fmean(window.rate for window in search.windows if window.count == number)
        for number in {window.count for window in search.windows}
    }
    trials = tuple(
        Trial(
            per_gpu=number,
            per_hour=0 if number in run.crashed else round(rates[number], 2),
            failed=number in run.crashed,
        )
        for number in sorted({*rates, *run.crashed})
    )
    choice = choose(search) if run.finished and run.hosts else None
    if choice is None:
        reason = f"trying {run.count}" if run.count else "no count could be measured"
        return replace(describe(group, reason if group.tried else NO_HOST, run.hosts), trials=trials)
    best, before = choice.best, group.before
    gain = rates[best] / rates[before] - 1 if before in choice.rates else None
    prices = [member.usd_per_hour for member in group.members]
    saved = None
    if gain and gain > 0 and None not in prices and least_gain(search, best, before) > 0:
        saved = sum(filter(None, prices)) * gain / (1 + gain)
    return replace(
        describe(group, _reason(best, search, choice.rates, run.stalled), run.hosts),
        best=best,
        doubt=doubt_about(search, best),
        gain=None if gain is None else round(gain, 3),
        usd_saved_per_hour=saved and round(saved, 4),
        trials=trials,
    )


def _reason(best: int, search: Search, rates: dict[int, float], stalled: set[int]) -> str:
    """Why more workers are not chosen."""
    more = min((number for number in rates if number > best), default=None)
    if more is not None:
        return f"{more} workers are {'slower' if rates[more] < 0.98 * rates[best] else 'no faster'}"
    if best + 1 in stalled:
        return f"{best + 1} workers stall, or count too rarely for this --window"
    if best + 1 in search.failed:
        worked = max(window.count for window in search.windows)
        return f"{best + 1} workers crash" + (f", although {worked} had worked" if worked > best + 1 else "")
    if best >= search.limit:
        return f"--max is {search.limit}, and more may be faster"
    return (
        f"there is no room for more than {count(best, 'worker')}" if best >= search.ceiling else "more were not tried"
    )
