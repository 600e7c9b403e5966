"""Taking control of a job for the length of one command. A job has one controller at a time, under a local lock."""

import asyncio
import contextlib
from collections.abc import Callable

from fleetctl import files
from fleetctl.jobs import finish, preview
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import UNDER_WAY
from fleetctl.jobs.claims import foreign_claim
from fleetctl.jobs.scheduler import Scheduler, open_scheduler
from fleetctl.report import JobsReport
from fleetctl.session.controller import Controller
from fleetctl.store.jobs import JobEntry, JobStore


def has_controller(controller: Controller, label: str) -> bool:
    with files.held("job", controller.inventory.path, label) as free:
        return not free


class JobControl(contextlib.AsyncExitStack):
    """What one command holds until it ends: the job store, the job's lock and the scheduler."""

    def __init__(self, controller: Controller, dry_run: bool) -> None:
        super().__init__()
        self._controller = controller
        self._dry_run = dry_run
        self.store = self.enter_context(contextlib.closing(JobStore(controller.inventory.path)))

    async def lock(self, label: str, give_up: Callable[[], bool]) -> bool:
        """Wait for the job's lock, and say whether we may go on. A dry run needs no lock."""
        while not self._dry_run:
            with contextlib.ExitStack() as attempt:
                if attempt.enter_context(files.held("job", self._controller.inventory.path, label)):
                    self.enter_context(attempt.pop_all())
                    break
            if give_up():
                return False
            await asyncio.sleep(0.05)
        return True

    async def scheduler_for(self, job: ActiveJob) -> Scheduler:
        scheduler = await self.enter_async_context(open_scheduler(self._controller, self.store, self._dry_run))
        scheduler.find_hosts(job)
        return scheduler

    async def run(self, scheduler: Scheduler, job: ActiveJob, replacing: JobEntry | None = None) -> JobsReport:
        """Check the job, store it, and serve it to its end."""
        board, entry = job.board, job.entry
        for here in job.hosts.values():
            if here.visit.snapshot and (error := foreign_claim(here, here.visit.snapshot)):
                raise error
        if board.state() in UNDER_WAY or (board.then and board.state() != "done"):
            await job.load(scheduler.session, job.resolved)
        if self._dry_run:
            return await preview.dry_run(scheduler, job)
        # A request that no controller took up was meant for the run before this one.
        self.store.drop_requests(entry)
        if board.state() in ("waiting", "running"):
            entry.announced = None
        self.store.save(entry, board.take_changes(), replacing)
        job.stored = True
        if job.hooks.on_begun:
            job.hooks.on_begun(entry.label)
        await serve_to_the_end(scheduler, job)
        return await finish.announce(scheduler.session, self.store, job)


async def serve_to_the_end(scheduler: Scheduler, job: ActiveJob) -> None:
    scheduler.serve(job)
    await scheduler.next_ended()
    if job.error:
        raise job.error
    await finish.release_hosts(scheduler.session, job)
