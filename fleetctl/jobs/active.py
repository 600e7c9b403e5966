"""What the scheduler keeps in memory about a job that it serves: as a whole, and on each host."""

import collections

from fleetctl.agent.messages import JobIdentity
from fleetctl.errors import FleetError
from fleetctl.inventory.job import Job
from fleetctl.inventory.template import Value, fill
from fleetctl.jobs.board import Board
from fleetctl.jobs.outputs import Columns, distinct
from fleetctl.jobs.progress import Hooks
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.model import LocalFile, ObservedTask
from fleetctl.plan.placement import Placements, placements_if_empty
from fleetctl.remote.launch_spec import workdir_of
from fleetctl.report import Problem
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store.jobs import THEN, Attempt, JobEntry, TaskEntry


class ActiveJob:
    def __init__(self, resolved: ResolvedJob, entry: JobEntry, board: Board) -> None:
        self.resolved = resolved
        self.entry = entry
        self.board = board
        self.hosts: dict[str, JobOnHost] = {}
        self.files: list[LocalFile] = []
        self.secrets: dict[str, str] = {}
        self.hooks = Hooks()
        self.stored = False
        """Its changes are saved. Until then they stay on the board, as they do all through a dry run."""
        self.fresh = False
        """It replaces an earlier run, so that run's claims on the hosts do not count against it."""
        self.cancelling = False
        self.error: FleetError | None = None
        """What ended the job as a whole."""
        self.durations_s = collections.deque[float](maxlen=500)
        self._columns: Columns | None = None

    @property
    def label(self) -> str:
        return self.resolved.label

    @property
    def definition(self) -> Job:
        return self.resolved.job

    async def load(self, session: Session, resolved: ResolvedJob) -> None:
        """Read the job's files and secrets, so that what would fail on every host is raised before anything starts."""
        files = session.read_files(resolved.job)
        session.secrets.forget_missing()
        self.secrets = await session.secrets.get(resolved.job.secrets)
        self.resolved, self.files, self.board.retries = resolved, files, resolved.job.retries

    def add_host(self, visit: Visit) -> bool:
        """Use this host if the job may run there, or has tasks there. Says whether it does."""
        host = visit.host
        if host.skipped or not (self.definition.runs_on(host) or self.board.on_host(host.name)):
            return False
        self.hosts[host.name] = JobOnHost(self, visit)
        return True

    def marker(self) -> str:
        return fill(self.definition.markers or "", self.definition.constants)

    def values_for(self, task: TaskEntry, host: str, host_columns: Columns) -> dict[str, Value]:
        """A task's placeholders. `host_columns` are those of the host's `expect.rows` file."""
        job, columns = self.definition, host_columns
        rows_on_host = job.expect and job.expect.rows
        if task.number == THEN and rows_on_host:
            columns = {
                column: list(dict.fromkeys(v for done in self.board.listed() for v in done.columns.get(column, ())))
                for column in job.listed_columns()
            }
        elif job.listed_columns() and not rows_on_host:
            self._columns = self._columns or distinct([t.values for t in self.board.listed()], job.listed_columns())
            columns = self._columns
        lists = {f"rows.{column}": tuple(found) for column, found in columns.items()}
        return {**self.resolved.values(task, self.board.counts.total(), host), **lists}


class JobOnHost:
    def __init__(self, job: ActiveJob, visit: Visit) -> None:
        self.job = job
        self.visit = visit
        self.host = visit.host
        self.claimed = False
        """The host carries the job's claim, and has been searched for outputs that exist already."""
        self.searched = False
        self.prepared = False
        self.blocked: Problem | None = None
        """Why the host gets no more of this job's tasks."""
        self.offers: list[float] = []
        """The loads of the free placements that this host is about to fill."""
        self.placements = Placements([], {})
        self.columns: Columns = {}
        self.successes = self.failures = 0

    @property
    def workdir(self) -> str | None:
        return workdir_of(self.job.definition, self.host)

    @property
    def identity(self) -> JobIdentity:
        return {"owner": self.job.entry.owner, "claim": self.job.resolved.claim_name(self.host)}

    def offer(self, placements: Placements | None) -> None:
        self.placements = placements or Placements([], {})
        self.offers = [placement.load for placement in self.placements.free]

    def attempts(self) -> list[Attempt]:
        """The open attempts on this very machine. An earlier rental may have had the same name."""
        return [a for _, a in self.job.board.on_host(self.host.name) if a.instance == self.host.instance]

    def live_tasks(self) -> list[ObservedTask]:
        """This job's tasks that hold GPUs here, whichever controller started them."""
        identity, tasks = self.identity, self.visit.snapshot.tasks if self.visit.snapshot else ()
        return [t for t in tasks if t.holds_gpus and (t.claim == identity["claim"] or t.owner == identity["owner"])]

    def wanted(self) -> tuple[Job, int] | None:
        """What could start here, and how many of it."""
        job, board = self.job, self.job.board
        if job.cancelling or self.blocked or not job.definition.runs_on(self.host):
            return None
        first = board.first()
        if board.then and board.then_is_due and first and first.host == self.host.name:
            return job.resolved.for_task(board.then), 1
        return (job.definition, board.counts["waiting"]) if board.counts["waiting"] else None

    def could_take_a_task(self) -> bool:
        """Whether a waiting task could start here once the GPUs are free."""
        wanted, snapshot = self.wanted(), self.visit.snapshot
        return bool(wanted and snapshot and placements_if_empty(wanted[0], self.host, snapshot).free)
