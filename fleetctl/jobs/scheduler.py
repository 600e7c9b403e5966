"""The scheduler: it serves any number of jobs over one loop for each host, and decides which task starts where."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Sequence

from fleetctl.errors import FleetError
from fleetctl.events import recording
from fleetctl.jobs import requests, waiting
from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.background import Background, Halt
from fleetctl.jobs.host_loop import Choices, HostLoop
from fleetctl.model import Snapshot
from fleetctl.plan.assign import Demand, assign
from fleetctl.remote.client import AgentClient
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session, open_session
from fleetctl.session.visit import Visit
from fleetctl.store.jobs import JobStore

RELIST_S = 30.0
_STRAGGLER_S = 3.0
"""How long the first hosts to answer wait for the rest, so that the least used GPUs of all are chosen."""
_TICK_S = 0.25


class Scheduler:
    def __init__(self, session: Session, store: JobStore) -> None:
        self.session = session
        self.vram_by_pool = {pool.name: pool.vram_mib for pool in session.inventory.pools}
        self._store = store
        self._visits = {visit.host.name: visit for visit in session.visits if not visit.host.skipped}
        self._jobs: list[ActiveJob] = []
        """The jobs that are being served. Earlier ones choose their GPUs first."""
        self._loops: dict[str, HostLoop] = {}
        self._background = Background()
        self._health: dict[str, list[str | None] | None] = {}
        self._was_wanted: dict[ActiveJob, tuple[int, bool]] = {}
        self._served_since: dict[ActiveJob, float] = {}
        self._stuck_since: dict[ActiveJob, float] = {}

    # What commands call.

    def find_hosts(self, job: ActiveJob) -> None:
        for visit in self._visits.values():
            job.add_host(visit)

    async def survey(self, job: ActiveJob, everyone: bool) -> None:
        """Count the job's hosts for the first time. Unless `everyone` must answer, a slow host joins when it does."""
        hosts, clock = list(job.hosts.values()), self.session.clock
        for here in hosts:
            self._survey_host(here)
        deadline = math.inf
        while (pending := sum(not here.surveyed for here in hosts)) and clock.monotonic() < deadline:
            self.session.controller.on_progress(len(hosts) - pending, len(hosts))
            if not everyone and any(here.surveyed and here.visit.state == "up" for here in hosts):
                deadline = min(deadline, clock.monotonic() + _STRAGGLER_S)
            await self._background.pause(_TICK_S)

    def serve(self, job: ActiveJob) -> None:
        """Begin to start the job's tasks. It is served until `next_ended` returns it."""
        self._jobs.append(job)
        self._served_since[job] = self.session.clock.monotonic()
        for here in job.hosts.values():
            if here.visit.snapshot:
                self.choose([here], here.visit.snapshot)
        for here in job.hosts.values():
            self._serve_host(here)
        if self.session.inventory.sources and not self._background.is_running("listing"):
            self._background.start("listing", self._follow_the_listing())

    async def next_ended(self) -> ActiveJob:
        """Serve the jobs until one has ended, or nothing more can be done for it. Raises if the job store fails."""
        clock, ticked = self.session.clock, -math.inf
        while True:
            if due := clock.monotonic() - ticked >= _TICK_S:
                ticked = clock.monotonic()
            for job in list(self._jobs):
                if job.error or (due and await self._tick(job)) or waiting.has_ended(job):
                    await self._drop(job)
                    return job
            await self._background.pause(_TICK_S)

    async def close(self) -> None:
        self._loops.clear()
        await self._background.close()

    # What host loops call.

    def jobs_on(self, visit: Visit) -> list[JobOnHost]:
        found = (job.hosts.get(visit.host.name) for job in self._jobs if not job.error)
        return [here for here in found if here and here.visit is visit]

    def choose(self, jobs: Sequence[JobOnHost], snapshot: Snapshot) -> Choices:
        demands = {}
        for here in jobs:
            here.offer(None)
            if wanted := here.wanted():
                rivals = () if here.job.board.then_is_due else here.job.hosts.values()
                offers = {other.host.name: other.offers for other in rivals if other.offers and not other.files_in_use}
                demands[here] = Demand(here.job.label, *wanted, offers)
        assignments = assign(list(demands.values()), jobs[0].host, snapshot, self.vram_by_pool) if demands else []
        for here, assignment in zip(demands, assignments, strict=True):
            here.offer(assignment.found)
        return {here: found.chosen for here, found in zip(demands, assignments, strict=True) if found.chosen}

    def save(self) -> None:
        for job in self._jobs:
            self._save(job)
        self._background.changed.set()

    def note_health(self, visit: Visit) -> None:
        """Record a change in a host's health, and notify about it in the background."""
        name, snapshot = visit.host.name, visit.snapshot
        health = [gpu.fault for gpu in snapshot.gpus or ()] if snapshot else None
        unchanged = name in self._health and self._health[name] == health
        if unchanged or visit.state == "busy" or not any(job.stored for job in self._jobs):
            return
        self._health[name] = health
        recording.record_health(self.session, visit)
        if not self._background.is_running("notify"):
            self._background.start("notify", recording.deliver_quietly(self.session))

    # Jobs.

    def _save(self, job: ActiveJob, answered: int = 0, always: bool = False) -> None:
        changes = job.board.take_changes() if job.stored else []
        if job.stored and (changes or answered or always):
            try:
                self._store.save(job.entry, changes, answered=answered)
            except FleetError as error:
                raise Halt(error) from None
        # New work, or a copy of a task that is now done, is news for the other hosts.
        was_waiting, then_was_due = self._was_wanted.get(job, (0, False))
        now_waiting, then_is_due = self._was_wanted[job] = job.board.counts["waiting"], job.board.then_is_due
        new_work = now_waiting > was_waiting or (then_is_due and not then_was_due)
        if new_work or any(task.state == "done" and task.open for task in changes):
            self._wake(job)

    def _wake(self, job: ActiveJob) -> None:
        for name in job.hosts.keys() & self._loops.keys():
            self._loops[name].wake()

    async def _tick(self, job: ActiveJob) -> bool:
        """Do what depends on the time, or on other processes. Says whether to give the job up."""
        clock = self.session.clock
        await self._answer_requests(job)
        if job.cancelling:
            job.board.cancel_waiting()
        waiting.give_up_on_lost_attempts(job, self.session.listing, clock.time())
        progress = waiting.progress(job)
        news = progress.waiting_for != job.entry.waiting_for
        job.entry.waiting_for = progress.waiting_for
        self._save(job, always=news)
        if job.hooks.on_begun and waiting.has_begun(job, clock.monotonic() - self._served_since[job]):
            job.hooks.on_begun(job.label)
            job.hooks.on_begun = None
        if job.hooks.on_progress:
            job.hooks.on_progress(progress)
        patience_s = waiting.patience_s(job)
        if patience_s is None:
            self._stuck_since.pop(job, None)
            return False
        return clock.monotonic() - self._stuck_since.setdefault(job, clock.monotonic()) >= patience_s

    async def _answer_requests(self, job: ActiveJob) -> None:
        """Requests that come after a `cancel` stay in the store, for the next controller."""
        asked = self._store.requests(job.entry) if job.stored and not job.cancelling else {}
        for number, request in asked.items():
            if request.cancel:
                job.cancelling, job.cancel_request = True, number
                self._wake(job)
                return
            if any(here.visit.state == "up" and not here.claimed for here in job.hosts.values()):
                return
            await requests.carry_out_retry(self.session, job, request)
            self._save(job, answered=number)
            self._wake(job)

    async def _drop(self, job: ActiveJob) -> None:
        self._save(job)
        self._jobs.remove(job)
        for by_job in (self._was_wanted, self._served_since, self._stuck_since):
            by_job.pop(job, None)
        await self._background.stop([("survey", name, job) for name in job.hosts])
        if not self._jobs:
            await self._background.stop(["listing", "notify", *(("loop", name) for name in self._loops)])
            self._loops.clear()

    # Hosts.

    def _survey_host(self, here: JobOnHost) -> None:
        async def count(_: Visit, agent: AgentClient) -> None:
            await agent.observe(jobs=[here.identity])

        async def survey() -> None:
            # A host that is being served has a recent count, and its one connection is taken.
            if not (here.host.name in self._loops and here.visit.tried):
                await fanout.on_host(self.session, here.visit, count)
            here.surveyed = True

        self._background.start(("survey", here.host.name, here.job), survey())

    def _serve_host(self, here: JobOnHost) -> None:
        name = here.host.name
        if name in self._loops:
            self._loops[name].wake()
            return
        loop = self._loops[name] = HostLoop(self.session, here.visit, self)

        async def after_the_survey() -> None:
            await self._background.finished(("survey", name, here.job))
            await loop.run()

        self._background.start(("loop", name), after_the_survey())

    async def _follow_the_listing(self) -> None:
        """Rentals come and go while jobs run. The listing is read more often while a host is silent."""
        session = self.session
        listed_at = session.clock.monotonic()
        while True:
            silent = any(attempt.silent_since for job in self._jobs for _, attempt in job.board.open.values())
            await asyncio.sleep(RELIST_S / 6 if silent or not session.listing.hosts else RELIST_S / 3)
            if silent or session.clock.monotonic() - listed_at >= RELIST_S:
                await session.list_again()
                listed_at = session.clock.monotonic()
                self._take_in_the_listing()

    def _take_in_the_listing(self) -> None:
        listing = self.session.listing
        listed = {host.name: host for host in listing.hosts if not host.skipped and host.name not in listing.clashes}
        for name, visit in list(self._visits.items()):
            if listed.get(name) != visit.host and (name in listed or not listing.problems):
                self._remove_host(visit)
        for name in listed.keys() - self._visits.keys():
            self._visits[name] = Visit(listed[name])
        for name, visit in self._visits.items():
            for job in self._jobs:
                if name not in job.hosts and job.add_host(visit):
                    self._survey_host(job.hosts[name])
                    self._serve_host(job.hosts[name])

    def _remove_host(self, visit: Visit) -> None:
        name = visit.host.name
        self._background.cancel(("loop", name))
        self._loops.pop(name, None)
        del self._visits[name]
        for job in self._jobs:
            self._background.cancel(("survey", name, job))
            job.hosts.pop(name, None)
        self.session.forget_host(visit)


@contextlib.asynccontextmanager
async def open_scheduler(controller: Controller, store: JobStore, dry_run: bool) -> AsyncIterator[Scheduler]:
    async with open_session(controller, Selection(), dry_run) as session:
        scheduler = Scheduler(session, store)
        try:
            yield scheduler
        except Halt as halt:
            raise halt.error from None
        finally:
            await scheduler.close()
