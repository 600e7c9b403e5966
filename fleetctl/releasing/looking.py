"""Finding out whether a host is in use, from what it shows and from what this controller has planned for it."""

import contextlib
import functools

from msgspec.structs import replace

from fleetctl.errors import FleetError
from fleetctl.inventory.job import Job
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.model import Host, Snapshot
from fleetctl.plan.placement import placements_if_empty
from fleetctl.plan.release import Look, needs_of_pools
from fleetctl.pools.catalog import Catalog
from fleetctl.pools.host import HostPools
from fleetctl.remote.client import AgentClient, HostLock
from fleetctl.session.backlogs import read_backlog
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store.jobs import JobStore

_BACKLOG_FRESH_S = 30.0


class Looker:
    def __init__(self, session: Session, catalog: Catalog) -> None:
        self._session = session
        self._catalog = catalog
        self._backlogs: dict[str, float | None] = {}
        """Those that have been read again since the pass began."""
        self._backlog_read_at: dict[str, float] = {}

    async def look(self, visit: Visit, agent: AgentClient, lock: HostLock, count: bool) -> Look:
        """With `count`, the look adds to the time for which the host has been idle."""
        session, snapshot = self._session, lock.snapshot
        pools = HostPools(session, self._catalog, visit)
        await pools.choose_revisions(agent)
        goal = pools.refine(session.goal(visit.host, rebalance=True))
        goal = replace(goal, backlogs={**goal.backlogs, **self._backlogs})
        needs = (*needs_of_pools(pools.pools(), visit.host, snapshot, goal), *self._needs_of_jobs(visit.host, snapshot))
        if not session.dry_run and (spent := self._spent_records(snapshot)):
            agent.forget_tasks(spent)
        return Look(snapshot, await lock.usage(count, busy=bool(needs)), needs)

    async def refresh_backlogs(self, host: Host) -> None:
        """Work may have arrived while outputs were being fetched."""
        session = self._session
        for pool in session.inventory.pools_on(host):
            age_s = abs(session.clock.time() - self._backlog_read_at.get(pool.name, session.began_at))
            if pool.backlog and age_s >= _BACKLOG_FRESH_S:
                try:
                    self._backlogs[pool.name] = await read_backlog(pool.backlog, session.inventory.path.parent)
                except FleetError:
                    self._backlogs[pool.name] = None
                self._backlog_read_at[pool.name] = session.clock.time()

    def _spent_records(self, snapshot: Snapshot) -> list[str]:
        """The records that this controller's ended jobs could not delete, which would pass for unread results for ever.

        The store is read after the host, so it knows of every attempt that the host has shown.
        """
        ended, under_way = [task for task in snapshot.tasks if task.owner and not task.holds_gpus], self._jobs_under_way
        if not ended or isinstance(under_way, FleetError):
            return []
        spent = []
        with contextlib.suppress(FleetError), contextlib.closing(JobStore(self._session.inventory.path)) as store:
            for entry in store.jobs():
                keys = [task.key for task in ended if task.owner == entry.owner]
                if keys and entry.label not in under_way:
                    board = Board(store.tasks(entry))
                    spent += [key for key in keys if key not in board.open and board.state() not in UNDER_WAY]
        return spent

    def forget_jobs(self) -> None:
        """Have the next look read the job store again."""
        self.__dict__.pop("_jobs_under_way", None)

    @functools.cached_property
    def _jobs_under_way(self) -> dict[str, Job] | FleetError:
        inventory = self._session.inventory
        try:
            with contextlib.closing(JobStore(inventory.path)) as store:
                return {
                    entry.label: ResolvedJob.of_entry(inventory, entry).job
                    for entry in store.jobs()
                    # A cancelled job may still have lost tasks, but it starts nothing more.
                    if not entry.cancelled and Board(store.tasks(entry)).state() in UNDER_WAY
                }
        except FleetError as error:
            return error

    def _needs_of_jobs(self, host: Host, snapshot: Snapshot) -> list[str]:
        """A job that has only running tasks counts too, because one may fail and be retried here."""
        jobs = self._jobs_under_way
        if isinstance(jobs, FleetError):
            return [f"it is not known which tasks wait ({jobs.message})"]
        return [
            f"tasks of the job {label} could run there"
            for label, job in jobs.items()
            if job.runs_on(host) and placements_if_empty(job, host, snapshot).free
        ]
