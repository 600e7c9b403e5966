"""The scheduler's hosts: a loop for each one that a job uses, started and ended as the listing changes."""

import asyncio
from collections.abc import Iterable, Sequence

from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.background import Background
from fleetctl.jobs.host_loop import Dispatcher, HostLoop
from fleetctl.jobs.roster import Roster, Verdict, machine_of
from fleetctl.remote.client import AgentClient
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit

RELIST_S = 30.0


class LoopGroup:
    def __init__(
        self, session: Session, dispatcher: Dispatcher, jobs: Sequence[ActiveJob], background: Background
    ) -> None:
        """`jobs` is the scheduler's own list, which changes as jobs come and go."""
        self.roster = Roster(session.listing)
        self._session = session
        self._dispatcher = dispatcher
        self._jobs = jobs
        self._background = background
        self._visits = {visit.host.name: visit for visit in session.visits if not visit.host.skipped}
        self._loops: dict[str, HostLoop] = {}
        self.lasting = False
        """The loops stay when the last job has left, and the inventory may be edited meanwhile."""

    @property
    def visits(self) -> list[Visit]:
        return list(self._visits.values())

    def find_hosts(self, job: ActiveJob) -> None:
        for visit in self._visits.values():
            job.add_host(visit)

    def serve(self, job: ActiveJob, is_behind: bool) -> None:
        """A job that `is_behind` another with the same needs is no news for the hosts that look for room already."""
        for name, here in job.hosts.items():
            if not (is_behind and here.claimed and name in self._loops and self._loops[name].is_polling):
                self._serve_host(here)
        if (self.lasting or self._session.inventory.sources) and not self._background.is_running("listing"):
            self._background.start("listing", self._follow_the_listing())

    def wake(self, job: ActiveJob) -> None:
        for name in job.hosts.keys() & self._loops.keys():
            self._loops[name].wake()

    def wake_hosts(self, hosts: Iterable[JobOnHost]) -> None:
        for name in {here.host.name for here in hosts} & self._loops.keys():
            self._loops[name].wake()

    async def leave(self, job: ActiveJob) -> None:
        """The job is no longer served."""
        await self._background.stop([("survey", name, job) for name in job.hosts])
        if self._jobs or self.lasting:
            for name in job.hosts.keys() & self._loops.keys():
                self._loops[name].let_go(job.hosts[name])
            for visit in self._visits.values() if self.lasting else ():
                visit.steps, visit.notes, visit.crashed = [], [], {}  # No report will be made of them.
        else:
            await self._background.stop(["listing", *(("loop", name) for name in self._loops)])
            self._loops.clear()

    def survey(self, here: JobOnHost) -> None:
        async def count(_: Visit, agent: AgentClient) -> None:
            await agent.observe(jobs=[here.identity])

        async def survey() -> None:
            # A host that is being served has a recent count, and its one connection is taken.
            if not (here.host.name in self._loops and here.visit.tried):
                await fanout.on_host(self._session, here.visit, count)
            here.surveyed = True

        self._background.start(("survey", here.host.name, here.job), survey())

    def _serve_host(self, here: JobOnHost) -> None:
        name = here.host.name
        if name in self._loops:
            self._loops[name].wake()
            return
        loop = self._loops[name] = HostLoop(self._session, here.visit, self._dispatcher)

        async def after_the_survey() -> None:
            await self._background.finished(("survey", name, here.job))
            await loop.run()

        self._background.start(("loop", name), after_the_survey())

    async def _follow_the_listing(self) -> None:
        """Rentals come and go while jobs run. The listing is read more often while a host is silent."""
        session = self._session
        listed_at = session.clock.monotonic()
        while True:
            await asyncio.sleep(RELIST_S / 6)
            silent = any(attempt.silent_since for job in self._jobs for _, attempt in job.board.open.values())
            if silent or session.clock.monotonic() - listed_at >= RELIST_S:
                await self.list_again()
                listed_at = session.clock.monotonic()

    async def list_again(self) -> None:
        await self._session.list_again()
        attempts = [attempt for job in self._jobs for _, attempt in job.board.open.values()]
        in_use = [*(machine_of(visit.host) for visit in self._visits.values()), *(a.instance for a in attempts)]
        self.roster.update(self._session.listing, filter(None, in_use), self._session.clock.monotonic())
        for visit in list(self._visits.values()):
            has_tasks = any(here.attempts() for here in self._dispatcher.jobs_on(visit))
            verdict = self.roster.judge(visit.host, visit.state in ("up", "busy"), has_tasks)
            was_retiring, visit.retiring = visit.retiring, verdict is Verdict.RETIRE
            if verdict is Verdict.DROP:
                self._remove_host(visit)
            elif was_retiring and not visit.retiring and visit.host.name in self._loops:
                self._loops[visit.host.name].wake()
        for name in self.roster.usable.keys() - self._visits.keys():
            self._visits[name] = Visit(self.roster.usable[name])
        for name, visit in self._visits.items():
            for job in self._jobs:
                if name not in job.hosts and job.add_host(visit):
                    self.survey(job.hosts[name])
                    self._serve_host(job.hosts[name])

    def _remove_host(self, visit: Visit) -> None:
        name = visit.host.name
        self._background.cancel(("loop", name))
        self._loops.pop(name, None)
        del self._visits[name]
        for job in self._jobs:
            self._background.cancel(("survey", name, job))
            job.lost_a_host |= job.hosts.pop(name, None) is not None
        self._session.forget_host(visit)
