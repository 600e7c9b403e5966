"""Counting the hosts pass after pass, so that a slow or silent host never holds up the others' figures."""

import asyncio

from fleetctl.errors import FleetError
from fleetctl.model import Host
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit

PATIENCE_S = 3.0
"""How long a pass waits for its hosts. A later answer goes into the next pass."""


def _key(host: Host) -> object:
    return host.name, host.instance, host.routes, host.login


class Rounds:
    """Each host has at most one request under way, and that request may outlast the pass that sent it."""

    def __init__(self, work: fanout.Work) -> None:
        self._work = work
        self._asking: dict[object, asyncio.Task[None]] = {}
        self._answers: dict[object, Visit] = {}

    async def count(self, session: Session) -> None:
        """Give each visit its host's latest answer or failure. A host that has had neither yet stays `listed`."""
        visits = [(_key(visit.host), visit) for visit in session.visits if visit.state == "listed"]
        wanted = {key: visit.host for key, visit in visits}
        await self._forget(set(self._asking) - set(wanted))
        free = [key for key in wanted if key not in self._asking or self._asking[key].done()]
        asked = {key: asyncio.create_task(self._ask(session, wanted[key])) for key in free}
        self._asking |= asked
        if asked:
            await asyncio.wait(asked.values(), timeout=PATIENCE_S)
        for key, visit in visits:
            if answer := self._answers.get(key):
                _take_over(session, visit, answer)

    async def _ask(self, session: Session, host: Host) -> None:
        visit = Visit(host)
        await fanout.on_host(session, visit, self._work)
        self._answers[_key(host)] = visit

    async def _forget(self, keys: set[object]) -> None:
        tasks = [self._asking.pop(key) for key in keys]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for key in keys:
            self._answers.pop(key, None)

    async def aclose(self) -> None:
        await self._forget(set(self._asking))


def _take_over(session: Session, visit: Visit, answer: Visit) -> None:
    visit.endpoint = answer.endpoint
    if answer.snapshot is None:
        visit.state, visit.reason, visit.problems = answer.state, answer.reason, list(answer.problems)
        return
    try:
        session.note_count(visit, answer.snapshot)
    except FleetError as error:
        visit.fail(error)
