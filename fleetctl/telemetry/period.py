"""What a period cost and what it achieved, added up from the journal."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fleetctl.errors import UsageError
from fleetctl.inventory.gpu_names import covers
from fleetctl.inventory.selectors import host_matches, names_of, selects
from fleetctl.model import Host
from fleetctl.plan.names import name_order
from fleetctl.report import Crash, Happening, HostSpend, ModelSpend, Period, PoolWork
from fleetctl.session.selection import Selection
from fleetctl.store.history import Event, Journal
from fleetctl.store.ledger import COARSE_S, KEPT_S, Crashes, Machine, Series, Total, step_for
from fleetctl.text import count, duration, nearest, some

LONGEST_INTERVAL_S = 1200.0
"""Looks at a host that are further apart have a gap between them."""
Span = tuple[float, float]
_OF_HOSTS = ("joined", "left", "release", "release_failed")


class Account(NamedTuple):
    period: Period
    notes: tuple[str, ...]
    observed: list[Span]
    series: frozenset[Series]
    """Those that the selection includes."""


def _sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known), 6) if known else None


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for began, ended in sorted(spans):
        if merged and began <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], ended)
        else:
            merged.append((began, ended))
    return merged


def _length_s(spans: Iterable[Span]) -> float:
    return round(sum(ended - began for began, ended in _merged(spans)), 3)


class _Part:
    """The series of the whole fleet, of a model or of a host."""

    def __init__(self) -> None:
        self.totals: dict[str, list[Total]] = collections.defaultdict(list)
        """By pool. The bill is under the empty name."""
        self.crashes = collections.Counter[str]()

    def bill(self, field: str) -> float | None:
        return _sum(getattr(total.amounts, field) for total in self.totals[""])

    def whole(self, field: str) -> float | None:
        """A sum over only the hosts that have a price would be mistaken for the whole."""
        return None if self.bill("unpriced_s") else self.bill(field)

    def pools(self) -> tuple[PoolWork, ...]:
        return tuple(self._pool(name) for name in sorted({*self.totals, *self.crashes} - {""}))

    def _pool(self, name: str) -> PoolWork:
        totals = self.totals[name]
        units, usd = (sum(getattr(t, field) or 0 for t in totals) for field in ("rated_units", "rated_usd"))
        done = _sum(total.amounts.units for total in totals)
        per_usd = round(units / usd, 2) if usd else None
        return PoolWork(pool=name, units=done and round(done, 2), per_usd=per_usd, crashes=self.crashes[name])


def _parts(
    totals: Mapping[Series, Total], crashes: Sequence[tuple[Series, Crashes]], key: Callable[[Series], str]
) -> dict[str, _Part]:
    parts = collections.defaultdict[str, _Part](_Part)
    for series, total in totals.items():
        parts[key(series)].totals[series.pool].append(total)
    for series, found in crashes:
        parts[key(series)].crashes[series.pool] += found.times
    return parts


def _check(selection: Selection, hosts: Sequence[Host], series: Iterable[Series], pools: Iterable[str]) -> None:
    fix = "a report knows only what `rebalance` has seen in that period"
    for selector in (*selection.included, *selection.excluded):
        if not any(host_matches(host, selector) for host in hosts):
            near = nearest(selector, names_of(hosts))
            raise UsageError("no_match", f"no host matches {selector}", f"did you mean {near}?" if near else fix)
    for pool in sorted(set(selection.pools) - {*pools, *(one.pool for one in series)}):
        raise UsageError("no_match", f"there is no pool {pool}", fix)
    for model in selection.models:
        if not any(covers(model, one.model) for one in series):
            raise UsageError("no_match", f"no GPU matches {model}", fix)


def _choose(selection: Selection, hosts: Mapping[str, Host], series: Iterable[Series]) -> frozenset[Series]:
    """With pools, the bill is that of the models on which they had workers, host by host."""
    chosen = {
        one
        for one in series
        if not selection.selectors or selects(selection.selectors, hosts[one.machine])
        if not selection.models or any(covers(model, one.model) for model in selection.models)
    }
    if selection.pools:
        of_pools = {one for one in chosen if one.pool in selection.pools}
        chosen &= of_pools | {one._replace(pool="") for one in of_pools}
    return frozenset(chosen)


def _happenings(events: Iterable[Event]) -> tuple[Happening, ...]:
    return tuple(Happening(at=event.at, kind=event.kind, host=event.host, message=event.message) for event in events)


def account_for(journal: Journal, since: float, until: float, selection: Selection, pools: Iterable[str]) -> Account:
    """Add up the time from `since` to the present, which is `until`. `pools` are the inventory's."""
    ledger, step = journal.ledger, step_for(until - since)
    machines: dict[str, Machine] = ledger.machines()
    hosts = {key: Host(name=machine.name, tags=machine.tags) for key, machine in machines.items()}
    totals, crashes = ledger.totals(since, step), ledger.crashes(since, step)
    present = {*totals, *(series for series, _ in crashes)}
    _check(selection, list(hosts.values()), present, pools)
    chosen = _choose(selection, hosts, present)
    totals = {series: total for series, total in totals.items() if series in chosen}
    crashes = sorted(((s, found) for s, found in crashes if s in chosen), key=lambda pair: (-pair[1].times, pair[0]))
    by_host, by_model = _parts(totals, crashes, lambda s: s.machine), _parts(totals, crashes, lambda s: s.model)
    fleet = _parts(totals, crashes, lambda _: "")[""]

    spans = collections.defaultdict[str, list[Span]](list)
    for key, began, ended in ledger.observed(since):
        if key in by_host and began < until:
            spans[key].append((began, min(ended, until)))
    observed = _merged(span for found in spans.values() for span in found)
    edges = [since, *(edge for span in observed for edge in span), until]

    narrowed = bool(selection.selectors or selection.pools or selection.models)
    names = {hosts[key].name for key in by_host}
    changes = [event for event in journal.events_since(since, _OF_HOSTS) if not narrowed or event.host in names]
    period = Period(
        since=since,
        until=until,
        observed_s=_length_s(observed),
        gaps=tuple((began, ended) for began, ended in zip(edges[::2], edges[1::2], strict=True) if began < ended),
        usd=fleet.whole("usd"),
        idle_usd=fleet.whole("idle_usd"),
        priced_usd=fleet.bill("usd"),
        priced_idle_usd=fleet.bill("idle_usd"),
        pools=fleet.pools(),
        models=tuple(
            ModelSpend(model=model, usd=part.whole("usd"), idle_usd=part.whole("idle_usd"), pools=part.pools())
            for model, part in sorted(by_model.items())
        ),
        hosts=tuple(
            HostSpend(
                name=hosts[key].name,
                usd=part.whole("usd"),
                idle_usd=part.whole("idle_usd"),
                observed_s=_length_s(spans[key]),
                pools=part.pools(),
            )
            for key, part in sorted(by_host.items(), key=lambda item: name_order(hosts[item[0]].name))
        ),
        crashes=tuple(
            Crash(
                host=hosts[s.machine].name,
                pool=s.pool,
                cause=c.cause,
                count=c.times,
                last_at=c.at,
                worker=c.worker,
                last_line=c.line,
            )
            for s, c in crashes
        ),
        changes=_happenings(changes),
        jobs=_happenings(() if narrowed else journal.events_since(since, ["job_*"])),
    )
    # A host has a gap of its own where the fleet was observed between two of its spans.
    patchy = [
        hosts[key].name
        for key, own in spans.items()
        if _length_s((max(a, own[0][0]), min(b, own[-1][1])) for a, b in observed if b > own[0][0] and a < own[-1][1])
        > _length_s(own) + LONGEST_INTERVAL_S
    ]
    unpriced = [hosts[key].name for key, part in by_host.items() if part.bill("unpriced_s")]
    notes = _notes(period, sorted(unpriced, key=name_order), sorted(patchy, key=name_order), fleet.bill("unread_usd"))
    if (oldest := journal.events_lost_before()) and oldest > since:
        notes.append(f"Older events have been dropped, so hosts and jobs reach back {duration(until - oldest)}.")
    return Account(period, tuple(notes), observed, chosen)


def _notes(period: Period, unpriced: Sequence[str], patchy: Sequence[str], unread_usd: float | None) -> list[str]:
    notes = ["Money is an estimate from listed prices, and not the provider's bill."]
    apart = duration(LONGEST_INTERVAL_S)
    if not period.observed_s:
        notes.append(
            f"Nothing was observed. That takes two passes of `rebalance` at most {apart} apart: see `cron install`."
        )
    # The time since the latest pass is a gap too, but no news while the next pass is still due.
    elif gaps := [(a, b) for a, b in period.gaps if b < period.until or b - a > LONGEST_INTERVAL_S]:
        missing = f"{duration(_length_s(gaps))} of this time, in {count(len(gaps), 'gap')}"
        notes.append(f"No pass observed {missing}. Money and work in a gap are left out.")
    if patchy:
        notes.append(f"Passes left these hosts out for a while, so they have further gaps: {some(patchy)}.")
    if unpriced:
        notes.append(f"These hosts had no price, so the whole cost is unknown: {some(unpriced)}.")
    if unread_usd and unread_usd >= 0.005:
        notes.append(f"${unread_usd:,.2f} went on GPUs that could not be read. It does not count as idle.")
    if period.until - period.since > KEPT_S[COARSE_S]:
        notes.append(f"The journal keeps {duration(KEPT_S[COARSE_S])}.")
    return notes
