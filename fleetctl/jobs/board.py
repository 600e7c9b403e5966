"""A job's tasks, and every change of their states.

The board does no I/O. Code that changes it must save `take_changes()` to the job store before it acts on a host.
"""

import array
import collections
import heapq
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from fleetctl.inventory.rows import Row
from fleetctl.jobs import parts
from fleetctl.jobs.matching import FileColumns, match_rows
from fleetctl.jobs.task_table import TaskTable
from fleetctl.lazy import LazySequence
from fleetctl.model import Host
from fleetctl.report import Outputs
from fleetctl.store.jobs import Request
from fleetctl.store.tasks import THEN, Attempt, Findings, LocalRun, Part, TaskEntry, Uncollected

MAX_LOSSES = 5
"""A task fails once its host has gone down under it this many times, since it may be the cause."""
_MAX_LEFTOVERS = 8
_MAX_COLLECT_NOTES = 10
UNDER_WAY = ("waiting", "running", "lost")
RETRIABLE = ("failed", "incomplete", "cancelled")
_LOST_TOO_OFTEN = f"it was lost {MAX_LOSSES} times, with its host or its keeper"


class Board:
    def __init__(self, tasks: Iterable[TaskEntry], retries: int = 0) -> None:
        self.tasks = TaskTable({task.number: task for task in tasks})
        self.retries = retries
        self.collects = False
        """The job has a `collect`."""
        self.counts = collections.Counter[str]()
        """The number of tasks in each state. `then` is not counted."""
        self.open: dict[str, tuple[TaskEntry, Attempt]] = {}
        """The attempts whose end has not been seen, by key."""
        self.uncollected: dict[tuple[int, int], Uncollected] = {}
        """By a task's number and a part's rank, the outputs that have yet to be fetched."""
        self._by_host: dict[str, set[str]] = collections.defaultdict(set)
        self._queue: list[int] = []
        self._changed: set[int] = set()
        self._unsaved = range(0)
        """The numbers of a new job's tasks, until `take_changes` has handed them out."""
        self._index()

    def _index(self) -> None:
        made = self.tasks.made
        listed = [task for task in made.values() if not task.dropped and task.number != THEN]
        self._queue = [number for number in range(len(self.tasks.new_rows)) if number not in made]
        self.counts = collections.Counter[str]()
        self.counts["waiting"] = len(self._queue)
        for task in listed:
            self.counts[task.state] += 1
        self._queue += (task.number for task in listed if task.state == "waiting")
        self._queue.sort()
        self.uncollected = {}
        for task in made.values():
            for holder in task.parts or (task,):
                if holder.uncollected:
                    self.uncollected[task.number, holder.uncollected.rank] = holder.uncollected
            for attempt in task.open:
                self.open[attempt.key] = task, attempt
                self._by_host[attempt.host].add(attempt.key)

    def listed(self) -> list[TaskEntry]:
        """The tasks of the job's present rows."""
        return [task for task in self.tasks.values() if not task.dropped and task.number != THEN]

    def view(self) -> Sequence[TaskEntry]:
        """The same tasks as `listed`, only to read. It takes little memory for a new job."""
        table = self.tasks
        numbers = array.array("q", (n for n in table if n != THEN and not (n in table.made and table.made[n].dropped)))
        return LazySequence(len(numbers), lambda index: table.peek(numbers[index]))

    def touched(self) -> list[TaskEntry]:
        """The tasks of `listed`, without those of a new job to which nothing has happened yet."""
        return [task for _, task in sorted(self.tasks.made.items()) if not task.dropped and task.number != THEN]

    @property
    def then(self) -> TaskEntry | None:
        task = self.tasks.get(THEN)
        return task if task and not task.dropped else None

    @property
    def has_changes(self) -> bool:
        return bool(self._changed or self._unsaved)

    def take_changes(self) -> list[TaskEntry]:
        self._changed.update(self._unsaved)
        self._unsaved = range(0)
        changed, self._changed = [self.tasks[number] for number in self._changed], set()
        return changed

    def put_back(self, changes: Iterable[TaskEntry]) -> None:
        """These changes could not be saved."""
        self._changed.update(task.number for task in changes)

    def _set(self, task: TaskEntry, state: str) -> None:
        self._changed.add(task.number)
        if task.stale and state not in ("running", "lost"):
            task.stale, state = False, state if state == "cancelled" else "waiting"
        if task.number != THEN and not task.dropped and state != task.state:
            self.counts[task.state] -= 1
            self.counts[state] += 1
            if state == "waiting":
                heapq.heappush(self._queue, task.number)
        task.state = state
        if state == "waiting":
            task.result, task.result_notes, task.started_at, task.duration_s = None, (), None, None
            self.forget_uncollected(task)
        if state == "waiting" and task.number != THEN:
            self._outdate_then()

    def _outdate_then(self) -> None:
        """A task is waiting again, so `then` must run again after it."""
        if then := self.then:
            for attempt in then.open:
                attempt.stale = True
            then.stale = bool(then.local_run) or any(not attempt.given_up for attempt in then.open)
            self._set(then, then.state if then.stale else "waiting")

    def update_rows(
        self, rows: Sequence[Row], has_then: bool, new_then: bool = False, columns: FileColumns | None = None
    ) -> None:
        """Tasks keep their numbers, and new rows get the next ones. `columns` is for rows that come from a file."""
        if self.tasks:
            rows_changed = self._match_rows(rows, columns)
        else:
            used = LazySequence(len(rows), lambda index: columns.used_part(rows[index])) if columns else rows
            self.tasks, self._unsaved, rows_changed = TaskTable({}, used), range(len(rows)), True
        if has_then or THEN in self.tasks:
            then = self.tasks.made.setdefault(THEN, TaskEntry(number=THEN))
            new_then, then.dropped = new_then or then.dropped, not has_then
            self._changed.add(THEN)
        if rows_changed or new_then:
            self._outdate_then()
        self._index()

    def _match_rows(self, rows: Sequence[Row], columns: FileColumns | None) -> bool:
        """Give each row its stored task or a new one, and say whether anything has changed."""
        old = [task for task in self.tasks.values() if task.number != THEN]
        unmatched, rows_changed, numbers = {t.number for t in old if not t.dropped}, False, itertools.count(len(old))
        for row, task in zip(rows, match_rows(old, rows, columns), strict=True):
            values = columns.used_part(row) if columns else row
            if task is None:
                number = next(numbers)
                task = self.tasks.made[number] = TaskEntry(number=number, dropped=True)
            if task.dropped or task.values != values:
                for attempt in task.open:
                    attempt.values = task.values if attempt.values is None else attempt.values
                task.dropped, task.values, rows_changed = False, values, True
                self._changed.add(task.number)
            unmatched.discard(task.number)
        for number in unmatched:
            self.tasks[number].dropped = True
        self._changed |= unmatched
        return rows_changed or bool(unmatched)

    def on_host(self, name: str) -> list[tuple[TaskEntry, Attempt]]:
        return [self.open[key] for key in self._by_host[name]]

    @property
    def then_is_due(self) -> bool:
        return self.then is not None and self.then.state == "waiting" and self.counts["done"] == self.counts.total()

    def first(self) -> TaskEntry | None:
        return next((task for task in self.tasks.values() if not task.dropped and task.number != THEN), None)

    def next_waiting(self) -> TaskEntry:
        """The waiting task with the lowest number. There must be one."""
        while (task := self.tasks[self._queue[0]]).state != "waiting":
            heapq.heappop(self._queue)
        return task

    def take(self) -> TaskEntry:
        """The same task, which then leaves the queue."""
        task = self.next_waiting()
        heapq.heappop(self._queue)
        return task

    def begin(self, task: TaskEntry, host: Host, gpus: tuple[int, ...], revision: str | None = None) -> Attempt:
        attempt = self._open(task, host, gpus, revision)
        task.revision, task.notes, task.parts = revision, (), []
        task.attempts += 1
        task.host, task.gpus, task.exit_code, task.reason, task.log = host.name, gpus, None, None, ()
        self._set(task, "running")
        return attempt

    def _open(self, task: TaskEntry, host: Host, gpus: tuple[int, ...], revision: str | None) -> Attempt:
        attempt = Attempt(key=os.urandom(8).hex(), host=host.name, instance=host.instance, gpus=gpus, revision=revision)
        task.open.append(attempt)
        self.open[attempt.key] = task, attempt
        self._by_host[host.name].add(attempt.key)
        return attempt

    def confirm(self, key: str, host: Host, log_path: str | None = None, gpus: tuple[int, ...] = ()) -> None:
        """The host reports this attempt. It may have another name than when the attempt began."""
        task, attempt = self.open[key]
        if attempt.rank is not None:
            self._confirm_part(task, attempt, host, log_path)
            return
        attempt.gpus = attempt.gpus or gpus  # The host chooses them for a task that was handed off.
        if (attempt.confirmed, attempt.silent_since, attempt.host, task.log_path) == (True, None, host.name, log_path):
            return
        self._see_on(attempt, host)
        attempt.given_up = False
        if task.state != "done":
            task.host, task.gpus, task.log_path, task.revision = host.name, attempt.gpus, log_path, attempt.revision
        self._set(task, "running" if task.state in ("lost", "waiting") else task.state)

    def _see_on(self, attempt: Attempt, host: Host) -> None:
        self._by_host[attempt.host].discard(attempt.key)
        self._by_host[host.name].add(attempt.key)
        attempt.confirmed, attempt.silent_since, attempt.host, attempt.instance = True, None, host.name, host.instance

    def note_start(self, key: str, began_at: float) -> None:
        task, _ = self.open[key]
        if task.started_at is None and task.state == "running":
            task.started_at = began_at
            self._changed.add(task.number)

    def note_end(
        self,
        task: TaskEntry,
        began_at: float | None,
        ran_s: float | None,
        result: dict[str, Any] | None,
        notes: tuple[str, ...],
    ) -> None:
        """These belong to the attempt that has just given the task its state."""
        task.started_at, task.result, task.result_notes = began_at, result, notes
        task.duration_s = None if began_at is None or ran_s is None else round(ran_s, 3)
        self._changed.add(task.number)

    def uncollected_ends(self) -> list[tuple[TaskEntry, str | None, Uncollected]]:
        """Each with its task, and the host that has the outputs."""
        ends = ((self.tasks[number], one) for (number, _), one in self.uncollected.items())
        return [(task, task.parts[one.rank].host if task.parts else task.host, one) for task, one in ends]

    def set_uncollected(self, task: TaskEntry, uncollected: Uncollected) -> None:
        (task.parts[uncollected.rank] if task.parts else task).uncollected = uncollected
        self.uncollected[task.number, uncollected.rank] = uncollected
        self._changed.add(task.number)

    def clear_uncollected(self, task: TaskEntry, rank: int) -> None:
        if self.uncollected.pop((task.number, rank), None):
            (task.parts[rank] if task.parts else task).uncollected = None
            self._changed.add(task.number)

    def forget_uncollected(self, task: TaskEntry) -> None:
        for rank in range(len(task.parts) or 1):
            self.clear_uncollected(task, rank)

    def await_collection(self, task: TaskEntry, instance: str | None) -> None:
        """A task with `nodes` has outputs wherever a part was seen to run, and each part knows its own instance."""
        ran = {rank: part.instance for rank, part in enumerate(task.parts) if part.began_at or part.state == "done"}
        for rank, its_instance in (ran if task.parts else {0: instance}).items():
            self.set_uncollected(task, Uncollected(key=os.urandom(8).hex(), instance=its_instance, rank=rank))

    def add_collect_note(self, task: TaskEntry, note: str) -> bool:
        """Says whether the note is new."""
        if note in task.collect_notes:
            return False
        task.collect_notes = (*task.collect_notes, note)[-_MAX_COLLECT_NOTES:]
        self._changed.add(task.number)
        return True

    def begin_locally(self, then: TaskEntry, revision: str | None, log_path: str) -> LocalRun:
        then.local_run = LocalRun(key=os.urandom(8).hex())
        then.attempts += 1
        then.revision, then.notes, then.log_path = revision, (), log_path
        then.host, then.gpus, then.exit_code, then.reason, then.log = None, (), None, None, ()
        self._set(then, "running")
        return then.local_run

    def end_locally(self, then: TaskEntry, state: str) -> None:
        then.local_run = None
        self._set(then, state)

    def _close(self, key: str) -> tuple[TaskEntry, Attempt]:
        task, attempt = self.open.pop(key)
        self._by_host[attempt.host].discard(key)
        task.open.remove(attempt)
        self._changed.add(task.number)
        return task, attempt

    def _fall_back(self, task: TaskEntry, state: str) -> None:
        """An attempt has ended without success. The task takes `state` unless another attempt runs or has succeeded."""
        live = [attempt for attempt in task.open if not attempt.given_up]
        if task.state in ("running", "lost") and task.parts:
            self._follow_parts(task)
        elif task.state in ("running", "lost"):
            self._set(task, state if not live else "running" if any(a.silent_since is None for a in live) else "lost")

    def vanished(self, key: str, started: bool) -> None:
        """It never started, or it went down with its host. Neither is the task's failure."""
        if self.open[key][1].rank is not None:
            self._end_part(key, "lost" if started else "unstarted")
            return
        if self.open[key][1].stop_as:
            self.open[key][0].attempts -= not started
            self.cancelled(key)
            return
        task, _ = self._close(key)
        task.attempts -= not started
        task.vanished += started
        if task.vanished >= MAX_LOSSES and task.state != "done":
            task.reason = _LOST_TOO_OFTEN
        self._fall_back(task, "failed" if task.vanished >= MAX_LOSSES else "waiting")

    def cancelled(self, key: str, with_the_job: bool = False) -> None:
        task, attempt = self.open[key]
        if attempt.rank is not None:
            if (with_the_job or not attempt.abandoned) and not attempt.given_up:
                task.parts[attempt.rank].stop_as = attempt.stop_as or "cancelled"
            self._end_part(key, "stopped")
            return
        self._close(key)
        self._fall_back(task, attempt.stop_as or "cancelled")

    def stop(self, task: TaskEntry, state: str) -> None:
        """Have one task stopped, and then be in this state. If it succeeds first, it is done."""
        for attempt in task.open:
            attempt.stop_as = state
        for part in task.parts:
            part.stop_as = state
        if task.local_run:
            task.local_run.stop_as = state
        self._changed.add(task.number)
        if task.state == "waiting":
            self._set(task, state)

    def failed(
        self, key: str, state: str, reason: str, exit_code: int | None, log: tuple[str, ...], outputs: Outputs | None
    ) -> None:
        if self.open[key][1].rank is not None:
            self._end_part(key, state, exit_code, reason=reason, log=log, outputs=outputs)
            return
        if self.open[key][1].stop_as:
            self.cancelled(key)
            return
        task, _ = self._close(key)
        if task.state != "done":
            task.failures += 1
            task.reason, task.exit_code, task.log, task.outputs = reason, exit_code, log, outputs
        self._fall_back(task, "waiting" if task.failures <= self.retries and task.number != THEN else state)

    def succeeded(
        self, key: str, outputs: Outputs | None, columns: dict[str, list[str]], doubt: str | None = None
    ) -> None:
        """The first copy to finish wins. `doubt` names outputs that it did not write, and becomes its reason."""
        if self.open[key][1].rank is not None:
            self._end_part(key, "done", 0, reason=doubt, outputs=outputs, columns=columns)
            return
        task, attempt = self._close(key)
        if attempt.stale:
            self._fall_back(task, "waiting")
        elif task.state != "done":
            task.gpus, task.exit_code, task.revision = attempt.gpus, 0, attempt.revision
            self.mark_done(task, attempt.host, outputs, columns)
            task.reason = doubt

    def distrust(self, task: TaskEntry, fingerprints: Iterable[str]) -> None:
        """Failed attempts have left its outputs in these states, so those do not show that it is done."""
        task.leftovers = tuple(dict.fromkeys([*task.leftovers, *fingerprints]))[-_MAX_LEFTOVERS:]
        self._changed.add(task.number)

    def mark_done(self, task: TaskEntry, host: str, outputs: Outputs | None, columns: dict[str, list[str]]) -> None:
        task.host, task.outputs, task.columns, task.reason, task.log = host, outputs, columns, None, ()
        self._set(task, "done")

    def silence(self, host: str, now: float, only: str | None = None) -> None:
        """The host does not answer, so its attempts, or `only` this one, are lost until it does."""
        for task, attempt in [self.open[only]] if only else self.on_host(host):
            if attempt.silent_since is None:
                attempt.silent_since = now
                self._changed.add(task.number)
                if attempt.rank is not None and not (attempt.confirmed or attempt.given_up):
                    self.cut_off(attempt.key)
                self._fall_back(task, "lost")

    def hear_of(self, key: str) -> None:
        """The host answers again, and still has this attempt in its share."""
        task, attempt = self.open[key]
        if attempt.silent_since is not None:
            attempt.silent_since = None
            self._set(task, "running" if task.state == "lost" else task.state)

    def time_out(self, key: str) -> None:
        task, attempt = self.open[key]
        attempt.timed_out = True
        self._changed.add(task.number)

    def give_up(self, key: str, state: str = "waiting") -> None:
        """Let the task run elsewhere, although this attempt may still be running."""
        task, attempt = self.open[key]
        if attempt.rank is not None:
            task.parts[attempt.rank].state = "lost"
            self._abandon_parts(task)
        attempt.given_up = True
        self._changed.add(task.number)
        self._fall_back(task, state)

    def requeue(self, tasks: Iterable[TaskEntry]) -> None:
        """Outputs whose collection was cancelled or has failed are tried again too."""
        for task, _, one in self.uncollected_ends():
            if one.ended_as:
                self.set_uncollected(task, Uncollected(key=one.key, instance=one.instance, rank=one.rank))
        for task in tasks:
            task.failures, task.vanished, task.forced = 0, 0, task.forced or task.state == "done"
            if parts.under_way(task):
                self._requeue_parts(task)
                continue
            for attempt in task.open:
                attempt.given_up = True
            self._set(task, "waiting")

    def force(self, tasks: Iterable[TaskEntry]) -> None:
        """Have these tasks run even if their outputs exist."""
        for task in tasks:
            task.forced = True
            self._changed.add(task.number)

    def to_retry(self, request: Request) -> list[TaskEntry]:
        """The tasks that did not succeed. If the request names tasks, those, even if they are done."""
        states = [*RETRIABLE, *(["lost"] if request.lost else []), *(["done"] if request.numbers else [])]
        chosen = [self.tasks[number] for number in request.numbers or self.tasks if number in self.tasks]
        return [task for task in chosen if task.state in states and not task.dropped]

    def cancel_waiting(self) -> None:
        for (number, _), uncollected in self.uncollected.items():
            if not uncollected.ended_as:
                uncollected.ended_as = "cancelled"
                self._changed.add(number)
        if not self.counts["waiting"] and not (self.then and self.then.state == "waiting"):
            return
        for task in self.tasks.values():
            if task.state == "waiting":
                self._set(task, "cancelled")

    def state(self) -> str:
        """The state of the job as a whole. It is under way until its outputs are collected."""
        states = {state for state, number in self.counts.items() if number}
        for one in self.uncollected.values():
            states.add(one.ended_as or ("waiting" if one.trouble or one.missing else "running"))
        if THEN in self.tasks and self.tasks[THEN].local_run:
            states.add("running")
        elif self.then and states <= {"done"}:
            states.add(self.then.state)
        elif self.then and self.then.state == "running" and self.counts["done"] == self.counts.total():
            states.add("running")
        order = ("running", "lost", "waiting", "cancelled", "failed", "incomplete")
        return next((state for state in order if state in states), "done")

    # Tasks with `nodes`. Each part is an attempt, and the task ends when the last of them has ended or is given up.

    def begin_parts(
        self, task: TaskEntry, places: Sequence[tuple[Host, tuple[int, ...]]], revision: str | None
    ) -> list[Attempt]:
        """`places` has the host and the GPUs of each rank."""
        for earlier in task.open:
            # It has been given up. Even if it began before the job had `nodes`, it can no longer win.
            earlier.rank, earlier.abandoned = earlier.rank or 0, True
        attempts = [self.begin(task, *places[0], revision), *(self._open(task, *one, revision) for one in places[1:])]
        for rank, attempt in enumerate(attempts):
            attempt.rank = rank
        task.parts = [Part(host=host.name, instance=host.instance, gpus=gpus) for host, gpus in places]
        return attempts

    def _confirm_part(self, task: TaskEntry, attempt: Attempt, host: Host, log_path: str | None) -> None:
        part = None if attempt.given_up else task.parts[attempt.rank or 0]
        is_known = (attempt.confirmed, attempt.silent_since, attempt.host) == (True, None, host.name)
        if is_known and not (part and part.log_path != log_path):
            return
        self._see_on(attempt, host)
        self._changed.add(task.number)
        if part:
            part.host, part.instance, part.log_path = host.name, host.instance, log_path
            self._follow_parts(task)

    def note_end_of_part(
        self,
        key: str,
        began_at: float | None,
        ran_s: float | None,
        result: dict[str, Any] | None,
        notes: tuple[str, ...],
    ) -> None:
        """Call this before its end is put on the board, since that may end its task."""
        task, attempt = self.open[key]
        part = task.parts[attempt.rank or 0]
        part.began_at, part.ran_s, part.findings = began_at, ran_s, Findings(result=result, result_notes=notes)

    def await_peers(self, key: str) -> None:
        task, attempt = self.open[key]
        if not attempt.awaits_peers:
            attempt.awaits_peers = True
            self._changed.add(task.number)

    def cut_off(self, key: str) -> None:
        """Have all the parts stopped, because this one's host is silent. The task still waits for this one's end."""
        task, attempt = self.open[key]
        task.parts[attempt.rank or 0].cut_off = True
        self._abandon_parts(task)

    def _abandon_parts(self, task: TaskEntry) -> None:
        for attempt in task.open:
            attempt.abandoned = True
        self._changed.add(task.number)

    def _requeue_parts(self, task: TaskEntry) -> None:
        """Only the silent parts are given up. The task waits until the others have been stopped."""
        for part in task.parts:
            part.stop_as = "waiting"
        for attempt in parts.under_way(task):
            attempt.stop_as = "waiting"
            if attempt.silent_since is not None:
                self.give_up(attempt.key)

    def _end_part(self, key: str, state: str, exit_code: int | None = None, **findings: Any) -> None:
        task, attempt = self._close(key)
        if attempt.given_up:
            return
        part = task.parts[attempt.rank or 0]
        part.state, part.exit_code, part.findings = state, exit_code, replace(part.findings, **findings)
        if state != "done":
            self._abandon_parts(task)
        self._follow_parts(task)

    def _follow_parts(self, task: TaskEntry) -> None:
        if left := parts.under_way(task):
            silent = [attempt.rank or 0 for attempt in left if attempt.silent_since is not None]
            state, rank = ("lost", silent[0]) if silent else ("running", 0)
        else:
            state, rank = parts.outcome(task.parts)
        part = task.parts[rank]
        task.host, task.gpus, task.log_path = part.host, part.gpus, part.log_path
        if left:
            self._set(task, state)
        else:
            self._conclude_parts(task, state, rank)

    def _conclude_parts(self, task: TaskEntry, state: str, rank: int) -> None:
        """`state` and `rank` are the parts' outcome."""
        part, found = task.parts[rank], task.parts[rank].findings
        task.attempts -= all(one.state == "unstarted" for one in task.parts)
        if state == "done":
            task.exit_code, task.reason, task.outputs, task.columns = 0, found.reason, found.outputs, found.columns
        elif state == "lost":
            task.vanished += 1
            state, task.reason = ("failed", _LOST_TOO_OFTEN) if task.vanished >= MAX_LOSSES else ("waiting", None)
        elif state in ("failed", "incomplete"):
            task.failures += 1
            task.reason = f"{found.reason} (rank {rank} of {len(task.parts)})"
            task.exit_code, task.log, task.outputs = part.exit_code, found.log, found.outputs
            state = "waiting" if task.failures <= self.retries else state
        self._set(task, state)
        if state != "waiting":
            began_at = next((one.began_at for one in task.parts if one.began_at), None)
            ran_s = max((one.ran_s for one in task.parts if one.ran_s is not None), default=None)
            self.note_end(task, began_at, ran_s, *parts.merged_result(task.parts))
            if self.collects:
                self.await_collection(task, None)
        for one in task.parts:
            one.findings = Findings()
