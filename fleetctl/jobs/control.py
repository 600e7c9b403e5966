"""Taking control of a job for the length of one command. A job has one controller at a time, under a local lock.

A `retry` or a `cancel` that cannot get the lock leaves a request in the job store. Whoever holds the lock carries out
the requests in order, and deletes each one only when it is done. So none is lost, and none undoes a later one.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection

from msgspec.structs import replace

from fleetctl import files
from fleetctl.jobs import claims, entries, finish, preview, queueing, reporting, requests, waiting
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.background import Halt
from fleetctl.jobs.beacon import Beacon
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.jobs.dependencies import folder_of
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.jobs.scheduler import Scheduler, open_scheduler
from fleetctl.report import JobsReport
from fleetctl.session.controller import Controller
from fleetctl.store import sqlite
from fleetctl.store.jobs import JobEntry, JobStore

_SIGN_OF_LIFE_S = 2.0


class JobControl(contextlib.AsyncExitStack):
    """What one command holds until it ends: the job store, the job's lock and the scheduler."""

    def __init__(self, controller: Controller, dry_run: bool, store_wait_s: float = sqlite.WAIT_S) -> None:
        super().__init__()
        self._controller = controller
        self._dry_run = dry_run
        self._scheduler: Scheduler | None = None
        self.has_lock = False
        self._given_at = controller.clock.time()
        """A job's place follows this, however long its command then takes to freeze files or count hosts."""
        if not dry_run:
            self.callback(queueing.ring, controller.inventory.path)  # By then the job's lock is free.
        self.store = self.enter_context(contextlib.closing(JobStore(controller.inventory.path, store_wait_s)))

    async def lock(self, label: str, give_up: Callable[[], bool]) -> bool:
        """Wait for the job's lock, and say whether we may go on. A dry run needs no lock."""
        while not self._dry_run:
            with contextlib.ExitStack() as attempt:
                if attempt.enter_context(files.held("job", self._controller.inventory.path, label)):
                    self.enter_context(attempt.pop_all())
                    self._start_beacon(label)
                    self.has_lock = True
                    break
            if give_up():
                return False
            await asyncio.sleep(0.05)
        return True

    def _start_beacon(self, label: str) -> None:
        beacon = Beacon(self._controller.inventory.path, label)
        beacon.reset()

        async def show_signs_of_life() -> None:
            while True:
                trouble = self._scheduler.saver.trouble if self._scheduler else None
                beacon.show(
                    self._controller.clock.time(), f"{trouble.message}; fix: {trouble.fix}" if trouble else None
                )
                await asyncio.sleep(_SIGN_OF_LIFE_S)

        self.callback(asyncio.create_task(show_signs_of_life()).cancel)

    async def scheduler(self) -> Scheduler:
        if self._scheduler is None:
            self._scheduler = await self.enter_async_context(
                open_scheduler(self._controller, self.store, self._dry_run)
            )
        return self._scheduler

    def stored_job(self, label: str, skip_damaged_tasks: bool = False) -> ActiveJob | None:
        entry = entries.labelled(self.store, label)
        if entry is None:
            return None
        board = Board(self.store.tasks(entry, skip_damaged=skip_damaged_tasks))
        return ActiveJob(ResolvedJob.of_entry(self._controller.inventory, entry), entry, board)

    async def answer_earlier_requests(self, resolved: ResolvedJob, before: int | None = None) -> None:
        """Carry out the requests that were waiting when we took the lock, or only those made `before` our own."""
        for number, request in {} if self._dry_run else self.store.requests_for(resolved.label).items():
            if before is not None and number >= before:
                break
            if request.cancel:
                await self.cancel(resolved, number)
            elif request.stop_as and (job := self.stored_job(resolved.label)):
                requests.apply_stop(job, request, self._controller.clock.time())
                self.store.save(job.entry, job.board.take_changes(), answered=number)
            elif job := self.stored_job(resolved.label):
                scheduler = await self.scheduler()
                scheduler.find_hosts(job)
                await preview.catch_up(scheduler.session, job)
                await requests.carry_out_retry(scheduler.session, job, request)
                self.store.save(job.entry, job.board.take_changes(), answered=number)

    def withdraw_on_error(self, number: int) -> None:
        """If this command ends in an error, its request must not take effect at some later `run`."""

        def withdraw(_kind: object, error: BaseException | None, _traceback: object) -> None:
            if isinstance(error, Exception):
                with contextlib.suppress(sqlite.StoreError):
                    self.store.answer(number)

        self.push(withdraw)

    def job_to_cancel(self, resolved: ResolvedJob) -> ActiveJob:
        """A job that was not run from here can be cancelled too, for when its own controller is gone."""
        job = self.stored_job(resolved.label) or ActiveJob(resolved, entries.new(resolved), Board([]))
        job.cancelling, job.board.retries = True, 0
        return job

    async def cancel(self, resolved: ResolvedJob, request_number: int) -> ActiveJob:
        job, scheduler = self.job_to_cancel(resolved), await self.scheduler()
        job.stored = entries.labelled(self.store, resolved.label) is not None
        scheduler.find_hosts(job)
        job.hosts = {name: here for name, here in job.hosts.items() if here.needs_a_claim or here.attempts()}
        await scheduler.survey(job, everyone=False)
        await self._serve_to_the_end(job)
        if job.stored and (job.entry_changed or job.board.has_changes):
            # The tasks were stopped without waiting for the store. The request must stay until it has the result.
            self.store.save(job.entry, job.board.take_changes())
        self.store.set_queued(job.entry, False)
        self.store.answer(request_number)
        return job

    async def stop_tasks(self, job: ActiveJob, numbers: Collection[int]) -> None:
        """Serve the job, without starting anything, until these tasks have been stopped or their hosts have failed."""
        scheduler, attempts = await self.scheduler(), [a for number in numbers for a in job.board.tasks[number].open]
        attempts = [attempt for attempt in attempts if attempt.stop_as]
        scheduler.find_hosts(job)
        job.hosts = {name: here for name, here in job.hosts.items() if any(a in attempts for a in here.attempts())}
        await scheduler.survey(job, everyone=True)
        job.stored = job.paused = True
        job.leave_when = lambda: not any(a.key in job.board.open and a.silent_since is None for a in attempts)
        await self._serve_to_the_end(job)
        requests.keep_sparing(job, self._controller.clock.time())
        self.store.save(job.entry, job.board.take_changes())

    def is_queued(self, entry: JobEntry) -> bool:
        return entry.owner in self.store.queued()

    def is_with_the_scheduler(self, entry: JobEntry) -> bool:
        """The job is queued, and the background scheduler is running."""
        return self.is_queued(entry) and queueing.has_scheduler(self._controller.inventory.path)

    async def _make_ready(self, job: ActiveJob) -> None:
        """Raise what would keep the job from running, and give it its place in the queue."""
        scheduler, board, entry, definition = await self.scheduler(), job.board, job.entry, job.definition
        for here in job.hosts.values():
            if here.visit.snapshot and (error := claims.foreign_claim(here, here.visit.snapshot)):
                raise error
        # `then` can still become due if missing outputs have been supplied, or a copy that was given up succeeds.
        if board.state() in UNDER_WAY or (board.then and (board.counts["incomplete"] or board.open)):
            await job.load(scheduler.session)
        if board.counts["waiting"] and (
            error := waiting.over_max_gpus(job.label, definition, self._controller.inventory)
        ):
            raise error
        has_begun = any(task.attempts for task in board.touched())
        names = () if has_begun or not board.counts["waiting"] else definition.after
        earlier = scheduler.dependencies.check(job.label, names)
        entry.after = [other.label for other in earlier]
        entry.after_folder = folder_of(self._controller.inventory, earlier[-1]) if earlier else entry.after_folder
        if not self.is_queued(entry):
            entry.queued_at = self._given_at
        entry.priority, entry.needs = definition.priority, definition.needs
        if board.state() in ("waiting", "running"):
            entry.announced = entry.cancelled_because = None
        entry.stopped_by, entry.problems, entry.fresh, entry.cancelled = None, [], False, False
        entry.definition = entry.missing_secret = None
        entry.setup_round += 1

    async def enqueue(self, job: ActiveJob, answering: int | None = None) -> JobsReport:
        """Check the job, and leave it to the background scheduler."""
        await self._make_ready(job)
        if self._dry_run:
            return await preview.dry_run(await self.scheduler(), job)
        return await self._hand_over(job, answering)

    async def _hand_over(self, job: ActiveJob, answering: int | None = None) -> JobsReport:
        entry, session = job.entry, (await self.scheduler()).session
        entry.fresh, entry.unawaited = job.fresh, True
        job.keep_definition()
        if any(other.handed_off for other in self.store.queued_jobs()):
            job.note("This takes back the tasks that were handed off. Run `fleetctl handoff` again before you leave.")
        self.store.wait_only_briefly(False)
        self.store.save(entry, job.board.take_changes(), answered=answering or 0, enqueue=True)
        await queueing.wake_scheduler(self._controller, {entry.owner: job.secrets}, session.own_secrets())
        report = replace(reporting.job_report(entry, job.board, True, lazy=job.hooks.lazy_tasks), queued=True)
        return JobsReport(ok=True, jobs=(report,), notes=tuple(dict.fromkeys([*session.notes, *job.notes])))

    async def run(self, job: ActiveJob, replacing: JobEntry | None = None, answering: int | None = None) -> JobsReport:
        """Check the job, store it, and serve it to its end. `answering` is the request that its board now meets."""
        scheduler, board, entry = await self.scheduler(), job.board, job.entry
        await self._make_ready(job)
        if self._dry_run:
            return await preview.dry_run(scheduler, job)
        if job.hooks.detach:
            job.leave_when = lambda: job.is_unattended and not job.delivering
        self.store.save(entry, board.take_changes(), replacing, answering or 0)
        self.store.wait_only_briefly()
        job.stored = True
        try:
            await claims.claim_first_host(scheduler.session, job)
            await self._serve_to_the_end(job)
            if job.left:
                return await self._hand_over(job)
            for note in reporting.note_on_old_outputs(entry, board):
                job.note(note)
            return await finish.announce(scheduler, job)
        except Halt as halt:
            raise halt.error from None

    async def _serve_to_the_end(self, job: ActiveJob) -> None:
        scheduler = await self.scheduler()
        if not job.error:
            scheduler.serve(job)
            try:
                await scheduler.next_ended()
            except Halt as halt:
                raise halt.error from None
        if job.error:
            raise job.error
        if not (job.left or job.paused):
            await finish.release_hosts(scheduler.session, job)
