"""Which hosts a running scheduler keeps, as listings come and go.

A listing can be empty, partial or stale without saying so. So a host that answers is believed over the listing, and
a host counts as gone only once several listings over some time have all lacked it.
"""

import enum
from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from fleetctl.model import Host
from fleetctl.sources import Listing

GONE_AFTER_LISTINGS = 3
GONE_AFTER_S = 90.0


class Verdict(enum.Enum):
    KEEP = enum.auto()
    RETIRE = enum.auto()
    """Its tasks run to their end, and it gets no more."""
    DROP = enum.auto()


def machine_of(host: Host) -> Hashable:
    """What stays the same when a host is renamed."""
    return host.instance or (host.routes, host.local, host.login.user)


class Roster:
    def __init__(self, listing: Listing) -> None:
        self._absent: dict[Hashable, tuple[float, int]] = {}
        """For each machine that the listings lack: since when, and in how many."""
        self._now = 0.0
        self._take(listing)

    def _take(self, listing: Listing) -> None:
        self.listing = listing
        self.usable = {
            host.name: host for host in listing.hosts if not host.skipped and host.name not in listing.clashes
        }
        self._usable_machines = {machine_of(host): host for host in self.usable.values()}
        self._listed = {machine_of(host) for host in (*listing.hosts, *listing.excluded)}
        self._excluded = {machine_of(host) for host in listing.excluded}

    def update(self, listing: Listing, watched: Iterable[Hashable], now: float) -> None:
        """Take in a new listing. `watched` are the machines that are in use. A failed listing counts for nothing."""
        self._take(listing)
        absent = {}
        for machine in set(watched) - self._listed:
            since, listings = self._absent.get(machine, (now, 0))
            if listings or not listing.problems:
                absent[machine] = since, listings + (not listing.problems)
        self._absent, self._now = absent, self._now if listing.problems else now

    def is_in_doubt(self, machine: Hashable) -> bool:
        """The last listing lacked it, and it is too early to say that it is gone."""
        return machine not in self._listed and not self.listing.problems and not self.is_gone(machine)

    def is_gone(self, machine: Hashable) -> bool:
        since, listings = self._absent.get(machine, (self._now, 0))
        return listings >= GONE_AFTER_LISTINGS and self._now - since >= GONE_AFTER_S

    def judge(self, host: Host, answers: bool, has_tasks: bool) -> Verdict:
        """A host that is dropped while it is listed comes back at once, with its new entry."""
        machine = machine_of(host)
        if listed := self._usable_machines.get(machine):
            # A working connection is not given up for a new address or price.
            unchanged = replace(listed, routes=host.routes, usd_per_hour=host.usd_per_hour) if answers else listed
            return Verdict.KEEP if unchanged == host else Verdict.DROP
        # Its label no longer matches, its name now belongs to another machine, or a person has taken it out.
        displaced = machine in self._excluded or host.name in self.usable or host.name in self.listing.clashes
        displaced |= host.source == "inventory"
        all_missing = not any(other.source == host.source for other in (*self.listing.hosts, *self.listing.excluded))
        if not answers:
            stopped = machine in self._listed
            return Verdict.DROP if displaced or stopped or self.is_gone(machine) else Verdict.KEEP
        if displaced or (self.is_gone(machine) and not all_missing):
            return Verdict.RETIRE if has_tasks else Verdict.DROP
        return Verdict.KEEP
