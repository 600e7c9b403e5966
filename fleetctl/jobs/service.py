"""The background scheduler: it takes queued jobs up in their turn, sees each to its end, and leaves with the last."""

import asyncio
import contextlib
import math
from collections.abc import Callable
from pathlib import Path

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.events.outbox import Outbox
from fleetctl.jobs import finish
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.background import Halt
from fleetctl.jobs.beacon import Beacon
from fleetctl.jobs.bell import Bell
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.jobs.progress import Hooks
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.jobs.scheduler import Scheduler
from fleetctl.jobs.standstill import TELL_AFTER_S
from fleetctl.plan.admission import admit
from fleetctl.secrets import Secrets
from fleetctl.session.controller import Controller
from fleetctl.session.fanout import as_bug
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session, open_session
from fleetctl.store.jobs import JobEntry, JobStore
from fleetctl.store.sqlite import BRIEF_WAIT_S, Unavailable

_LINGER_S = 3.0
"""A script that submits one job after another keeps one scheduler, and its connections."""
_SIGN_OF_LIFE_S = 10.0
_FIRST_COUNT_S = 3.0


async def serve_queue(controller: Controller, bell: Bell, log: Callable[[str], None]) -> None:
    stamp = _stamp(controller.inventory.path)
    controller.reload()  # Any edit after this one changes the stamp.
    async with open_session(controller, Selection()) as session:
        outage = _Outage(session)
        if store := await _open_store(session, bell, outage):
            with contextlib.closing(store):
                await _Service(Scheduler(session, store), store, bell, log, stamp, outage).run()


class _Outage:
    """Tells of a job store that stays unreadable while no job is being served. Otherwise the scheduler does."""

    def __init__(self, session: Session) -> None:
        self.outbox = Outbox(session)
        self._clock = session.clock
        self._since = math.inf
        self._told = False

    def lasts(self, error: Unavailable) -> None:
        self._since = min(self._since, self._clock.monotonic())
        if not self._told and self._clock.monotonic() - self._since >= TELL_AFTER_S:
            self._told = True
            self.outbox.add("job_paused", f"no queued task can start, since {error.message}; fix: {error.fix}")

    def is_over(self) -> None:
        if self._told:
            self.outbox.add("job_resumed", "the job store works again, and the queue goes on")
        self._since, self._told = math.inf, False


async def _open_store(session: Session, bell: Bell, outage: _Outage) -> JobStore | None:
    while not bell.must_leave(session.clock.time()):
        try:
            return JobStore(session.inventory.path, BRIEF_WAIT_S)
        except Unavailable as error:
            outage.lasts(error)
        if not outage.outbox.is_empty:
            await outage.outbox.flush(patience_s=0)
        await asyncio.sleep(1)
        bell.read()
    return None


def _stamp(path: Path) -> object:
    with contextlib.suppress(OSError):
        info = path.stat()
        return info.st_ino, info.st_size, info.st_ctime_ns
    return None


class _Service:
    def __init__(
        self,
        scheduler: Scheduler,
        store: JobStore,
        bell: Bell,
        log: Callable[[str], None],
        stamp: object,
        outage: _Outage,
    ) -> None:
        self._scheduler = scheduler
        self._outage, scheduler.outbox = outage, outage.outbox
        self._session = scheduler.session
        self._store = store
        self._bell = bell
        self._log = log
        self._path = self._session.inventory.path
        self._inventory_stamp = stamp
        self._looked_at = -math.inf
        self._mark: object = None
        self._queued: dict[str, JobEntry] = {}
        """By owner, in order. The entries of the jobs that we hold may be out of date."""
        self._under_way: set[str] = set()
        """The owners of the jobs that have tasks on hosts."""
        self._locks: dict[str, contextlib.ExitStack] = {}
        self._served: dict[str, ActiveJob] = {}
        self._shown: tuple[float, str | None] = (-math.inf, None)

    async def run(self) -> None:
        scheduler = self._scheduler
        scheduler.outlast_the_jobs()
        self._bell.listen(self._hurry)
        try:
            await self._serve()
        except (Halt, Exception) as caught:
            error = caught.error if isinstance(caught, Halt) else caught
            await scheduler.close()
            for job in self._served.values():
                await finish.announce_failure(scheduler, job, error if isinstance(error, FleetError) else as_bug(error))
            raise error from None
        finally:
            # No loop may start a task once another process can have its job.
            await scheduler.close()
            for lock in self._locks.values():
                lock.close()

    async def _serve(self) -> None:
        scheduler, clock = self._scheduler, self._session.clock
        busy_at = clock.monotonic()
        while not self._bell.must_leave(clock.time()):
            if clock.monotonic() - self._looked_at >= scheduler.pace_s:
                self._looked_at = clock.monotonic()
                await self._look()
                self._pass_on_secrets()
            for job in await scheduler.step(scheduler.pace_s):
                self._finish(job)
            self._show_signs_of_life()
            if self._queued or self._locks:
                busy_at = clock.monotonic()
            elif clock.monotonic() - busy_at >= _LINGER_S and self._bell.fall_silent_if(self._is_idle):
                break
            await scheduler.pause(scheduler.pace_s)
        scheduler.save()

    async def _look(self) -> None:
        try:
            self._read_queue()
            await self._follow_the_inventory()
            await self._take_up_jobs()
        except Unavailable as error:
            if not self._served:
                self._outage.lasts(error)
        else:
            self._outage.is_over()

    def _is_idle(self) -> bool:
        with contextlib.suppress(Unavailable):
            return not self._store.queued()
        return False

    def _hurry(self) -> None:
        self._looked_at = -math.inf
        self._scheduler.hurry()

    async def _follow_the_inventory(self) -> None:
        if (stamp := _stamp(self._path)) != self._inventory_stamp:
            self._inventory_stamp = stamp
            self._session.read_inventory_again()
            if problem := self._session.controller.bad_edit:
                self._log(problem.message)
            self._session.secrets.supply(self._bell.own_secrets)
            await self._scheduler.list_again()
        elif self._session.secrets.supply(self._bell.own_secrets) and self._session.listing.problems:
            await self._scheduler.list_again()

    def _read_queue(self) -> None:
        if (mark := self._store.change_mark()) != self._mark:
            entries = sorted(self._store.queued_jobs(), key=lambda entry: entry.rank)
            self._under_way = {owner for owner, _ in self._store.open_attempts()}
            self._queued, self._mark = {entry.owner: entry for entry in entries}, mark
            for owner in self._bell.secrets.keys() - self._queued.keys():
                del self._bell.secrets[owner]

    def _pass_on_secrets(self) -> None:
        """`retry` and `wait` bring them for a job that is being served."""
        for owner, job in self._served.items():
            if (brought := self._bell.secrets.get(owner)) and not brought.items() <= job.secrets.items():
                job.secrets = job.secrets | brought
                if job.missing_secret and job.secrets.keys() >= set(job.definition.secrets):
                    job.missing_secret = None
                    self._scheduler.wake(job)

    def _choose(self) -> list[str]:
        """The owners of the jobs to take up now. Those that have fallen far back are told to leave."""
        unheld = [entry for owner, entry in self._queued.items() if owner not in self._locks]
        dependent = [entry for entry in unheld if entry.after]
        outcomes = self._scheduler.dependencies.outcomes([entry.after for entry in dependent])
        pending = {entry.owner for entry, outcome in zip(dependent, outcomes, strict=True) if outcome.pending}
        urgent = {entry.owner for entry, outcome in zip(dependent, outcomes, strict=True) if outcome.failure}
        urgent |= self._under_way
        waiting = {entry.owner for entry in unheld} - pending
        waiting |= {owner for owner, job in self._served.items() if job.board.counts["waiting"]}
        in_order = ((owner, entry.needs) for owner, entry in self._queued.items() if owner in waiting)
        front, far_back = admit(in_order, len(self._session.listing.hosts))
        for owner, job in self._served.items():
            job.leave_when = job.is_at_rest if owner in far_back else None
        return [entry.owner for entry in unheld if entry.owner in front or entry.owner in urgent]

    async def _take_up_jobs(self) -> None:
        """All are served at one moment, so that none gets ahead because its secrets were read first."""
        if not (owners := self._choose()):
            return
        inventory, ready = self._session.inventory, list[ActiveJob]()
        # The secrets are read anew, since a scheduler may outlive a key.
        with contextlib.closing(Secrets(inventory.secret_stores, self._path.parent)) as secrets:
            for owner in owners:
                with contextlib.suppress(Unavailable):
                    ready += filter(None, [await self._take_up(owner, secrets)])
        if ready and not any(visit.tried for visit in self._session.visits):
            self._scheduler.find_hosts(ready[0])
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FIRST_COUNT_S):
                    await self._scheduler.survey(ready[0], everyone=False)
        for job in ready:
            self._serve_job(job)

    async def _take_up(self, owner: str, secrets: Secrets) -> ActiveJob | None:
        label = self._queued[owner].label
        with contextlib.ExitStack() as lock:
            if not lock.enter_context(files.held("job", self._path, label)):
                return None
            if (entry := self._store.queued_job(owner)) is None:
                return None
            job = ActiveJob(ResolvedJob.of_entry(self._session.inventory, entry), entry, Board([]))
            try:
                job.board = Board(self._store.tasks(entry))
                job.set_definition(self._definition(entry))
                job.update_then()
                self._bell.read()
                job.secrets = self._bell.secrets.get(owner, {})
                if job.board.state() in UNDER_WAY:
                    await job.load(self._session, secrets)
            except Unavailable:
                raise
            except FleetError as error:
                job.error, job.missing_secret = (
                    (None, error.problem()) if error.code == "secret_missing" else (error, None)
                )
            self._locks[owner] = lock.pop_all()
        beacon = Beacon(self._path, label)
        beacon.reset()
        beacon.show(self._session.clock.time(), None)
        return job

    def _definition(self, entry: JobEntry) -> ResolvedJob:
        resolve = ResolvedJob.of_entry if entry.definition else ResolvedJob.present
        return resolve(self._session.inventory, entry)

    def _serve_job(self, job: ActiveJob) -> None:
        entry = job.entry
        job.hooks, job.is_unattended = Hooks(on_note=self._log), True
        job.stored, job.fresh, job.entry_changed = True, entry.fresh, job.entry_changed or bool(entry.stopped_by)
        entry.needs, entry.stopped_by = job.definition.needs, None
        self._served[entry.owner] = job
        if job.error:
            self._finish(job)
            return
        job.hosts.clear()
        self._scheduler.find_hosts(job)
        if self._session.inventory.sources:
            # The command that queued the job had another listing, and ours may be the one that is wrong.
            job.lost_a_host = any(attempt.host not in job.hosts for _, attempt in job.board.open.values())
            job.lost_a_host |= not job.hosts and any(task.attempts for task in job.board.touched())
        for here in job.hosts.values():
            here.keep_files_in_use()
        self._scheduler.serve(job)

    def _finish(self, job: ActiveJob) -> None:
        scheduler, owner = self._scheduler, job.entry.owner
        del self._served[owner]

        async def announce() -> None:
            if job.error:
                job.finished = True
                self._log(f"{job.label} has stopped: {job.error.message}")
                await finish.announce_failure(scheduler, job, job.error)
            else:
                await finish.release_hosts(self._session, job, lane="errands")
                await finish.announce(scheduler, job)
                self._log(f"{job.label} has ended, {job.board.state()}.")
            # A job that could not be taken out of the queue would be taken up again.
            while scheduler.saver.save(job) is None:
                await asyncio.sleep(1)
            self._queued.pop(owner, None)
            self._bell.secrets.pop(owner, None)
            self._locks.pop(owner).close()
            scheduler.dependencies.forget()
            self._looked_at = -math.inf

        self._under_way.discard(owner)
        if job.left and not job.error:
            self._locks.pop(owner).close()
        else:
            scheduler.start_beside(("finish", owner), announce())

    def _show_signs_of_life(self) -> None:
        clock, error = self._session.clock, self._scheduler.saver.trouble
        trouble = f"{error.message}; fix: {error.fix}" if error else None
        if trouble != self._shown[1] or clock.monotonic() - self._shown[0] >= _SIGN_OF_LIFE_S:
            self._shown = clock.monotonic(), trouble
            for job in self._served.values():
                Beacon(self._path, job.label).show(clock.time(), trouble)
