"""Turning a placement into the launch spec of a job's next task, or several into those of its parts."""

import socket
from collections.abc import Callable, Sequence

from msgspec import Struct

from fleetctl.agent.messages import LaunchSpec
from fleetctl.inventory.expansion import fill_variable
from fleetctl.inventory.rows import Row
from fleetctl.inventory.template import Value, fill
from fleetctl.jobs.active import JobOnHost
from fleetctl.jobs.outputs import BadRows, Columns, distinct
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.jobs.results import output_checker
from fleetctl.model import Snapshot
from fleetctl.plan.placement import Placement
from fleetctl.remote.client import AgentClient
from fleetctl.store.tasks import THEN, Attempt, TaskEntry

_AFTER_FOLDER = "FLEETCTL_AFTER_FOLDER"


class Seat(Struct, frozen=True):
    """Where a part can start, by a count under a host lock that is still held."""

    here: JobOnHost
    placement: Placement
    snapshot: Snapshot


async def begin_task(
    here: JobOnHost, agent: AgentClient, placement: Placement, snapshot: Snapshot
) -> LaunchSpec | None:
    """Open an attempt for the next task. Returns None if that task has failed already, for lack of its rows."""
    board = here.job.board
    task = board.then if board.then and board.then_is_due else board.take()
    return await begin(here, agent, task, placement, snapshot, {})


async def begin(
    here: JobOnHost, agent: AgentClient, task: TaskEntry, placement: Placement, snapshot: Snapshot, given: Row
) -> LaunchSpec | None:
    """The same for this task. The `given` values of placeholders win over all others."""
    job, board, host = here.job, here.job.board, here.host
    resolved, revision, file_set = job.resolved, job.entry.revision, here.file_set
    attempt = board.begin(task, host, placement.gpus, revision)
    attempt.timeout_s, attempt.task_count = resolved.job.timeout_s, board.counts.total()
    task.started_at = snapshot.clock_s or None
    try:
        lists = {f"rows.{column}": tuple(found) for column, found in (await _columns(here, agent, task)).items()}
    except BadRows as error:
        task.started_at = None
        board.failed(attempt.key, "failed", error.message, None, (), None)
        return None
    values: dict[str, Value] = {**resolved.values(task, board.counts.total(), host.name), **lists, **given}
    return _spec(Seat(here, placement, snapshot), resolved, file_set, task, attempt, values)


def _spec(
    seat: Seat, resolved: ResolvedJob, file_set: str | None, task: TaskEntry, attempt: Attempt, values: Row
) -> LaunchSpec:
    job = seat.here.job
    spec = resolved.launch_spec(task, attempt, job.entry.owner, seat.here.host, seat.snapshot, seat.placement, values)
    spec["extra"] |= {"file_set": file_set} if file_set else {}
    if folder := job.entry.after_folder:
        spec["env"].setdefault(_AFTER_FOLDER, fill_variable(_AFTER_FOLDER, folder, {"host": seat.here.host.name}))
    return spec | {"secrets": job.secrets, "revision": attempt.revision}


async def begin_parts(seats: Sequence[Seat], agent: AgentClient, may_go_on: Callable[[], bool]) -> list[LaunchSpec]:
    """Open an attempt for each part of the next task, or none. `seats` are by rank, and `agent` is that of rank 0.

    Nothing is awaited between `may_go_on` and the return.
    """
    first, job = seats[0].here, seats[0].here.job
    board, task = job.board, job.board.next_waiting()
    port = await agent.free_port() if "master_port" in job.definition.used_by_tasks() else None
    try:
        found = await _columns(first, agent, task)
    except BadRows as error:
        if task.state == "waiting":
            attempt = board.begin(task, first.host, seats[0].placement.gpus, job.entry.revision)
            board.failed(attempt.key, "failed", error.message, None, (), None)
        return []
    if not (may_go_on() and task.state == "waiting"):
        return []
    attempts = board.begin_parts(task, [(seat.here.host, seat.placement.gpus) for seat in seats], job.entry.revision)
    task.started_at = seats[0].snapshot.clock_s or None
    shared: dict[str, Value] = {f"rows.{column}": tuple(values) for column, values in found.items()}
    shared |= {"node_count": str(len(seats)), "master_addr": _internal_address(first), "master_port": str(port)}
    specs, task_count = [], board.counts.total()
    for rank, (seat, attempt) in enumerate(zip(seats, attempts, strict=True)):
        attempt.timeout_s, attempt.task_count = job.definition.timeout_s, task_count
        values = {**shared, "node_rank": str(rank), **job.resolved.values(task, task_count, seat.here.host.name)}
        specs.append(_spec(seat, job.resolved, seat.here.file_set, task, attempt, values))
    if port:
        specs[0]["extra"]["master_port"] = str(port)
    for spec in specs[1:]:
        spec["stall_after_s"] = None  # In most programs only rank 0 prints.
    return specs


def _internal_address(here: JobOnHost) -> str:
    dialled = socket.gethostname() if here.host.local else here.visit.endpoint[0]
    return here.host.internal_address or dialled or here.host.name


async def _columns(here: JobOnHost, agent: AgentClient, task: TaskEntry) -> Columns:
    """The values of {rows.COLUMN}. They come from the task's own `expect.rows` file, or else from `each`."""
    job, board = here.job, here.job.board
    names, rows_file = job.definition.listed_columns(then=task.number == THEN), job.definition.expect
    if not names:
        return {}
    if not (rows_file and rows_file.rows):
        return job.columns_of_each()
    if task.number == THEN:
        return await _columns_of_all_tasks(here, agent, names)
    path = fill(rows_file.rows, job.resolved.values(task, board.counts.total(), here.host.name))
    if path not in here.columns:
        here.columns[path] = distinct(await output_checker(here, agent).rows(task, required=True) or [], names)
    return here.columns[path]


async def _columns_of_all_tasks(here: JobOnHost, agent: AgentClient, names: list[str]) -> Columns:
    """A task's columns were stored when it ended. One that `then` has come to use since is read from this host."""
    checker, found = output_checker(here, agent), {name: list[str]() for name in names}
    for task in here.job.board.listed():
        stored = task.columns.keys() >= found.keys()
        columns = task.columns if stored else distinct(await checker.rows(task, required=True) or [], names)
        for name, values in found.items():
            values += columns[name]
    return {name: list(dict.fromkeys(values)) for name, values in found.items()}
