"""Whose turn it is on a host's GPUs, among this process's jobs and those of every other one on this machine."""

import collections
import heapq
from collections.abc import Container, Mapping, Sequence

from msgspec.structs import replace

from fleetctl.jobs.held_gpus import HeldGpus
from fleetctl.jobs.notices import Notice, Notices, Waiting
from fleetctl.model import Host, Snapshot
from fleetctl.plan.assign import Assignment, Card, Demand, Limits, Prospect, assign
from fleetctl.session.session import Session
from fleetctl.store.jobs import JobStore

_PROSPECT_STANDS_S = 10.0
Offers = Mapping[str, Sequence[float]]


class Turns:
    def __init__(self, session: Session, store: JobStore) -> None:
        self._session = session
        self.notices = Notices(session.inventory.path, session.clock)
        self.held_by_others = HeldGpus(session, store)
        self._prospects = collections.defaultdict[str, dict[str, tuple[float, Prospect]]](dict)
        """By owner and host, with the time at which each was found."""

    def assign(
        self, own: Notice, own_owners: set[str], offers: Mapping[str, Offers], host: Host, snapshot: Snapshot
    ) -> dict[str, Assignment]:
        """By owner, what each of our waiting jobs gets on this host.

        `own.held` has all the GPUs that this process holds, and `offers` are by owner.
        """
        inventory, now = self._session.inventory, self._session.clock.monotonic()
        notices, max_gpus = [own, *self.notices.of_others()], inventory.queue.max_gpus
        by_owner = {waiting.owner: waiting for notice in reversed(notices) for waiting in notice.waiting}
        queue = sorted(by_owner.values(), key=lambda waiting: (waiting.rank, waiting.owner))
        demands, yielding = {}, set[tuple[str, str]]()
        for waiting in queue:
            must_yield = (host.name, waiting.label) in yielding
            demands[waiting.owner] = self._demand(waiting, offers.get(waiting.owner, {}), host, must_yield)
            yielding |= waiting.files_used_by
        demands = {owner: demand for owner, demand in demands.items() if demand.runs_here or max_gpus}
        self.held_by_others.note_count(host.name, snapshot)
        held = self.held(notices, own_owners)
        limits = Limits(max_gpus, frozenset(held), frozenset(card for notice in notices for card in notice.spared))
        found = assign(list(demands.values()), host, snapshot, inventory.vram_by_pool(host), limits)
        assignments = dict(zip(demands, found, strict=True))
        for owner in self._prospects.keys() - by_owner.keys():
            del self._prospects[owner]
        for owner in by_owner:
            if owner in assignments and (prospect := assignments[owner].prospect):
                self._prospects[owner][host.name] = now, prospect
            else:
                self._prospects[owner].pop(host.name, None)
        return {waiting.owner: assignments[waiting.owner] for waiting in own.waiting if waiting.owner in assignments}

    def held(self, notices: Sequence[Notice], own_owners: set[str]) -> set[Card]:
        """The GPUs that count against `max_gpus`."""
        max_gpus = self._session.inventory.queue.max_gpus
        if max_gpus is None:
            return set()
        return self.held_by_others.cards(own_owners, max_gpus).union(*(notice.held for notice in notices))

    def may_add(self, cards: set[Card], own: Notice, own_owners: set[str]) -> bool:
        """Ask this after the new `cards` have been stored or shown, and before they are used. `own.held` lacks them.

        Of two processes that take the last GPUs at one moment, at least one then sees the other.
        """
        max_gpus = self._session.inventory.queue.max_gpus
        if max_gpus is None:
            return True
        held = self.held([own, *self.notices.of_others()], own_owners)
        return cards <= held or len(held | cards) <= max_gpus

    def _standing_prospects(self, owner: str, unable: Container[str]) -> dict[str, Prospect]:
        now = self._session.clock.monotonic()
        return {
            name: prospect
            for name, (found_at, prospect) in self._prospects[owner].items()
            if now - found_at < _PROSPECT_STANDS_S and name not in unable
        }

    def best_prospects(self, owner: str, unable: Container[str], hosts: int) -> list[tuple[str, Prospect]]:
        """They are for a notice, so they leave out the load, which changes at every count."""
        found = self._standing_prospects(owner, unable)
        best = heapq.nsmallest(hosts, found, key=lambda name: (found[name].in_the_way, name))
        return [(name, replace(found[name], placement=replace(found[name].placement, load=0))) for name in best]

    def _demand(self, waiting: Waiting, offers: Offers, host: Host, must_yield: bool) -> Demand:
        job = waiting.needs.as_job(waiting.label)
        prospects = dict(waiting.prospects) | self._standing_prospects(waiting.owner, waiting.unable)
        runs_here = job.runs_on(host) and host.name not in waiting.unable and not must_yield
        return Demand(waiting.label, job, waiting.tasks, offers, prospects, runs_here)

    def close(self) -> None:
        self.notices.close()
