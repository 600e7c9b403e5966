"""What the terminal, the page and the digest have in common when they show a period."""

import collections
import math
from collections.abc import Iterable

from fleetctl.report import HostSpend, Period
from fleetctl.text import count, duration

UNKNOWN = "unknown"


def dollars(usd: float | None) -> str:
    return UNKNOWN if usd is None else f"${usd:,.0f}" if usd >= 10_000 else f"${usd:,.2f}"


def units(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    if amount >= 1e6:
        return f"{amount / 1e9:,.2f}B" if amount >= 1e9 else f"{amount / 1e6:.2f}M"
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def ranked(hosts: Iterable[HostSpend]) -> list[HostSpend]:
    """The least work per dollar first. Pools have different units, so each is measured against its own best host."""
    listed, best = list(hosts), collections.defaultdict[str, float](float)
    for work in (work for host in listed for work in host.pools):
        best[work.pool] = max(best[work.pool], work.per_usd or 0)

    def order(host: HostSpend) -> tuple[float, float]:
        known = (w.per_usd / (best[w.pool] or 1) for w in host.pools if w.per_usd is not None)
        return min(known, default=math.inf), -(host.usd or 0)

    return sorted(listed, key=order)


def summary(period: Period) -> list[str]:
    """A few sentences, the most important first."""
    length = duration(round(period.until - period.since))
    if not period.observed_s:
        sentences = [f"No pass observed the last {length}."]
    elif period.priced_usd is None:
        sentences = [f"The cost of the last {length} is unknown: no host had a price."]
    else:
        idle = "" if period.priced_idle_usd is None else f", {dollars(period.priced_idle_usd)} of it on idle GPUs"
        more = " Hosts with no price come on top." if period.usd is None else ""
        sentences = [f"The last {length} cost about {dollars(period.priced_usd)} at listed prices{idle}.{more}"]
    if period.observed_s:
        percent = math.floor(100 * period.observed_s / (period.until - period.since) + 1e-3)
        sentences.append(
            f"Passes observed {percent or 'under 1'} % of that time, on {count(len(period.hosts), 'host')}."
        )
    for pool in period.pools:
        work = "work not counted" if pool.units is None else f"{units(pool.units)} units"
        value = "" if pool.per_usd is None else f", {units(pool.per_usd)} for a dollar"
        sentences.append(f"{pool.pool}: {work}{value}, {pool.crashes:,} crash{'' if pool.crashes == 1 else 'es'}.")
    kinds = collections.Counter(event.kind for event in (*period.changes, *period.jobs))
    hosts = {"joined": "joined", "left": "left", "release": "released", "release_failed": "failed to release"}
    jobs = {f"job_{state}": state for state in ("done", "incomplete", "failed", "lost", "cancelled", "stopped")}
    for title, words in (("Hosts", hosts), ("Jobs", jobs)):
        if parts := [f"{kinds[kind]:,} {word}" for kind, word in words.items() if kinds[kind]]:
            sentences.append(f"{title}: {', '.join(parts)}.")
    return sentences
