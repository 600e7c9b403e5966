"""A `then` with `where: controller`. Its start is in the job store before it is made, so that it runs once."""

import asyncio
import os
import socket
from collections.abc import Callable

from msgspec.structs import replace

from fleetctl import files
from fleetctl.agent.environment import find_bash, shell_command
from fleetctl.errors import FleetError
from fleetctl.inventory.template import Value
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.jobs.resolved import task_name
from fleetctl.jobs.result_values import result_of
from fleetctl.local_keeper import LocalCommand, Order, Status
from fleetctl.model import Host, Snapshot
from fleetctl.remote.launch_spec import program_spec
from fleetctl.remote.replies import TaskResult
from fleetctl.session.session import Session
from fleetctl.store.tasks import THEN, TaskEntry
from fleetctl.text import plain

_POLL_S = 0.1
_REASONS = {"timed_out": "it ran into its timeout", "terminated": "its keeper was told to end, as at a shutdown"}
_UNKNOWN_END = "nothing says how it ended, since this machine restarted or its keeper was killed"


def running(board: Board) -> TaskEntry | None:
    """`then`, if it has been started here and its end has not been seen. It may have left the inventory since."""
    then = board.tasks.get(THEN)
    return then if then and then.local_run else None


def catch_up(board: Board) -> Status | None:
    """Put the end of `then` on the board, if it has come. Returns its status, if it has begun."""
    then = running(board)
    if not (then and then.local_run):
        return None
    lives, status = LocalCommand(then.local_run.key).look()
    if status and (status.ran_s is not None or not lives):
        _settle(board, then, status)
    return status


def stop(board: Board) -> None:
    if (then := running(board)) and then.local_run:
        LocalCommand(then.local_run.key).stop()


def _settle(board: Board, then: TaskEntry, status: Status) -> None:
    assert then.local_run
    then.exit_code, then.notes = status.exit_code, tuple(map(plain, status.notes))
    if status.cut_short == "stopped":
        board.end_locally(then, then.local_run.stop_as or "cancelled")
    elif status.exit_code == 0 and not status.cut_short:
        board.end_locally(then, "done")
    else:
        exited = _UNKNOWN_END if status.ran_s is None else f"it exited with status {status.exit_code}"
        then.reason = plain(status.failure or _REASONS.get(status.cut_short or "", exited))
        then.log = tuple(map(plain, status.log))
        board.end_locally(then, "failed")
    if then.state not in UNDER_WAY:
        text, note = status.result.get("result"), status.result.get("result_note")
        found = TaskResult(text.encode() if text else None, {}, (note,) if note else ())
        board.note_end(then, status.began_at, status.ran_s, *result_of(found, ()))


class LocalThen:
    def __init__(self, session: Session, job: ActiveJob, save: Callable[[], bool]) -> None:
        self._session = session
        self._job = job
        self._save = save

    @property
    def is_pending(self) -> bool:
        board = self._job.board
        return bool(running(board)) or (self._is_wanted() and board.then_is_due and not board.uncollected)

    def _is_wanted(self) -> bool:
        job, then = self._job, self._job.definition.then
        return bool(then and then.where == "controller" and job.board.then) and not job.cancelling

    async def run(self) -> None:
        job, board = self._job, self._job.board
        then = board.tasks[THEN]
        log = files.state_folder() / "controllers" / f"{task_name(job.label, THEN)}+{job.entry.owner}.log"
        run = then.local_run or board.begin_locally(then, job.entry.revision, str(log))
        command, started = LocalCommand(run.key), False
        while then.local_run:
            if job.cancelling or run.stop_as or then.dropped:
                command.stop()
            lives, status = command.look()
            if not (lives or status):
                if started:
                    self._fail(then, "it could not be started; check that the state folder can be written")
                elif run.stop_as or then.stale or not self._is_wanted():
                    then.attempts -= 1
                    board.end_locally(then, run.stop_as or ("cancelled" if job.cancelling else "waiting"))
                elif started := self._save():
                    await self._start(command, then)
            elif (status := catch_up(board)) and then.local_run and then.started_at is None:
                board.note_end(then, status.began_at, None, None, ())
            await asyncio.sleep(_POLL_S if then.local_run else 0)
        if self._save():
            command.forget()

    async def _start(self, command: LocalCommand, then: TaskEntry) -> None:
        try:
            await asyncio.to_thread(command.start, self._order(then))
        except OSError as error:
            self._fail(then, f"it could not be started: {error.filename}: {error.strerror}")
        except FleetError as error:
            self._fail(then, f"{error.message}; {error.fix}")

    def _fail(self, then: TaskEntry, reason: str) -> None:
        then.reason = reason
        self._job.board.end_locally(then, "failed")

    def _order(self, then: TaskEntry) -> Order:
        """`workdir`, `activate` and `env` describe the hosts, so they do not apply."""
        job, resolved, title = self._job, self._job.resolved, task_name(self._job.label, THEN)
        program = replace(resolved.for_task(then), workdir=None, activate=None, env={})
        host = Host(name=socket.gethostname())
        values = {**resolved.values(then, job.board.counts.total(), host.name), **self._lists(), "worker": title}
        spec, bash = program_spec(program, title, host, Snapshot(gpus=None), (), values), find_bash(dict(os.environ))
        if spec["needs_bash"] and not bash:
            raise FleetError("no_bash", "`strict: true` needs bash, and this machine has none", "install bash")
        inventory = str(self._session.inventory.path.absolute())
        return Order(
            argv=shell_command(spec, bash),
            folder=os.fsencode(resolved.folder.absolute()),
            env={"PYTHONUNBUFFERED": "1", "FLEETCTL_WORKER": title, "FLEETCTL_INVENTORY": inventory},
            secrets=job.secrets,
            checked_lines=spec["checks"]["lines"] if spec["checks"] else [],
            log=os.fsencode(then.log_path or ""),
            timeout_s=program.timeout_s,
            stop_timeout_s=program.stop_timeout_s,
        )

    def _lists(self) -> dict[str, Value]:
        """The values of {rows.COLUMN}. Those of `expect.rows` were stored when each task ended."""
        job, lists = self._job, dict[str, Value]()
        expect = job.definition.expect
        for name in job.definition.listed_columns():
            sources = (
                [task.columns for task in job.board.listed()] if expect and expect.rows else [job.columns_of_each()]
            )
            if any(name not in columns for columns in sources):
                message = f"{{rows.{name}}} was not read when the tasks ended"
                raise FleetError("rows", message, "run `then` on a host, or begin again with --fresh")
            values = [value for columns in sources for value in columns[name]]
            lists[f"rows.{name}"] = tuple(dict.fromkeys(values) if len(sources) > 1 else values)
        return lists
