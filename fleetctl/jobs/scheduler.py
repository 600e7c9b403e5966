"""The scheduler: it serves any number of jobs over one loop for each host, and decides which task starts where."""

import bisect
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from fleetctl.errors import FleetError
from fleetctl.events.outbox import Outbox
from fleetctl.jobs import requests, waiting
from fleetctl.jobs.active import ActiveJob, JobOnHost
from fleetctl.jobs.background import Background
from fleetctl.jobs.beacon import Beacon
from fleetctl.jobs.choosing import Chooser
from fleetctl.jobs.delivery import Delivery
from fleetctl.jobs.dependencies import Dependencies
from fleetctl.jobs.host_loop import Choices
from fleetctl.jobs.loop_group import LoopGroup
from fleetctl.jobs.meetings import Meeting, Meetings
from fleetctl.jobs.saving import Saver
from fleetctl.jobs.standstill import TELL_AFTER_S, Standstill
from fleetctl.model import Snapshot
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session, open_session
from fleetctl.session.visit import Visit
from fleetctl.store.jobs import JobStore
from fleetctl.store.sqlite import Unavailable
from fleetctl.text import some

_STRAGGLER_S = 3.0
"""How long the first hosts to answer wait for the rest, so that the least used GPUs of all are chosen."""
_TICK_S = 0.25
_CALM_TICK_S = 2.0


class Scheduler:
    def __init__(self, session: Session, store: JobStore) -> None:
        self.session = session
        self.outbox = Outbox(session)
        self.saver = Saver(store, session.clock)
        self._told_of_trouble = False
        self._jobs: list[ActiveJob] = []
        """The jobs that are being served, in the order of the queue."""
        self.dependencies = Dependencies(session.controller, store)
        self._chooser = Chooser(session, store, self._jobs)
        self._ticked_at = self._changed_at = -math.inf
        self._background = Background()
        self._loops = LoopGroup(session, self, self._jobs, self._background)
        self._meetings = Meetings()
        self._health: dict[str, list[str | None] | None] = {}
        self._was_wanted: dict[ActiveJob, tuple[int, bool]] = {}
        self._served_since: dict[ActiveJob, float] = {}
        self._stuck_since: dict[ActiveJob, float] = {}
        self._standstills: dict[ActiveJob, Standstill] = {}
        self._deliveries: dict[ActiveJob, Delivery] = {}

    # What commands call.

    def outlast_the_jobs(self) -> None:
        """Keep the hosts' loops when the last job has left, since more may come."""
        self._loops.lasting = True

    async def list_again(self) -> None:
        await self._loops.list_again()

    def find_hosts(self, job: ActiveJob) -> None:
        self._loops.find_hosts(job)

    async def survey(self, job: ActiveJob, everyone: bool, until: Callable[[], bool] | None = None) -> None:
        """Count the job's hosts for the first time. Unless `everyone` must answer, a slow host joins when it does."""
        hosts, clock = list(job.hosts.values()), self.session.clock
        for here in hosts:
            self._loops.survey(here)
        deadline = math.inf
        while (pending := sum(not here.surveyed for here in hosts)) and clock.monotonic() < deadline:
            if until and until():
                break
            self.session.controller.on_progress(len(hosts) - pending, len(hosts))
            if not everyone and any(here.surveyed and here.visit.state == "up" for here in hosts):
                deadline = min(deadline, clock.monotonic() + _STRAGGLER_S)
            await self._background.pause(_TICK_S)

    def serve(self, job: ActiveJob) -> None:
        """Begin to start the job's tasks. It is served until `step` returns it."""
        needs, rank = job.definition.needs, job.entry.rank
        earlier = (other for other in self._jobs if other.entry.rank < rank and other.board.counts["waiting"])
        is_behind = any(other.definition.needs == needs for other in earlier)
        bisect.insort(self._jobs, job, key=lambda other: other.entry.rank)
        self._ticked_at = -math.inf
        self._standstills[job] = Standstill(job, self.outbox)
        self._deliveries[job] = Delivery(self.session, job, self.save)
        self._served_since[job] = self.session.clock.monotonic()
        self._follow_dependencies([job])
        for here in () if is_behind else job.hosts.values():
            if here.visit.snapshot:
                self.choose([here], here.visit.snapshot)
        self._loops.serve(job, is_behind)

    async def next_ended(self) -> ActiveJob:
        """Serve the one job until it has ended or left, or nothing more can be done for it."""
        while not (ended := await self.step(_TICK_S)):
            await self.pause(_TICK_S)
        return ended[0]

    async def step(self, tick_s: float) -> list[ActiveJob]:
        """Returns the jobs that are no longer served. What depends on the time is done once in `tick_s`."""
        now, ended = self.session.clock.monotonic(), []
        if due := now - self._ticked_at >= tick_s:
            self._ticked_at = now
            self._follow_dependencies(self._jobs)
        for job in list(self._jobs):
            self._deliver(job)
            over = (due and not job.error and await self._tick(job)) or waiting.has_ended(job)
            job.left = not over and bool(job.leave_when and not job.cancelling and job.leave_when())
            # A job that is being cancelled does not wait for the store. Its hosts keep the results meanwhile.
            if job.error or ((over or job.left) and (self._save(job) or job.cancelling)):
                await self._drop(job)
                ended.append(job)
        if due or ended:
            self._chooser.show(can_start=not self.saver.trouble)
            self._count_for_max_gpus()
        self._follow_the_store()
        return ended

    @property
    def pace_s(self) -> float:
        """The time from one tick to the next for a scheduler that nobody watches. It is long while nothing happens."""
        return _TICK_S if self.session.clock.monotonic() - self._changed_at < _CALM_TICK_S else _CALM_TICK_S

    def wake(self, job: ActiveJob) -> None:
        self._loops.wake(job)

    def hurry(self) -> None:
        """Another process has left a request."""
        self._ticked_at = -math.inf
        self._background.changed.set()

    async def pause(self, seconds: float) -> None:
        await self._background.pause(seconds)

    def start_beside(self, key: Hashable, work: Coroutine[Any, Any, None]) -> None:
        """`pause` returns when the work ends, and raises its error."""
        self._background.start(key, work)

    async def close(self) -> None:
        self._chooser.turns.close()
        await self._background.close()

    # What host loops call.

    def jobs_on(self, visit: Visit) -> list[JobOnHost]:
        found = (job.hosts.get(visit.host.name) for job in self._jobs if not job.error)
        return [here for here in found if here and here.visit is visit]

    def choose(self, jobs: Sequence[JobOnHost], snapshot: Snapshot) -> Choices:
        for here in jobs:
            here.offer(None)
        choices = {} if self.saver.trouble else self._chooser.choose(jobs, snapshot)
        for here in jobs:
            was_chosen, here.is_chosen = here.is_chosen, here in choices and bool(here.job.nodes)
            if here.is_chosen and not was_chosen:
                # This host's room may be what the others have lacked.
                self._loops.wake_hosts(h for h in here.job.hosts.values() if h.offers and not h.is_chosen)
        return choices

    def call_meeting(self, job: ActiveJob) -> None:
        self._loops.wake_hosts(self._meetings.call(job))

    def meeting_of(self, visit: Visit) -> Meeting | None:
        return self._meetings.of(visit.host.name)

    def save(self) -> bool:
        saved = [self._save(job) for job in self._jobs]
        self._background.changed.set()
        return all(saved)

    def save_starts(self, starts: Mapping[str, JobOnHost]) -> bool:
        jobs = dict.fromkeys(here.job for here in starts.values())
        if any(job not in self._jobs or self._is_to_be_stopped(job) for job in jobs):
            return False
        return self.save() and self._chooser.is_within_max_gpus(starts)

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
        trouble, labels = self.saver.trouble, some([job.label for job in self._jobs] or ["the queue"])
        lasting = self.session.clock.monotonic() - self.saver.trouble_since >= TELL_AFTER_S
        if trouble and lasting and not self._told_of_trouble:
            self._told_of_trouble = True
            self.outbox.add("job_paused", f"no task of {labels} can start, since {trouble.message}; fix: {trouble.fix}")
        elif self._told_of_trouble and not trouble:
            self._told_of_trouble = False
            self.outbox.add("job_resumed", f"the job store works again, and {labels} goes on")
        if not self.outbox.is_empty and not self._background.is_running("notify"):
            self._background.start("notify", self.outbox.flush_quietly())

    def _follow_dependencies(self, jobs: Sequence[ActiveJob]) -> None:
        jobs = [job for job in jobs if job.entry.after and not (job.cancelling or job.paused)]
        try:
            outcomes = self.dependencies.outcomes([job.entry.after for job in jobs])
        except Unavailable:
            return
        except FleetError as error:
            for job in jobs:
                job.error = error
            return
        for job, outcome in zip(jobs, outcomes, strict=True):
            if outcome.failure or len(outcome.pending) < len(job.entry.after):
                job.cancelling, job.entry.cancelled_because = bool(outcome.failure), outcome.failure
                job.entry.after, job.entry_changed = list(outcome.pending), True
                self._loops.wake(job)

    def _count_for_max_gpus(self) -> None:
        """A job with no controller may have tasks on hosts that ours do not use."""
        others, wanted = self._chooser.turns.held_by_others, any(job.board.counts["waiting"] for job in self._jobs)
        if wanted and others.uncounted_hosts() and not self._background.is_running("count"):
            self._background.start("count", others.count_hosts(self._loops.visits))

    def _deliver(self, job: ActiveJob) -> None:
        key, delivery = ("delivery", job), self._deliveries[job]
        lacks_secrets = job.missing_secret and job.board.then_is_due and not job.board.uncollected
        if (
            not self._background.is_running(key)
            and not (job.error or job.paused or lacks_secrets)
            and delivery.is_pending
        ):
            self._background.start(key, delivery.run())
        job.delivering = self._background.is_running(key)

    def _save(self, job: ActiveJob) -> bool:
        had_trouble, changes = self.saver.trouble is not None, self.saver.save(job)
        if changes is None:
            return False
        if changes:
            self._changed_at = self.session.clock.monotonic()
        # New work, or a copy of a task that is now done, is news for the other hosts.
        was_waiting, then_was_due = self._was_wanted.get(job, (0, False))
        now_waiting, then_is_due = self._was_wanted[job] = job.board.counts["waiting"], job.board.then_is_due
        new_work = now_waiting > was_waiting or (then_is_due and not then_was_due)
        if new_work or had_trouble or any(task.state == "done" and task.open for task in changes):
            self._loops.wake(job)
        # So is the end of a part, for the parts that are to be stopped or checked after it.
        concerned = {a.host for task in changes for a in task.open if a.abandoned or a.awaits_peers}
        self._loops.wake_hosts(job.hosts[name] for name in concerned if name in job.hosts)
        return True

    async def _tick(self, job: ActiveJob) -> bool:
        """Do what depends on the time, or on other processes. Says whether to give the job up."""
        clock = self.session.clock
        await self._answer_requests(job)
        waiting.give_up_on_lost_attempts(job, self._loops.roster, clock.time())
        if job.cancelling:
            job.board.cancel_waiting()
        missing_secret = job.missing_secret if job.has_tasks_to_start else None
        job.entry_changed |= job.cancelling > job.entry.cancelled or missing_secret != job.entry.missing_secret
        job.entry.cancelled, job.entry.missing_secret = job.entry.cancelled or job.cancelling, missing_secret
        waiting.cut_off_silent_parts(job, clock.monotonic())
        self._standstills[job].follow(clock.monotonic())
        progress = waiting.progress(job, self._loops.roster)
        self._note_obstacles(job, progress.waiting_for)
        requests.keep_sparing(job, clock.time())
        self._save(job)
        if job.board.counts["waiting"] and not (job.board.open or job.paused or job.is_unattended):
            job.error = job.error or waiting.over_max_gpus(job.label, job.definition, self.session.inventory)
        served_s = clock.monotonic() - self._served_since[job]
        if job.hooks.detach and not job.is_unattended and waiting.has_begun(job, self._loops.roster, served_s):
            if not_ready := waiting.hosts_not_ready(job, self._loops.roster):
                job.note(f"{job.label} has no host yet, and waits a day for one ({some(not_ready, 3)}).")
            job.is_unattended = True
        if job.hooks.on_progress:
            trouble = self.saver.trouble
            job.hooks.on_progress(replace(progress, waiting_for=[trouble.message]) if trouble else progress)
        patience_s = waiting.patience_s(job, self._loops.roster)
        if patience_s is None:
            self._stuck_since.pop(job, None)
            return False
        return clock.monotonic() - self._stuck_since.setdefault(job, clock.monotonic()) >= patience_s

    def _note_obstacles(self, job: ActiveJob, lines: list[str]) -> None:
        """Each change is a write to the job store, so a job that waits behind a like one has no list of its own."""
        earlier = self._jobs[: self._jobs.index(job)]
        if any(o.entry.needs == job.entry.needs and o.board.counts["waiting"] and o.entry.waiting_for for o in earlier):
            lines = []
        job.entry_changed |= lines != job.entry.waiting_for
        job.entry.waiting_for = lines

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
            if request.stop_as:
                requests.apply_stop(job, request, self.session.clock.time())
            elif any(here.visit.state == "up" and not here.claimed for here in job.hosts.values()):
                return
            else:
                await requests.carry_out_retry(self.session, job, request)
            job.answered, job.entry_changed = number, True
            self._save(job)
            self._loops.wake(job)

    def _is_to_be_stopped(self, job: ActiveJob) -> bool:
        """A `cancel` may have come since the last tick, as it has when this process was suspended."""
        asked = any(request.cancel or request.stop_as for request in self.saver.requests(job).values())
        return asked or Beacon(self.session.inventory.path, job.label).cancel_is_asked()

    async def _drop(self, job: ActiveJob) -> None:
        self._jobs.remove(job)
        self._meetings.call_off(job)
        for by_job in (self._was_wanted, self._served_since, self._stuck_since, self._standstills, self._deliveries):
            by_job.pop(job, None)
        await self._background.stop([("delivery", job)])
        await self._loops.leave(job)
        if not (self._jobs or self._loops.lasting):
            await self._background.stop(["notify", "count"])


@contextlib.asynccontextmanager
async def open_scheduler(controller: Controller, store: JobStore, dry_run: bool) -> AsyncIterator[Scheduler]:
    async with open_session(controller, Selection(), dry_run) as session:
        scheduler = Scheduler(session, store)
        try:
            yield scheduler
        finally:
            await scheduler.close()
