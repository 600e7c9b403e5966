"""The events of a running scheduler, on their way to the journal and to `notify`.

While the journal is locked or its disk is full, events wait here, and notifications go out without it.
"""

import asyncio
import math

from fleetctl.errors import FleetError
from fleetctl.events import conditions, notifications
from fleetctl.report import Problem
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store import history
from fleetctl.store.history import Event
from fleetctl.store.sqlite import BRIEF_WAIT_S, Unavailable

_RETRY_S = 2.0
_RETRY_AFTER_DAMAGE_S = 30.0
_HEALTH_WAITS_S = 6.0
"""Only the journal knows which silent hosts have been announced already, so those wait for it for a while."""


class Outbox:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._events: list[Event] = []
        self._notified: list[Event] = []
        """Those that went out without the journal, and are still to be written into it."""
        self._health: dict[str, conditions.Conditions] = {}
        self._told_silent: dict[str, bool] = {}
        """What has been said of each host without the journal."""

    @property
    def is_empty(self) -> bool:
        return not (self._events or self._notified or self._health)

    def add(self, kind: str, message: str) -> None:
        self._events.append(Event(self._session.clock.time(), kind, None, None, message))

    def add_health(self, visit: Visit) -> None:
        """A job follows only whether a host answers, and whether its GPUs are faulty."""
        self._health[visit.host.name] = conditions.host_conditions(visit, ())

    def _write(self) -> None:
        session = self._session
        self._tell_who_answers(list(self._told_silent))
        with history.opened(session.inventory.path, BRIEF_WAIT_S) as journal:
            changes = conditions.update(journal, self._health, session.clock.time(), ("unreachable", "sick_card"))
            changes = [event for event in changes if event.kind == "sick_card" or event.host not in self._told_silent]
            journal.add([*self._notified, *changes, *self._events])
            journal.post([*changes, *self._events] if session.inventory.notify else [])
        self._events, self._notified, self._health, self._told_silent = [], [], {}, {}

    def _tell_who_answers(self, hosts: list[str]) -> None:
        for host in hosts:
            silence = self._health[host].get(conditions.UNREACHABLE)
            if bool(silence) != self._told_silent.get(host, False):
                self._told_silent[host] = bool(silence)
                kind, message = ("unreachable", silence) if silence else ("back", f"{host} is back")
                self._events.append(Event(self._session.clock.time(), kind, host, None, message))

    async def flush(self, patience_s: float) -> list[Problem]:
        """Write and send everything, waiting this long for the journal. Returns what went wrong."""
        session, problems = self._session, list[Problem | None]()
        began = session.clock.monotonic()
        try:
            while True:
                try:
                    self._write()
                    break
                except FleetError as error:
                    is_damaged, waited_s = not isinstance(error, Unavailable), session.clock.monotonic() - began
                    if is_damaged or waited_s >= _HEALTH_WAITS_S:
                        self._tell_who_answers(list(self._health))
                    problems += [await self._notify_directly()]
                    if is_damaged or waited_s >= patience_s:
                        raise
                await asyncio.sleep(_RETRY_S)
            problems = [await notifications.deliver(session.inventory, session.secrets)]
        except FleetError as error:
            problems.append(error.problem())
        return list(dict.fromkeys(filter(None, problems)))

    async def flush_quietly(self) -> None:
        """For as long as the scheduler runs. What fails is tried again, and reported, when a job ends."""
        if await self.flush(patience_s=math.inf) and not self.is_empty:
            await asyncio.sleep(_RETRY_AFTER_DAMAGE_S)

    async def _notify_directly(self) -> Problem | None:
        """The events are out of the list meanwhile, since several jobs may be ending at once."""
        session, events, self._events = self._session, self._events, []
        unsent = events
        try:
            problem = await notifications.send(session.inventory, session.secrets, events) if events else None
            if not problem:
                self._notified, unsent = self._notified + events, []
            return problem
        finally:
            self._events[:0] = unsent
