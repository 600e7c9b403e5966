"""Bringing a job's board up to date with what a host reports about its tasks."""

import contextlib
import math

from fleetctl.agent.messages import Intent
from fleetctl.jobs import parts
from fleetctl.jobs.active import JobOnHost
from fleetctl.jobs.board import UNDER_WAY
from fleetctl.jobs.outputs import BadRows, Columns, OutputChecker
from fleetctl.jobs.result_values import result_of
from fleetctl.lazy import batches
from fleetctl.model import ObservedTask, Snapshot
from fleetctl.remote.client import AgentClient
from fleetctl.remote.replies import TaskResult
from fleetctl.report import Outputs, Problem
from fleetctl.store.tasks import THEN, Attempt, TaskEntry
from fleetctl.text import count, encodable, some

_FAILURES_OF_A_BAD_HOST = 10
_RESULTS_PER_REQUEST = 40
_LEFT_BY_A_FAILURE = (
    "it exited with status 0, but its output is as a failed attempt left it"
    " (delete that output, or `touch` it if it is whole)"
)
_LIMITS = {"timed_out": "it ran into its timeout", "stalled": "it printed nothing for longer than stall_after"}


def output_checker(here: JobOnHost, agent: AgentClient) -> OutputChecker:
    return OutputChecker(here.job.resolved, here.job.board.counts.total(), here.host, agent)


def confirm_attempts(here: JobOnHost, snapshot: Snapshot) -> None:
    if any(share.owner == here.job.entry.owner for share in snapshot.shares):
        for attempt in here.attempts():
            if attempt.handed_off and not attempt.confirmed:
                here.job.board.hear_of(attempt.key)
    for task in snapshot.tasks:
        if task.key in here.job.board.open:
            here.job.board.confirm(task.key, here.host, task.log_path, task.gpus)
            if task.began_at:
                here.job.board.note_start(task.key, task.began_at)


def drop_missing_attempts(here: JobOnHost, snapshot: Snapshot) -> None:
    """A start that the host never confirmed is taken not to have happened only if it is missing under the lock."""
    keys = {task.key for task in snapshot.tasks}
    for attempt in here.attempts():
        if attempt.key not in keys and (attempt.confirmed or snapshot.locked):
            here.job.board.vanished(attempt.key, started=attempt.confirmed)


def tasks_to_stop(here: JobOnHost, snapshot: Snapshot) -> dict[str, Intent]:
    """Cancelled tasks, copies of a task that is done, abandoned parts, and the processes that dead tasks left."""
    job, board, intents = here.job, here.job.board, dict[str, Intent]()
    cancelled = here.live_tasks() if job.cancelling else here.former_tasks()
    for task in snapshot.tasks:
        ours = task.owner == job.entry.owner
        unwanted = ours and (task.key not in board.open or board.open[task.key][0].state in ("done", "cancelled"))
        attempt = board.open[task.key][1] if task.key in board.open else None
        is_to_end = attempt and (attempt.timed_out or attempt.stop_as or attempt.abandoned)
        if task.running and (unwanted or is_to_end or task in cancelled):
            intents[task.key] = "stop"
        elif task.leftovers and (ours or task in cancelled):
            intents[task.key] = "stop" if task.state == "stopped" else "vacate"
    return intents


def enforce_timeouts(here: JobOnHost, snapshot: Snapshot) -> float:
    """A keeper enforces its task's timeout. Mark the overdue tasks that have none, and return the time to the next."""
    board, left_s = here.job.board, [math.inf]
    for task in snapshot.tasks:
        if task.running and task.keeper_is_gone and task.key in board.open:
            timeout_s = board.open[task.key][1].timeout_s or math.inf
            if (task.age_s or 0) >= timeout_s:
                board.time_out(task.key)
            else:
                left_s.append(timeout_s - (task.age_s or 0))
    return min(left_s)


def spent_records(here: JobOnHost, snapshot: Snapshot) -> list[str]:
    """The keys of the records that the host may delete, once the board has been saved."""
    identity, ended = here.identity, (task for task in snapshot.tasks if not task.holds_gpus)
    ours = {identity["owner"], *here.job.entry.former_owners}
    return [t.key for t in ended if t.owner in ours or (here.job.fresh and t.claim == identity["claim"])]


async def settle_ended(here: JobOnHost, agent: AgentClient, snapshot: Snapshot) -> None:
    """Put the end of each task that has ended on the board.

    Under the host lock, those whose results take a request are left for a later call, so that no free GPU waits.
    """
    board, metrics = here.job.board, here.job.definition.metrics
    ended = [task for task in snapshot.tasks if task.key in board.open and not task.holds_gpus]
    if agent.holds_lock:
        ended = [task for task in ended if not (task.has_result or metrics)]
    for tasks in batches(ended, _RESULTS_PER_REQUEST):
        keys = [task.key for task in tasks if task.has_result or metrics]
        found = dict(zip(keys, await agent.read_results(keys, metrics), strict=True)) if keys else {}
        for task in tasks:
            # The key is looked up each time, so that a host that lists a task twice cannot have it settled twice.
            if task.key in board.open:
                await _settle_with_result(here, agent, task, found.get(task.key, TaskResult()))


async def _settle_with_result(here: JobOnHost, agent: AgentClient, ended: ObservedTask, found: TaskResult) -> None:
    job = here.job
    task, attempt = job.board.open[ended.key]
    if attempt.rank is not None:
        await _settle_part(here, agent, ended, found)
        return
    was_done = task.state == "done"
    await _settle(here, agent, ended)
    # If the task is to run again, or another copy has won, this attempt does not count.
    if not was_done and task.state not in UNDER_WAY:
        job.board.note_end(task, ended.began_at, ended.ran_s, *result_of(found, job.definition.metrics))
        if job.definition.collect and ended.began and task.host == here.host.name:
            job.board.await_collection(task, here.host.instance)


async def _settle_part(here: JobOnHost, agent: AgentClient, ended: ObservedTask, found: TaskResult) -> None:
    """Other parts may write to rank 0's folder, if it is shared. So its outputs are checked after their ends."""
    job, board = here.job, here.job.board
    task, attempt = board.open[ended.key]
    if attempt.given_up:
        board.cancelled(ended.key)
        return
    has_exited_0 = ended.state not in ("lost", "stopped", "failed") and not attempt.timed_out
    goes_on = len(parts.under_way(task)) > 1 and not (attempt.abandoned or attempt.stop_as or job.cancelling)
    if attempt.rank == 0 and has_exited_0 and goes_on and job.resolved_at(attempt.revision).job.expect:
        board.await_peers(ended.key)
        return
    board.note_end_of_part(ended.key, ended.began_at, ended.ran_s, *result_of(found, job.definition.metrics))
    await _settle(here, agent, ended)


def _was_cut_short(attempt: Attempt, ended: ObservedTask) -> bool:
    return attempt.timed_out or ended.state == "failed" or (attempt.abandoned and ended.state == "stopped")


async def _settle(here: JobOnHost, agent: AgentClient, ended: ObservedTask) -> None:
    board = here.job.board
    task, attempt = board.open[ended.key]
    resolved = here.job.resolved_at(attempt.revision)
    if task.state != "done":
        task.notes = ended.notes
    checker = OutputChecker(resolved, attempt.task_count or board.counts.total(), here.host, agent)
    as_begun = task if attempt.values is None else TaskEntry(number=task.number, values=attempt.values)
    has_outputs = task.number != THEN and resolved.job.expect and not attempt.rank
    if has_outputs and ended.began_at and _was_cut_short(attempt, ended):
        with contextlib.suppress(BadRows):
            left = await checker.examine(as_begun)
            if len(left.older_than(ended.began_at)) < len(left.changed_ns):
                here.job.board.distrust(task, [left.fingerprint])
    if attempt.timed_out:
        board.failed(ended.key, "failed", _LIMITS["timed_out"], None, ended.log[-8:], None)
    elif ended.state == "lost":
        board.vanished(ended.key, started=ended.began)
    elif ended.state == "stopped":
        board.cancelled(ended.key, with_the_job=here.job.cancelling)
    elif ended.state == "failed":
        reason = _LIMITS.get(ended.cut_short or "") or ended.failure or f"it exited with status {ended.exit_code}"
        board.failed(ended.key, "failed", reason, ended.exit_code, ended.log[-8:], None)
        _count_failure(here)
    elif not has_outputs:
        _succeed(here, ended, None, {})
    else:
        await _settle_by_outputs(here, checker, ended, as_begun)


async def _settle_by_outputs(here: JobOnHost, checker: OutputChecker, ended: ObservedTask, task: TaskEntry) -> None:
    board = here.job.board
    try:
        found = await checker.examine(task)
    except BadRows as error:
        board.failed(ended.key, "failed", error.message, 0, (), None)
        return
    outputs = found.outputs
    if outputs.found != outputs.expected:
        reason = "it exited with status 0, but outputs are missing"
        board.failed(ended.key, "incomplete", reason, 0, ended.log[-8:], outputs)
    elif found.fingerprint in board.open[ended.key][0].leftovers:
        board.failed(ended.key, "incomplete", _LEFT_BY_A_FAILURE, 0, ended.log[-8:], outputs)
    else:
        old = [encodable(path) for path in found.older_than(ended.began_at)]
        doubt = f"output that is older than the attempt, and was not written by it: {some(old, 3)}" if old else None
        _succeed(here, ended, outputs, found.columns, doubt)


def _succeed(
    here: JobOnHost, ended: ObservedTask, outputs: Outputs | None, columns: Columns, doubt: str | None = None
) -> None:
    here.job.board.succeeded(ended.key, outputs, columns, doubt)
    here.job.durations_s.append(ended.ran_s or 0)
    here.successes += 1


def _count_failure(here: JobOnHost) -> None:
    """A broken host fails its tasks fastest, so it would get most of the queue if it were not left out."""
    here.failures += 1
    others_succeed = any(other.successes for other in here.job.hosts.values())
    if here.failures >= _FAILURES_OF_A_BAD_HOST and not here.successes and others_succeed:
        message = f"{count(_FAILURES_OF_A_BAD_HOST, 'task')} failed here and none succeeded, so it got no more"
        here.blocked = Problem("bad_host", message, fix="see the tasks' logs; other hosts did better")


async def search_for_outputs(here: JobOnHost, agent: AgentClient) -> None:
    """Mark tasks as done whose outputs are here already: for `skip_existing`, or because someone has supplied them."""
    board, job = here.job.board, here.job.definition
    if not job.expect or not (job.skip_existing or board.counts["incomplete"]):
        return

    def eligible(task: TaskEntry) -> bool:
        # The files that a failed attempt has left behind prove nothing.
        untried = job.skip_existing and task.state == "waiting" and not task.attempts and not task.forced
        same_revision = task.revision in (None, here.job.entry.revision)
        return untried or (task.state == "incomplete" and task.host == here.host.name and same_revision)

    checker = output_checker(here, agent)
    with contextlib.suppress(BadRows):
        for tasks in batches(filter(eligible, board.view())):
            for seen, result in zip(tasks, await checker.check(tasks, required=False), strict=True):
                if not result or result[0].found != result[0].expected:
                    continue
                if seen.leftovers and (await checker.examine(seen)).fingerprint in seen.leftovers:
                    continue
                if eligible(task := board.tasks[seen.number]):
                    board.mark_done(task, here.host.name, *result)
                    if job.collect:
                        board.await_collection(task, here.host.instance)
