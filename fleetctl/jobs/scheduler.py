"""The scheduler: it serves any number of jobs over one loop for each host, and decides which task starts where."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Sequence

from fleetctl.agent.messages import LaunchSpec
from fleetctl.errors import FleetError
from fleetctl.events import recording
from fleetctl.jobs import requests, waiting
from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.background import Background, Halt
from fleetctl.jobs.host_loop import Choices, HostLoop
from fleetctl.model import Snapshot
from fleetctl.plan.assign import Demand, assign
from fleetctl.plan.placement import Placement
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
        self._stuck_since: dict[ActiveJob, float] = {}

    # What commands call.

    def find_hosts(self, job: ActiveJob) -> None:
        for visit in self._visits.values():
            job.add_host(visit)

    async def survey(self, job: ActiveJob, everyone: bool) -> None:
        """Count the job's hosts for the first time. Unless `everyone` must answer, a slow host joins when it does."""
        visits, clock = [here.visit for here in job.hosts.values()], self.session.clock
        for here in job.hosts.values():
            self._survey_host(here)
        deadline = math.inf
        while (pending := sum(not visit.tried for visit in visits)) and clock.monotonic() < deadline:
            self.session.controller.on_progress(len(visits) - pending, len(visits))
            if not everyone and any(visit.state == "up" for visit in visits):
                deadline = min(deadline, clock.monotonic() + _STRAGGLER_S)
            await self._background.pause(_TICK_S)

    def serve(self, job: ActiveJob) -> None:
        """Begin to start the job's tasks. It is served until `next_ended` returns it."""
        self._jobs.append(job)
        for here in job.hosts.values():
            if here.visit.snapshot:
                self.choose([here], here.visit.snapshot)
        for here in job.hosts.values():
            self._serve_host(here.visit)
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
                offers = {other.host.name: other.offers for other in rivals if other.offers}
                demands[here] = Demand(here.job.label, *wanted, offers)
        assignments = assign(list(demands.values()), jobs[0].host, snapshot, self.vram_by_pool) if demands else []
        for here, assignment in zip(demands, assignments, strict=True):
            here.offer(assignment.found)
        return {here: found.chosen for here, found in zip(demands, assignments, strict=True) if found.chosen}

    def begin(self, here: JobOnHost, placement: Placement, snapshot: Snapshot) -> LaunchSpec:
        job, board, host = here.job, here.job.board, here.host
        task = board.then if board.then and board.then_is_due else board.take()
        values = job.values_for(task, host.name, here.columns)
        attempt = board.begin(task, host, placement.gpus)
        spec = job.resolved.launch_spec(task, attempt.key, job.entry.owner, host, snapshot, placement, values)
        return spec | {"secrets": job.secrets}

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
        asked = self._store.requests(job.entry) if job.stored else {}
        for request in asked.values():
            await requests.carry_out(self.session, job, request)
        if job.cancelling:
            job.board.cancel_waiting()
        waiting.give_up_on_lost_attempts(job, self.session.listing, clock.time())
        progress = waiting.progress(job)
        news = len(progress.waiting_for) != len(job.entry.waiting_for)
        job.entry.waiting_for = progress.waiting_for
        self._save(job, answered=max(asked, default=0), always=news)
        if asked:
            self._wake(job)
        if job.hooks.on_progress:
            job.hooks.on_progress(progress)
        patience_s = waiting.patience_s(job)
        if patience_s is None:
            self._stuck_since.pop(job, None)
            return False
        return clock.monotonic() - self._stuck_since.setdefault(job, clock.monotonic()) >= patience_s

    async def _drop(self, job: ActiveJob) -> None:
        self._save(job)
        self._jobs.remove(job)
        self._was_wanted.pop(job, None)
        self._stuck_since.pop(job, None)
        if not self._jobs:
            await self.close()

    # Hosts.

    def _survey_host(self, here: JobOnHost) -> None:
        async def count(_: Visit, agent: AgentClient) -> None:
            await agent.observe(jobs=[here.identity])

        key = ("survey", here.host.name)
        if not here.visit.tried and not self._background.is_running(key):
            self._background.start(key, fanout.on_host(self.session, here.visit, count))

    def _serve_host(self, visit: Visit) -> None:
        name = visit.host.name
        if name in self._loops:
            self._loops[name].wake()
            return
        loop = self._loops[name] = HostLoop(self.session, visit, self)

        async def after_the_survey() -> None:
            await self._background.finished(("survey", name))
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
                    self._serve_host(visit)

    def _remove_host(self, visit: Visit) -> None:
        name = visit.host.name
        self._background.cancel(("survey", name))
        self._background.cancel(("loop", name))
        self._loops.pop(name, None)
        del self._visits[name]
        for job in self._jobs:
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
