"""One group's search: all its trial hosts measure the same count at once, and their rates are averaged."""

import asyncio
import functools
import math
import statistics
from collections.abc import Callable

from msgspec import Struct

from fleetctl.errors import FleetError
from fleetctl.plan.curve import Window
from fleetctl.plan.groups import Group, Member
from fleetctl.plan.search import Search, next_count
from fleetctl.pools.catalog import Catalog
from fleetctl.pools.host import HostPools
from fleetctl.remote.client import AgentClient
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.tuning.trial import Abandoned, Crashed, HostTrial, Measured, NoRoom, Result


class Settings(Struct, frozen=True):
    window_s: float
    most: int
    token: str
    """It names this `tune` in its leases."""


class GroupSearch:
    def __init__(self, session: Session, catalog: Catalog, group: Group, settings: Settings) -> None:
        self.group = group
        self.stopping = False
        self.finished = False
        self.count: int | None = None
        """The count that is being measured."""
        self.on_change: Callable[[], None] = lambda: None
        self._session = session
        self._catalog = catalog
        self._settings = settings
        self._counts: list[int] = []
        """The count of each round."""
        self._results: dict[str, list[Result]] = {member.host.name: [] for member in group.tried}
        """By host, a result for each round. A host whose trial breaks off is removed, with all its results."""
        self._changed = asyncio.Condition()

    @property
    def hosts(self) -> list[str]:
        return list(self._results)

    def _rounds(self) -> list[tuple[int, tuple[Result, ...]]]:
        return list(zip(self._counts, zip(*self._results.values(), strict=False), strict=False))

    @property
    def crashed(self) -> set[int]:
        return {count for count, results in self._rounds() if any(isinstance(r, Crashed) for r in results)}

    @property
    def stalled(self) -> set[int]:
        """The counts that failed without a worker's exit."""
        return self.crashed - {count for count, results in self._rounds() if Crashed() in results}

    @property
    def search(self) -> Search:
        windows, room, memory = [], float(self._settings.most), math.inf
        for count, results in self._rounds():
            measured = [result for result in results if isinstance(result, Measured)]
            room = min([room, *(result.fits for result in results if isinstance(result, NoRoom))])
            if len(measured) == len(results):
                rate = statistics.fmean(result.per_hour for result in measured)
                windows.append(Window(count, max(rate, 1e-9), max(result.new_share for result in measured)))
                memory = min(memory, *(result.memory_allows for result in measured))
        # A few workers each seem to need more RAM than many do, since they share some. A count that has run fits.
        room = min(room, max([memory, *(window.count for window in windows)]))
        return Search(self.group.before, self._settings.most, windows, self.crashed, int(room))

    async def run(self, visits: dict[str, Visit]) -> None:
        async def on_host(member: Member) -> None:
            visit = visits[member.host.name]
            await fanout.on_host(self._session, visit, functools.partial(self._serve, member))
            if visit.state != "up" and not self.finished:
                await self._leave(member)

        await asyncio.gather(*map(on_host, self.group.tried))
        self.count = None
        self.on_change()

    async def _serve(self, member: Member, visit: Visit, agent: AgentClient) -> None:
        settings, results = self._settings, self._results[member.host.name]
        host = HostPools(self._session, self._catalog, visit)
        trial = HostTrial(host, agent, self.group, member, settings.token, settings.window_s)
        await trial.begin()
        try:
            while count := await self._count_for(len(results)):
                results.append(await trial.measure(count, lambda: self.stopping))
        except Abandoned as error:
            await self._leave(member)
            if not self.stopping:
                visit.add_problem(error.problem())
        try:
            await trial.end()
            await agent.observe()
        except FleetError as error:
            fix = "the next `rebalance` restores them"
            raise FleetError(error.code, f"the counts of workers may not be restored: {error.message}", fix) from None

    async def _count_for(self, round_number: int) -> int | None:
        """Wait until every host has finished the round before this one. The first to see that picks the count."""
        async with self._changed:
            self._changed.notify_all()
            await self._changed.wait_for(lambda: all(len(found) >= round_number for found in self._results.values()))
            if len(self._counts) == round_number and not self.finished and not self.stopping:
                self.count = next_count(self.search)
                self._counts += [self.count] if self.count else []
                self.finished = self.count is None
                self.on_change()
            return self._counts[round_number] if round_number < len(self._counts) and not self.stopping else None

    async def _leave(self, member: Member) -> None:
        async with self._changed:
            self._results.pop(member.host.name, None)
            self._changed.notify_all()
