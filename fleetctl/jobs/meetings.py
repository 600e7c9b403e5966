"""How the loops of several hosts start one task together.

Once enough hosts are chosen and prepared, their loops are called to a meeting. They arrive without their locks, so a
loop that is busy keeps nobody from a host. Then they lock and count their hosts one by one, in the order of their
names, so that two processes never wait for each other. Rank 0 stores all the attempts, and each loop sends its own.
Every wait is bounded, and a meeting that is called off before that has changed nothing.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence

from fleetctl.agent.messages import LaunchSpec
from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.launching import Seat, begin_parts
from fleetctl.plan.names import name_order
from fleetctl.remote.client import AgentClient

SaveStarts = Callable[[Mapping[str, JobOnHost]], bool]


class Meeting:
    def __init__(self, members: Sequence[JobOnHost]) -> None:
        self.members = sorted(members, key=lambda here: name_order(here.host.name))
        """By rank."""
        self.is_over = False
        self._patience_s = min(here.host.login.timeout_s for here in members) / 2
        """Other commands wait for a host lock for the whole timeout."""
        self._arrived = set[JobOnHost]()
        self._seats: list[Seat] = []
        self._specs: list[LaunchSpec] = []
        self._news = asyncio.Event()

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    def end(self) -> None:
        """Unless the attempts have been stored, this calls the meeting off."""
        self.is_over = True
        self._announce()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self.is_over or condition()):
            try:
                async with asyncio.timeout(self._patience_s):
                    await self._news.wait()
            except TimeoutError:
                # Until a host that is late has been counted again, others may take its place.
                for late in {*self.members} - self._arrived or self.members[len(self._seats) :][:1]:
                    late.offers = []
                self.end()

    async def await_turn(self, here: JobOnHost) -> bool:
        """Says whether this host should take its lock now."""
        self._arrived.add(here)
        self._announce()
        rank = self.members.index(here)
        await self._until(lambda: len(self._arrived) == len(self.members) and len(self._seats) == rank)
        return not self.is_over

    async def take_seat(self, seat: Seat, agent: AgentClient, save_starts: SaveStarts) -> LaunchSpec | None:
        """Wait for the others, with the host lock. Returns this host's part, once all the parts have been stored."""
        rank = self.members.index(seat.here)
        self._seats.append(seat)
        self._announce()
        await self._until(lambda: rank == 0 and len(self._seats) == len(self.members))
        if rank == 0 and self._may_go_on():
            specs = await begin_parts(self._seats, agent, self._may_go_on)
            if specs and save_starts({spec["name"]: here for spec, here in zip(specs, self.members, strict=True)}):
                self._specs = specs
            else:
                for spec in specs:
                    seat.here.job.board.vanished(spec["name"], started=False)
        self.end()
        return self._specs[rank] if self._specs else None

    def _may_go_on(self) -> bool:
        """While the hosts were counted, the job may have been cancelled, retried or edited."""
        is_unchanged = self.members[0].job.nodes == len(self.members)
        is_wanted = all(seat.here.wanted() and seat.here.is_prepared(seat.snapshot) for seat in self._seats)
        return is_unchanged and is_wanted and not self.is_over


class Meetings:
    """A host is in one meeting at a time."""

    def __init__(self) -> None:
        self._by_host: dict[str, Meeting] = {}

    def of(self, host: str) -> Meeting | None:
        if host in self._by_host and self._by_host[host].is_over:
            del self._by_host[host]
        return self._by_host.get(host)

    def call(self, job: ActiveJob) -> list[JobOnHost]:
        """Call a meeting for the job's next task, if enough hosts are ready. Returns those whose loops must come."""
        chosen = (here for here in job.hosts.values() if here.is_chosen and here.offers and here.wanted())
        ready = [here for here in chosen if here.prepared and not self.of(here.host.name)]
        if not job.nodes or len(ready) < job.nodes:
            return []
        meeting = Meeting(sorted(ready, key=lambda here: (here.offers[0], here.host.name))[: job.nodes])
        self._by_host |= {here.host.name: meeting for here in meeting.members}
        return meeting.members

    def call_off(self, job: ActiveJob) -> None:
        for meeting in self._by_host.values():
            if meeting.members[0].job is job:
                meeting.end()
