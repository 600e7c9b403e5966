"""The GPUs that the tasks of other processes' jobs hold, for `max_gpus`.

The job store lists their attempts. A job with no controller leaves ended ones there, so the hosts are asked too.
"""

import asyncio
from collections.abc import Container

from fleetctl.errors import FleetError
from fleetctl.jobs.shares import reserved_cards
from fleetctl.model import Snapshot
from fleetctl.plan.assign import Card
from fleetctl.remote.client import AgentClient
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store.jobs import JobStore
from fleetctl.store.tasks import Attempt

_RECOUNT_S = 5.0
_NEVER_STARTED_AFTER_S = 90.0
"""An agent whose controller has gone leaves within a minute, and can start nothing after that."""


class HeldGpus:
    def __init__(self, session: Session, store: JobStore) -> None:
        self._session = session
        self._store = store
        self._attempts: list[Attempt] = []
        self._known_since: dict[str, float] = {}
        self._ended: dict[str, set[str]] = {}
        self._counted_at: dict[str, float] = {}

    def cards(self, own_owners: Container[str], max_gpus: int) -> set[Card]:
        """If they cannot be told, none is left."""
        everything = {("", index) for index in range(max_gpus)}
        try:
            attempts = [attempt for owner, attempt in self._store.open_attempts() if owner not in own_owners]
        except FleetError:
            return everything
        listing, now = self._session.listing, self._session.clock.monotonic()
        listed = {host.name for host in listing.hosts if not host.skipped}
        self._attempts = [a for a in attempts if not a.given_up and (a.host in listed or listing.problems)]
        self._known_since = {a.key: self._known_since.get(a.key, now) for a in self._attempts}
        live = [attempt for attempt in self._attempts if attempt.key not in self._ended.get(attempt.host, ())]
        # A task that was handed off may have started since, on GPUs that the job store does not know of.
        return {(attempt.host, index) for attempt in live for index in attempt.gpus} | reserved_cards(live, max_gpus)

    def note_count(self, host: str, snapshot: Snapshot) -> None:
        now, holds = self._session.clock.monotonic(), {task.key: task.holds_gpus for task in snapshot.tasks}

        def has_ended(attempt: Attempt) -> bool:
            if attempt.key in holds:
                return not holds[attempt.key]
            return not attempt.handed_off and now - self._known_since[attempt.key] >= _NEVER_STARTED_AFTER_S

        self._counted_at[host] = now
        self._ended[host] = {attempt.key for attempt in self._attempts if attempt.host == host and has_ended(attempt)}

    def uncounted_hosts(self) -> set[str]:
        now = self._session.clock.monotonic()
        hosts = {attempt.host for attempt in self._attempts if attempt.key not in self._ended.get(attempt.host, ())}
        return {host for host in hosts if now - self._counted_at.get(host, now - _RECOUNT_S) >= _RECOUNT_S}

    async def count_hosts(self, visits: list[Visit]) -> None:
        """Count those of these hosts that have such tasks, and that have not been counted lately."""

        async def count(visit: Visit, agent: AgentClient) -> None:
            self.note_count(visit.host.name, await agent.observe(gpus=False))

        # A host that has refused the login is left alone, because more tries get an address banned.
        names = self.uncounted_hosts()
        own = [Visit(visit.host) for visit in visits if visit.host.name in names and visit.state != "error"]
        await asyncio.gather(*(fanout.on_host(self._session, visit, count) for visit in own))
        for visit in own:
            names.discard(visit.host.name)
            self._counted_at[visit.host.name] = self._session.clock.monotonic() + 300 * (visit.state == "error")
        self._counted_at |= dict.fromkeys(names, self._session.clock.monotonic())
