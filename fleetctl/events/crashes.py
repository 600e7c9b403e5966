"""Finding the crashes that no pass has recorded yet, and choosing which of them to notify."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fleetctl.events.conditions import Condition
from fleetctl.session.visit import Visit
from fleetctl.store.history import Event, Journal
from fleetctl.store.ledger import Crashes, Machine, Series
from fleetctl.telemetry.period import LONGEST_INTERVAL_S
from fleetctl.telemetry.shares import model_of
from fleetctl.text import some

QUIET_S = 3600.0
"""After a notification of a crash, that pool's crashes with that cause are only recorded for this long."""


class NewCrashes(NamedTuple):
    host: str
    series: Series
    crashes: Crashes


def new_crashes(key: str, machine: Machine, visit: Visit, now: float) -> Iterator[NewCrashes]:
    """The keepers' counts, less what `machine` has recorded of them. This brings `machine` up to date."""
    for launch, (worker, snapshot) in visit.crashed.items():
        recorded = machine.crashes.get(launch, (now, {}))[1]
        machine.crashes[launch] = now, recorded
        for cause, found in worker.crashes.items():
            times = found.count - recorded.get(cause, 0)
            recorded[cause] = max(found.count, recorded.get(cause, 0))
            age_s = None if found.at is None else max(0, snapshot.clock_s - found.at)
            if machine.read_at is None:
                # At the first look, only the latest crash has a known time, and an old one is no news.
                times = min(times, age_s is not None and age_s <= LONGEST_INTERVAL_S)
            if times > 0 and worker.pool:
                crashes = Crashes(cause, int(times), now - (age_s or 0), worker.name, found.line)
                yield NewCrashes(visit.host.name, Series(key, model_of(worker, snapshot), worker.pool), crashes)


def announce(journal: Journal, found: Sequence[NewCrashes], now: float) -> tuple[list[Event], list[Event]]:
    """An event for each host, pool and cause, and those of them to notify. A crash loop has its own notification."""
    groups = collections.defaultdict[tuple[str, str, str], list[Crashes]](list)
    for host, series, crashes in found:
        groups[host, series.pool, crashes.cause].append(crashes)
    if not groups:
        return [], []
    ledger, conditions = journal.ledger, journal.conditions()
    told = {key: at for key, at in (ledger.memo("crashes", dict[str, float]) or {}).items() if abs(now - at) < QUIET_S}
    events, news = [], []
    for (host, pool, cause), group in groups.items():
        names, times = sorted({crashes.worker for crashes in group}), sum(crashes.times for crashes in group)
        line = max(group, key=lambda crashes: crashes.at).line
        message = f"{some(names, 3)} of the pool {pool} crashed{f' {times:,} times' if times > 1 else ''} ({cause})"
        event = Event(
            now, "crash", host, names[0] if len(names) == 1 else None, message + (f": {line}" if line else "")
        )
        events.append(event)
        if f"{pool} {cause}" not in told and (host, Condition("crash_loop", pool).stored_name) not in conditions:
            news.append((f"{pool} {cause}", event))
    ledger.save_memo("crashes", told | {key: now for key, _ in news})
    return events, [event for _, event in news]
