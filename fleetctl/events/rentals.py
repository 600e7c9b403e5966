"""Rentals that have joined the listing, or left it.

A listing can be empty, partial or stale without saying so. So a rental has left only when several listings in a row
have lacked it, and a listing that failed counts for nothing.
"""

import hashlib

from msgspec import Struct

from fleetctl.inventory.schema import Inventory
from fleetctl.inventory.selectors import selects
from fleetctl.model import Host
from fleetctl.sources import Listing
from fleetctl.store.history import Event, Journal

LEFT_AFTER_LISTINGS = 2
LEFT_AFTER_EMPTY_LISTINGS = 3
"""A source that lists no rental at all is doubted for longer."""
LEFT_AFTER_S = 90.0
_STALE_S = 900.0
"""How long a listing may go on showing a released rental as running."""


class _Known(Struct, kw_only=True):
    name: str
    tags: tuple[str, ...]
    source: str
    joined_at: float
    usable_at: float
    wanted: bool
    """It matches its source's `label`."""
    missed: int = 0
    missed_since: float = 0


class _Roster(Struct):
    sources: str
    at: float
    rentals: dict[str, _Known]


def _sources_of(inventory: Inventory) -> str:
    """A digest of what decides which rentals are listed. After a change of that, the next listing is a first one."""
    places = [[s.type, *(getattr(s, key, "") for key in ("url", "path", "command"))] for s in inventory.sources]
    return hashlib.sha256(ascii(sorted(map(ascii, places))).encode()).hexdigest()[:16]


def _joined(host: Host, now: float) -> Event:
    facts = [host.listed_gpus, None if host.usd_per_hour is None else f"${host.usd_per_hour:.2f} an hour"]
    detail = ", ".join(filter(None, [host.instance, *facts]))
    return Event(now, "joined", host.name, None, f"{host.name} has joined ({detail})")


def changes(
    journal: Journal, inventory: Inventory, listing: Listing, selectors: tuple[str, ...], listed_at: float, now: float
) -> list[Event]:
    """Compare the listing with those before it. What the selectors leave out stays for a pass that includes it."""
    if listing.problems or not inventory.sources:
        return []
    roster, sources = journal.ledger.memo("rentals", _Roster), _sources_of(inventory)
    if roster and listed_at < roster.at <= now:
        return []  # A pass that overlaps has recorded a later listing.
    first = roster is None or roster.sources != sources
    known, events = {} if first or roster is None else roster.rentals, []

    def selected(name: str, tags: tuple[str, ...]) -> bool:
        return not selectors or selects(selectors, Host(name=name, tags=tags))

    listed = {h.instance: h for h in (*listing.excluded, *listing.hosts) if h.instance and h.source != "inventory"}
    wanted = {host.instance for host in listing.hosts}
    for instance, host in listed.items():
        old = known.get(instance)
        if not first and instance in wanted and not (old and old.wanted):
            if not selected(host.name, host.tags):
                continue
            events.append(_joined(host, now))
        known[instance] = _Known(
            name=host.name,
            tags=host.tags,
            source=host.source,
            joined_at=old.joined_at if old else listed_at,
            usable_at=old.usable_at if old and host.skipped else listed_at,
            wanted=instance in wanted,
        )
    answering = {host.source for host in listed.values()}
    for instance in sorted(known.keys() - listed.keys()):
        old = known[instance]
        old.missed, old.missed_since = old.missed + 1, old.missed_since if old.missed else listed_at
        enough = LEFT_AFTER_LISTINGS if old.source in answering else LEFT_AFTER_EMPTY_LISTINGS
        if old.missed >= enough and listed_at - old.missed_since >= LEFT_AFTER_S and selected(old.name, old.tags):
            del known[instance]
            releases = journal.events_since(max(old.joined_at, old.usable_at - _STALE_S), ["release"])
            if old.wanted and all(event.host != old.name for event in releases):
                events.append(Event(now, "left", old.name, None, f"{old.name} has left the listing ({instance})"))
    journal.ledger.save_memo("rentals", _Roster(sources, listed_at, known))
    return events
