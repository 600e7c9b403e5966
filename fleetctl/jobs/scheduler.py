"""The scheduler: it serves any number of jobs over one loop for each host, and decides which task starts where."""

import contextlib
import math
from collections.abc import AsyncIterator, Sequence

from msgspec.structs import replace

from fleetctl.events.outbox import Outbox
from fleetctl.jobs import requests, waiting
from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.background import Background
from fleetctl.jobs.beacon import Beacon
from fleetctl.jobs.delivery import Delivery
from fleetctl.jobs.host_loop import Choices
from fleetctl.jobs.loop_group import LoopGroup
from fleetctl.jobs.saving import Saver
from fleetctl.jobs.standstill import TELL_AFTER_S, Standstill
from fleetctl.model import Snapshot
from fleetctl.plan.assign import Demand, assign
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session, open_session
from fleetctl.session.visit import Visit
from fleetctl.store.jobs import JobStore
from fleetctl.text import some

_STRAGGLER_S = 3.0
"""How long the first hosts to answer wait for the rest, so that the least used GPUs of all are chosen."""
_TICK_S = 0.25


class Scheduler:
    def __init__(self, session: Session, store: JobStore) -> None:
        self.session = session
        self.outbox = Outbox(session)
        self.saver = Saver(store, session.clock)
        self._told_of_trouble = False
        self._jobs: list[ActiveJob] = []
        """The jobs that are being served. Earlier ones choose their GPUs first."""
        self._background = Background()
        self._loops = LoopGroup(session, self, self._jobs, self._background)
        self._health: dict[str, list[str | None] | None] = {}
        self._was_wanted: dict[ActiveJob, tuple[int, bool]] = {}
        self._served_since: dict[ActiveJob, float] = {}
        self._stuck_since: dict[ActiveJob, float] = {}
        self._standstills: dict[ActiveJob, Standstill] = {}
        self._deliveries: dict[ActiveJob, Delivery] = {}

    # What commands call.

    def find_hosts(self, job: ActiveJob) -> None:
        self._loops.find_hosts(job)

    async def survey(self, job: ActiveJob, everyone: bool) -> None:
        """Count the job's hosts for the first time. Unless `everyone` must answer, a slow host joins when it does."""
        hosts, clock = list(job.hosts.values()), self.session.clock
        for here in hosts:
            self._loops.survey(here)
        deadline = math.inf
        while (pending := sum(not here.surveyed for here in hosts)) and clock.monotonic() < deadline:
            self.session.controller.on_progress(len(hosts) - pending, len(hosts))
            if not everyone and any(here.surveyed and here.visit.state == "up" for here in hosts):
                deadline = min(deadline, clock.monotonic() + _STRAGGLER_S)
            await self._background.pause(_TICK_S)

    def serve(self, job: ActiveJob) -> None:
        """Begin to start the job's tasks. It is served until `next_ended` returns it."""
        self._jobs.append(job)
        self._standstills[job] = Standstill(job, self.outbox)
        self._deliveries[job] = Delivery(self.session, job, self.save)
        self._served_since[job] = self.session.clock.monotonic()
        for here in job.hosts.values():
            if here.visit.snapshot:
                self.choose([here], here.visit.snapshot)
        self._loops.serve(job)

    async def next_ended(self) -> ActiveJob:
        """Serve the jobs until one has ended, or nothing more can be done for it."""
        clock, ticked = self.session.clock, -math.inf
        while True:
            if due := clock.monotonic() - ticked >= _TICK_S:
                ticked = clock.monotonic()
            for job in list(self._jobs):
                self._deliver(job)
                over = (due and not job.error and await self._tick(job)) or waiting.has_ended(job)
                # A job that is being cancelled does not wait for the store. Its hosts keep the results meanwhile.
                if job.error or (over and (self._save(job) or job.cancelling)):
                    await self._drop(job)
                    return job
            self._follow_the_store()
            await self._background.pause(_TICK_S)

    async def close(self) -> None:
        await self._background.close()

    # What host loops call.

    def jobs_on(self, visit: Visit) -> list[JobOnHost]:
        found = (job.hosts.get(visit.host.name) for job in self._jobs if not job.error)
        return [here for here in found if here and here.visit is visit]

    def choose(self, jobs: Sequence[JobOnHost], snapshot: Snapshot) -> Choices:
        demands = {}
        for here in jobs:
            here.offer(None)
            if not self.saver.trouble and (wanted := here.wanted()):
                rivals = () if here.job.board.then_is_due else here.job.hosts.values()
                offers = {other.host.name: other.offers for other in rivals if other.offers and not other.files_in_use}
                demands[here] = Demand(here.job.label, *wanted, offers)
        host, inventory = jobs[0].host if jobs else None, self.session.inventory
        assignments = (
            assign(list(demands.values()), host, snapshot, inventory.vram_by_pool(host)) if host and demands else []
        )
        for here, assignment in zip(demands, assignments, strict=True):
            here.offer(assignment.found)
        return {here: found.chosen for here, found in zip(demands, assignments, strict=True) if found.chosen}

    def save(self) -> bool:
        saved = [self._save(job) for job in self._jobs]
        self._background.changed.set()
        return all(saved)

    def save_starts(self, jobs: Sequence[JobOnHost]) -> bool:
        # A `cancel` may have come since the last tick, as it has when this process was suspended.
        return not any(self._is_to_be_cancelled(job) for job in {here.job for here in jobs}) and self.save()

    def note_health(self, visit: Visit) -> None:
        """Record a change in a host's health, and notify about it in the background."""
        name, snapshot = visit.host.name, visit.snapshot
        health = [gpu.fault for gpu in snapshot.gpus or ()] if snapshot else None
        unchanged = name in self._health and self._health[name] == health
        if unchanged or visit.state == "busy" or not any(job.stored for job in self._jobs):
            return
        self._health[name] = health
        self.outbox.add_health(visit)

    # Jobs.

    def _follow_the_store(self) -> None:
        """Tell of a job store that stays unusable, and of its return."""
        trouble, labels = self.saver.trouble, some([job.label for job in self._jobs])
        lasting = self.session.clock.monotonic() - self.saver.trouble_since >= TELL_AFTER_S
        if trouble and lasting and not self._told_of_trouble:
            self._told_of_trouble = True
            self.outbox.add("job_paused", f"no task of {labels} can start, since {trouble.message}; fix: {trouble.fix}")
        elif self._told_of_trouble and not trouble:
            self._told_of_trouble = False
            self.outbox.add("job_resumed", f"the job store works again, and {labels} goes on")
        if not self.outbox.is_empty and not self._background.is_running("notify"):
            self._background.start("notify", self.outbox.flush_quietly())

    def _deliver(self, job: ActiveJob) -> None:
        key, delivery = ("delivery", job), self._deliveries[job]
        if not self._background.is_running(key) and not job.error and delivery.is_pending:
            self._background.start(key, delivery.run())
        job.delivering = self._background.is_running(key)

    def _save(self, job: ActiveJob) -> bool:
        had_trouble, changes = self.saver.trouble is not None, self.saver.save(job)
        if changes is None:
            return False
        # New work, or a copy of a task that is now done, is news for the other hosts.
        was_waiting, then_was_due = self._was_wanted.get(job, (0, False))
        now_waiting, then_is_due = self._was_wanted[job] = job.board.counts["waiting"], job.board.then_is_due
        new_work = now_waiting > was_waiting or (then_is_due and not then_was_due)
        if new_work or had_trouble or any(task.state == "done" and task.open for task in changes):
            self._loops.wake(job)
        return True

    async def _tick(self, job: ActiveJob) -> bool:
        """Do what depends on the time, or on other processes. Says whether to give the job up."""
        clock = self.session.clock
        await self._answer_requests(job)
        if job.cancelling:
            job.board.cancel_waiting()
        waiting.give_up_on_lost_attempts(job, self._loops.roster, clock.time())
        self._standstills[job].follow(clock.monotonic())
        progress = waiting.progress(job, self._loops.roster)
        job.entry_changed |= progress.waiting_for != job.entry.waiting_for
        job.entry.waiting_for = progress.waiting_for
        self._save(job)
        if job.hooks.on_begun and waiting.has_begun(
            job, self._loops.roster, clock.monotonic() - self._served_since[job]
        ):
            if not_ready := waiting.hosts_not_ready(job, self._loops.roster):
                job.note(f"{job.label} has no host yet, and waits a day for one ({some(not_ready, 3)}).")
            job.hooks.on_begun(job.label)
            job.hooks.on_begun = None
        if job.hooks.on_progress:
            trouble = self.saver.trouble
            job.hooks.on_progress(replace(progress, waiting_for=[trouble.message]) if trouble else progress)
        patience_s = waiting.patience_s(job, self._loops.roster)
        if patience_s is None:
            self._stuck_since.pop(job, None)
            return False
        return clock.monotonic() - self._stuck_since.setdefault(job, clock.monotonic()) >= patience_s

    async def _answer_requests(self, job: ActiveJob) -> None:
        """Requests that come after a `cancel` stay in the store, for the next controller."""
        if job.cancelling:
            return
        if Beacon(self.session.inventory.path, job.label).cancel_is_asked():
            job.cancelling = True
            self._loops.wake(job)
            return
        for number, request in self.saver.requests(job).items():
            if request.cancel:
                job.cancelling, job.cancel_request = True, number
                self._loops.wake(job)
                return
            if any(here.visit.state == "up" and not here.claimed for here in job.hosts.values()):
                return
            await requests.carry_out_retry(self.session, job, request)
            job.answered, job.entry_changed = number, True
            self._save(job)
            self._loops.wake(job)

    def _is_to_be_cancelled(self, job: ActiveJob) -> bool:
        asked = any(request.cancel for request in self.saver.requests(job).values())
        return asked or Beacon(self.session.inventory.path, job.label).cancel_is_asked()

    async def _drop(self, job: ActiveJob) -> None:
        self._jobs.remove(job)
        for by_job in (self._was_wanted, self._served_since, self._stuck_since, self._standstills, self._deliveries):
            by_job.pop(job, None)
        await self._background.stop([("delivery", job)])
        await self._loops.leave(job)
        if not self._jobs:
            await self._background.stop(["notify"])


@contextlib.asynccontextmanager
async def open_scheduler(controller: Controller, store: JobStore, dry_run: bool) -> AsyncIterator[Scheduler]:
    async with open_session(controller, Selection(), dry_run) as session:
        scheduler = Scheduler(session, store)
        try:
            yield scheduler
        finally:
            await scheduler.close()
