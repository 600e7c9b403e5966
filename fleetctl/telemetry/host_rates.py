"""Each host's work, and how it compares with that of the others."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fleetctl.model import Host, Snapshot
from fleetctl.plan.slots import UNKNOWN, Slot
from fleetctl.report import HostReport, Rate
from fleetctl.telemetry.prices import price_of_slot

FAR_BEHIND = 0.25
"""A host is far behind if its GPUs do at least this much less than those of the others."""


def _rates_in(slots: Iterable[Slot]) -> list[float | None]:
    """The rate of each running worker. One that spans two slots is in both, and counts once."""
    return list({w.name: w.per_hour for slot in slots for w in slot.workers if w.running}.values())


def host_rates(host: Host, snapshot: Snapshot, slots: Mapping[str, Sequence[Slot]]) -> tuple[Rate, ...]:
    """`slots` holds the pools that have `progress`. A pool pays for each GPU on which it has or should have workers."""
    found = []
    for pool, places in slots.items():
        if rates := _rates_in(places):
            # A sum over only some of the workers would make the host look slow.
            total = None if None in rates else sum(filter(None, rates))
            price = sum(price_of_slot(host, snapshot, slot) or 0 for slot in places if slot.wanted or slot.present)
            per_usd = round(total / price, 2) if total is not None and price else None
            found.append(Rate(pool=pool, per_hour=total and round(total, 2), per_usd=per_usd))
    return tuple(found)


class _Pace(NamedTuple):
    per_gpu: float
    span_s: float


def _pace(slots: Sequence[Slot]) -> _Pace | None:
    rates = _rates_in(slots)
    if None in rates:
        return None
    span_s = min(w.rate_span_s or 0 for slot in slots for w in slot.workers if w.running)
    return _Pace(sum(filter(None, rates)) / sum(len(slot.gpus) for slot in slots), span_s)


def _median_of_others(ordered: Sequence[float], own: float) -> float:
    """The median of these sorted values without one that equals `own`. Of two in the middle, it is the lower."""
    middle = (len(ordered) - 2) // 2
    return ordered[middle + 1] if own <= ordered[middle] else ordered[middle]


def far_behind(groups: Mapping[tuple[str, str | None], Iterable[tuple[str, Slot]]]) -> dict[str, float]:
    """The hosts that are far behind, each with the share of work that it lacks.

    `groups` has the slots of each pool and GPU model, with their hosts' names.
    """
    behind: dict[str, float] = {}
    for (_, model), members in groups.items():
        by_host = collections.defaultdict(list)
        for name, slot in members:
            if model not in (None, UNKNOWN) and slot.gpus and any(worker.running for worker in slot.workers):
                by_host[name].append(slot)
        paces = {name: pace for name, slots in by_host.items() if (pace := _pace(slots))}
        rates, spans = sorted(p.per_gpu for p in paces.values()), sorted(p.span_s for p in paces.values())
        for name, pace in paces.items() if len(paces) > 1 else ():
            usual = _median_of_others(rates, pace.per_gpu)
            # Workers that started much later than the others have spent more of their time on loading.
            comparable = pace.span_s >= _median_of_others(spans, pace.span_s) / 2
            if usual and comparable and (lack := 1 - pace.per_gpu / usual) >= FAR_BEHIND:
                behind[name] = max(round(lack, 2), behind.get(name, 0))
    return behind


def ranked(hosts: Sequence[HostReport]) -> list[tuple[HostReport, Rate | None]]:
    """Each pool's hosts by work per dollar, then those without a price by work. Hosts with no rate come last.

    The pools are kept apart, because each counts in units of its own.
    """
    rows = [(host, rate) for host in hosts for rate in host.rates or ()]
    rows.sort(key=lambda row: (row[1].pool, *((n is None, -(n or 0)) for n in (row[1].per_usd, row[1].per_hour))))
    return [*rows, *((host, None) for host in sorted(hosts, key=lambda host: host.workers is None) if not host.rates)]
