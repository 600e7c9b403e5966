"""The outputs that this controller's jobs have yet to collect from a rental that is about to be released.

They are fetched as the job's own controller would fetch them. The job store is only read, since that controller may be
at work. A record beside the store tells it which tasks' outputs are here.
"""

import contextlib
from collections.abc import Callable

from msgspec import Struct

from fleetctl.errors import FleetError
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import Board
from fleetctl.jobs.fetching import Fetcher, OutputPath, output_paths
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.model import Host
from fleetctl.releasing.collect import check_links
from fleetctl.remote.client import AgentClient
from fleetctl.remote.replies import FoundOutput
from fleetctl.session.session import Session
from fleetctl.store import collected, jobs
from fleetctl.store.tasks import TaskEntry
from fleetctl.text import count, some


class OwedOutputs(Struct):
    job: ActiveJob
    paths: dict[OutputPath, bool]
    """Whether each must exist, which it must if a task that is done is waiting for it."""
    ends: list[str]
    """The keys of the uncollected ends of tasks that this covers."""
    listed: dict[OutputPath, list[FoundOutput]] = {}

    @property
    def would_be_lost(self) -> bool:
        """Without a fetch. A task whose end has not been seen runs again, and an earlier release may have fetched."""
        return not collected.rescued(self.job.entry.owner).issuperset(self.ends)

    def describe(self) -> str:
        return f"{some([str(path) for path in self.paths], 3)} of the job {self.job.label}"

    async def fetch(self, agent: AgentClient, note: Callable[[str], None]) -> str:
        """Returns what it has done, in words."""
        fetcher, label = Fetcher(self.job, for_release=True), self.job.label
        try:
            fetched = {path: await fetcher.fetch(agent, path, note) for path in self.paths}
        finally:
            fetcher.save()
        for path, one in fetched.items():
            self.listed[path] = one.listed if one else []
            if one is None and self.paths[path] and path.rule not in fetcher.record.found:
                fix = f"correct the job's `collect`, or drop the job with `fleetctl jobs --forget {label}`"
                raise FleetError("collect", f"there is no {path}, which the job {label} is to collect", fix)
            if one and one.unfinished:
                message = f"an output of the job {label} is being written: {some(one.unfinished, 3)}"
                raise FleetError("collect", message, f"let its tasks end, or run `fleetctl cancel {label}`")
            check_links([output.file for output in self.listed[path]])
        files = sum(output.file.kind == "file" for listed in self.listed.values() for output in listed)
        return f"{count(files, 'file')} of the job {label}, checked on this machine"

    async def check_unchanged(self, agent: AgentClient) -> None:
        for path, listed in self.listed.items():
            found = await path.find(agent)
            if set(found.files if found else ()) != set(listed):
                message = f"{path} of the job {self.job.label} has changed since it was fetched"
                raise FleetError("collect", message, "try again once nothing writes there")

    def record_rescue(self) -> None:
        collected.add_rescued(self.job.entry.owner, self.ends)


def owed_by(session: Session, host: Host) -> list[OwedOutputs]:
    """A store that cannot be read raises an error, since any job may have outputs there."""
    if not jobs.exists():
        return []
    found = []
    with contextlib.closing(jobs.JobStore(session.inventory.path)) as store:
        for entry in store.jobs():
            board = Board(store.tasks(entry))
            ended, running = _tasks_on(board, host)
            if not (ended or running):
                continue
            job = ActiveJob(ResolvedJob.of_entry(session.inventory, entry), entry, board)
            is_declared = entry.definition or any(other.name == entry.name for other in session.inventory.jobs)
            if not is_declared and ended:
                message = f"it holds outputs of the job {entry.label}, whose `collect` has left the inventory with it"
                raise FleetError("collect", message, f"put the job back, or run `fleetctl jobs --forget {entry.label}`")
            paths: dict[OutputPath, bool] = {}
            for task in (*ended.values(), *running):
                for path in output_paths(job, task, host):
                    paths[path] = paths.get(path, False) or task.state == "done"
            found += [OwedOutputs(job, paths, list(ended))] if paths else []
    return found


def _tasks_on(board: Board, host: Host) -> tuple[dict[str, TaskEntry], list[TaskEntry]]:
    """The uncollected tasks by the key of their end, and those whose end has not been seen."""

    def is_this(name: str | None, instance: str | None) -> bool:
        return instance == host.instance if instance else name == host.name

    ends = {one.key: task for task, name, one in board.uncollected_ends() if is_this(name, one.instance)}
    # A part that has ended here is not uncollected until its task's other parts have ended too.
    running = {
        task.number: task
        for task, one in board.open.values()
        if is_this(one.host, one.instance) or any(is_this(part.host, part.instance) for part in task.parts)
    }
    return ends, list(running.values())
