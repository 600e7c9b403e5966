"""What the scheduler keeps in memory about a job that it serves: as a whole, and on each host."""

import collections
import itertools
from collections.abc import Callable, Sequence

from msgspec import Struct

from fleetctl.agent.messages import JobIdentity
from fleetctl.errors import FleetError
from fleetctl.inventory.expansion import fill_path
from fleetctl.inventory.job import Job, as_stored
from fleetctl.inventory.program import digest
from fleetctl.inventory.rows import Row
from fleetctl.jobs.board import Board
from fleetctl.jobs.outputs import Columns, distinct
from fleetctl.jobs.progress import Hooks
from fleetctl.jobs.resolved import ResolvedJob, task_name
from fleetctl.jobs.revisions import frozen_files
from fleetctl.model import LocalFile, ObservedTask, Snapshot
from fleetctl.plan.placement import Placements, placements_if_empty
from fleetctl.plan.tasks import with_shards
from fleetctl.remote.launch_spec import workdir_of
from fleetctl.report import Problem
from fleetctl.secrets import Secrets
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store.jobs import JobEntry
from fleetctl.store.tasks import Attempt
from fleetctl.text import some

DISK_PATIENCE_S = 300.0
_UNATTENDED_PATIENCE_S = 86400.0
_DISK_PROBLEMS = ("disk_full", "not_writable")


class ActiveJob:
    def __init__(self, present: ResolvedJob, entry: JobEntry, board: Board) -> None:
        """`present` is the job as the inventory has it."""
        self.entry = entry
        self.board = board
        self.set_definition(present)
        self.notes: list[str] = []
        self.hosts: dict[str, JobOnHost] = {}
        self.files: list[LocalFile] = []
        self.secrets: dict[str, str] = {}
        self.hooks = Hooks()
        self.is_unattended = False
        """The background scheduler has it, or is about to get it."""
        self.stored = False
        """Its changes are saved. Until then they stay on the board, as they do all through a dry run."""
        self.entry_changed = False
        self.answered = 0
        """The number of the last request that has been carried out."""
        self.lost_a_host = False
        """A host has left it while it ran."""
        self.fresh = False
        """It replaces an earlier run, so that run's claims on the hosts do not count against it."""
        self.cancelling = False
        self.cancel_request: int | None = None
        """The number of another process's request to cancel, which is answered when the job has ended."""
        self.error: FleetError | None = None
        """What ended the job as a whole."""
        self.delivering = False
        """Outputs are being fetched, or `then` runs on the controller."""
        self.paused = False
        """It starts nothing, because it is served only to stop some of its tasks."""
        self.leave_when: Callable[[], bool] | None = None
        """The scheduler lets go of it once this is true, although it has not ended."""
        self.left = False
        self.missing_secret: Problem | None = None
        """It starts nothing until a command brings its secrets."""
        self.finished = False
        """Its next save takes it out of the queue."""
        self.cut_off_since: dict[str, float] = {}
        """By the attempt of a part, since when its host has been silent while another part's host answers."""
        self.problems: list[Problem] = []
        self.durations_s = collections.deque[float](maxlen=500)

    @property
    def label(self) -> str:
        return self.resolved.label

    @property
    def definition(self) -> Job:
        return self.resolved.job

    @property
    def misses_a_host(self) -> bool:
        """A host has left the job or is leaving it, so another listing may bring one back."""
        return self.lost_a_host or any(here.visit.retiring for here in self.hosts.values())

    @property
    def patience_s(self) -> float | None:
        """How long to wait for silent hosts once nothing else is left to do. None is twice their timeout."""
        return _UNATTENDED_PATIENCE_S if self.is_unattended or self.hooks.detach else None

    @property
    def nodes(self) -> int | None:
        """The `nodes` of what is to start next. `then` has none."""
        return None if self.board.then_is_due else self.definition.nodes

    def could_start_a_task(self) -> bool:
        """Whether enough hosts could take a waiting task once their GPUs are free."""
        able = (here for here in self.hosts.values() if here.could_take_a_task())
        return next(itertools.islice(able, (self.nodes or 1) - 1, None), None) is not None

    @property
    def has_tasks_to_start(self) -> bool:
        return bool(self.board.counts["waiting"] or self.board.then_is_due) and not self.cancelling

    def is_at_rest(self) -> bool:
        """Nothing would be missed if it were not served for a while."""
        return not (self.board.open or self.delivering or self.board.uncollected or self.entry.spared)

    def set_definition(self, present: ResolvedJob) -> None:
        """Call this after the inventory has been read again, or the entry's revision has changed."""
        self._present = present
        self.resolved = self.resolved_at(self.entry.revision)
        self.board.retries, self.board.collects = present.job.retries, bool(present.job.collect)
        self._columns: Columns | None = None

    def resolved_at(self, revision: str | None) -> ResolvedJob:
        """A task that release 0.1.0 started has no revision, and is taken to have the job's first."""
        entry = self.entry
        name = revision or next(iter(entry.revisions), None)
        return self._present.at(entry.revisions[name], entry) if name else self._present

    def update_rows(self, present: ResolvedJob, rows: Sequence[Row]) -> None:
        """Bring the board into line with the job's rows and its `then`."""
        entry, then, then_digest, expect = self.entry, present.job.then, present.then_digest, present.job.expect
        sharded = with_shards(present.job, rows, entry.shards)
        before = self.board.touched()
        self.board.update_rows(sharded, bool(then), entry.then not in (None, then_digest), present.file_columns(rows))
        entry.then, entry.outputs_each = then_digest, len(expect.templates) if expect and not expect.rows else None
        if dropped := [task_name(self.label, task.number) for task in before if task.dropped]:
            self.note(
                f"Dropped from {self.label}, because the row was changed or removed: {some(dropped, 3)}."
                " A changed row is a new task. No output is deleted."
            )

    def keep_definition(self) -> None:
        """From now on, an edit to the inventory reaches the job only through `run` or `retry`."""
        self.entry.definition = as_stored(self._present.job)

    def update_then(self) -> None:
        """The job's `then` may have been edited since a `run` that has left it to `wait`."""
        entry, then_digest = self.entry, self._present.then_digest
        if entry.then != then_digest:
            self.board.update_rows([task.values for task in self.board.listed()], bool(then_digest), bool(entry.then))
            entry.then, self.entry_changed = then_digest, True

    async def load(self, session: Session, secrets: Secrets | None = None) -> None:
        """Read the frozen files and the secrets, so that what would fail on every host is raised before any start."""
        entry = self.entry
        if entry.revision and not self.files and not session.dry_run:
            self.files = frozen_files(self.label, entry.revisions[entry.revision])
        self.secrets = await self.secrets_for(self.definition, secrets or session.secrets)

    async def secrets_for(self, definition: Job, stores: Secrets) -> dict[str, str]:
        """Those that the job has already may have come from another process, whose stores we cannot read."""
        known = {name: self.secrets[name] for name in definition.secrets if name in self.secrets}
        return known | await stores.get(name for name in definition.secrets if name not in known)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            if self.hooks.on_note:
                self.hooks.on_note(text)

    def add_host(self, visit: Visit) -> bool:
        """Use this host if the job may run there, or has tasks there. Says whether it does."""
        host = visit.host
        if host.skipped or not (self.definition.runs_on(host) or self.board.on_host(host.name)):
            return False
        self.hosts[host.name] = JobOnHost(self, visit)
        return True

    def marker(self) -> str:
        return fill_path(self.definition.markers or "", self.definition.constants)

    def columns_of_each(self) -> Columns:
        if self._columns is None:
            self._columns = distinct([task.values for task in self.board.listed()], self.definition.listed_columns())
        return self._columns


class Setup(Struct):
    """A run of a job's `setup` that we are waiting for."""

    began_at: float
    is_slow: bool = False


class JobOnHost:
    def __init__(self, job: ActiveJob, visit: Visit) -> None:
        self.job = job
        self.visit = visit
        self.host = visit.host
        definition = job.definition
        has_past = definition.markers or definition.expect or job.board.on_host(self.host.name)
        self.claimed = not (self.needs_a_claim or has_past)
        """The host carries the job's claim, and has been searched for outputs that exist already."""
        self.claim_renewed_at = 0.0
        self.searched = self.claimed
        self.surveyed = False
        self.prepared: str | None = None
        """The revision that tasks can start on here."""
        self.leased = False
        self.setup: Setup | None = None
        self.installed: str | None = None
        """The file set that has been copied here whole, in this run."""
        self.files_in_use: str | None = None
        """Why the job cannot put its files here yet."""
        self.files_used_by: str | None = None
        self.blocked: Problem | None = None
        """Why the host gets no more of this job's tasks."""
        self.disk_trouble: Problem | None = None
        """Why its disk took no task at the last try. It is tried again."""
        self.refusals = 0
        self._disk_trouble_since = 0.0
        self.offers: list[float] = []
        """The loads of the free placements that this host is about to fill."""
        self.placements = Placements([], {})
        self.is_chosen = False
        """By its last count, it is one of the hosts for the next task with `nodes`."""
        self.rests_until = 0.0
        """It has refused a part. Each new try starts the other parts too, so there is none before this time."""
        self.columns: dict[str, Columns] = {}
        """By the path of a file of rows on this host."""
        self.successes = self.failures = 0

    @property
    def needs_a_claim(self) -> bool:
        """No other controller can have a submitted job. But a claim also keeps a rental with uncollected outputs."""
        return self.job.entry.submission is None or bool(self.job.definition.collect)

    @property
    def is_held_up(self) -> bool:
        """Its tasks should go to other hosts meanwhile."""
        return bool(self.files_in_use or (self.setup and self.setup.is_slow))

    @property
    def workdir(self) -> str | None:
        return workdir_of(self.job.definition, self.host)

    @property
    def identity(self) -> JobIdentity:
        return {"owner": self.job.entry.owner, "claim": self.job.resolved.claim_name(self.host)}

    @property
    def file_set(self) -> str | None:
        """The name, on the host, of the present revision's files in its folder."""
        entry = self.job.entry
        tree = entry.revisions[entry.revision].tree if entry.revision else None
        return tree and digest(tree, self.workdir)

    def keep_files_in_use(self) -> None:
        """If tasks of this revision may still run here, the files that they have changed are not put back."""
        if any(attempt.revision == self.job.entry.revision for attempt in self.attempts()):
            self.installed = self.file_set

    def is_prepared(self, snapshot: Snapshot) -> bool:
        """`snapshot` must have been taken under the host lock."""
        entry = self.job.entry
        return bool(self.prepared and self.prepared == entry.revision) and (
            not self.file_set or entry.owner in snapshot.leases
        )

    def refused(self, problem: Problem, now: float) -> None:
        """The host gets no more tasks, unless its disk may be full or read-only only for now.

        That is assumed if it has run some, or if nobody is there to run the job again.
        """
        self.refusals += 1
        if problem.code == "releasing":
            return  # The next count shows the hold, and the job waits for as long as that lasts.
        if problem.code in _DISK_PROBLEMS and (self.disk_trouble or self.job.is_unattended or self._has_worked()):
            self._disk_trouble_since = self._disk_trouble_since if self.disk_trouble else now
            if now - self._disk_trouble_since < DISK_PATIENCE_S:
                self.disk_trouble = problem
                return
        self.blocked, self.disk_trouble = problem, None

    def _has_worked(self) -> bool:
        done_here = (task.state == "done" and task.host == self.host.name for task in self.job.board.listed())
        return self.failures > 0 or any(attempt.confirmed for attempt in self.attempts()) or any(done_here)

    def offer(self, placements: Placements | None) -> None:
        self.placements = placements or Placements([], {})
        self.offers = [placement.load for placement in self.placements.free]

    def waits_for_peers(self) -> bool:
        """Enough hosts have room for a task with `nodes`, and this one stays prepared until all of them are."""
        nodes, hosts = self.job.nodes, self.job.hosts.values()
        if not (nodes and self.offers and self.wanted()):
            return False
        return sum(bool(other.placements.free and other.visit.snapshot and other.wanted()) for other in hosts) >= nodes

    def attempts(self) -> list[Attempt]:
        """The open attempts on this very machine. An earlier rental may have had the same name."""
        return [a for _, a in self.job.board.on_host(self.host.name) if a.instance == self.host.instance]

    def live_tasks(self) -> list[ObservedTask]:
        """This job's tasks that hold GPUs here, whichever controller started them."""
        identity, tasks = self.identity, self.visit.snapshot.tasks if self.visit.snapshot else ()
        owners = {identity["owner"], *self.job.entry.former_owners}
        return [task for task in tasks if task.holds_gpus and (task.claim == identity["claim"] or task.owner in owners)]

    def former_tasks(self) -> list[ObservedTask]:
        """The live tasks of the runs that --fresh replaced. Nothing starts here until they have been stopped."""
        former = self.job.entry.former_owners
        return [task for task in self.live_tasks() if task.owner in former] if former else []

    def wanted(self) -> tuple[Job, int] | None:
        """What could start here, and how many of it."""
        job, board = self.job, self.job.board
        if (
            job.cancelling
            or job.paused
            or job.missing_secret
            or job.entry.after
            or self.blocked
            or self.visit.retiring
            or self.former_tasks()
            or not job.definition.runs_on(self.host)
        ):
            return None
        first = board.first()
        on_a_host = job.definition.then is None or job.definition.then.where == "host"
        if board.then and board.then_is_due and on_a_host and first and first.host == self.host.name:
            return job.resolved.for_task(board.then), 1
        return (job.definition, board.counts["waiting"]) if board.counts["waiting"] else None

    def could_take_a_task(self) -> bool:
        """Whether a waiting task could start here once the GPUs are free."""
        wanted, snapshot = self.wanted(), self.visit.snapshot
        return bool(wanted and snapshot and placements_if_empty(wanted[0], self.host, snapshot).free)
