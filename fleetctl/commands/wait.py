"""`wait`: staying until jobs have ended, and seeing to it that some process serves them meanwhile."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from fleetctl import files
from fleetctl.commands.jobs import report_on
from fleetctl.commands.many_jobs import is_glob, matched_by
from fleetctl.errors import FleetError, UsageError
from fleetctl.jobs import entries, finish, queueing, reporting
from fleetctl.jobs.board import UNDER_WAY, Board
from fleetctl.jobs.progress import Progress
from fleetctl.jobs.resolved import ResolvedJob
from fleetctl.jobs.waiting import comes_after
from fleetctl.report import JobsReport, Problem
from fleetctl.secrets import Secrets
from fleetctl.session.controller import Controller
from fleetctl.store.jobs import JobEntry, JobStore
from fleetctl.store.sqlite import Unavailable
from fleetctl.text import count, duration, some

_POLL_S = 0.1
_GONE_AFTER_S = 1.0
"""`handoff` takes the scheduler's lock well within this time of the scheduler's leaving."""
_MAX_STARTS = 3
_STARTS_WITHIN_S = 60.0


async def wait(
    controller: Controller,
    names: Sequence[str],
    timeout_s: float | None,
    on_progress: Callable[[Progress], None] | None = None,
) -> JobsReport:
    with contextlib.closing(JobStore(controller.inventory.path)) as store:
        labels, abandoned = (_named(controller, store, names), []) if names else _unawaited(controller, store)
        watch = _Watch(controller, store, labels, on_progress)
        problem = await watch.until_all_have_ended(timeout_s)
        awaited = [entry for entry in store.jobs() if entry.label in watch.labels]
        report, boards = await report_on(controller, store, awaited)
        for entry in awaited:
            if entry.unawaited and entry.label in watch.ended:
                _mark_as_awaited(controller, store, entry.label)
    errors = [p for entry, board in zip(awaited, boards, strict=True) for p in _problems(entry, board, bool(problem))]
    for label in watch.labels - {entry.label for entry in awaited}:
        errors.append(Problem("no_match", f"the job {label} was forgotten before its end was seen"))
    for label in abandoned:
        fix = f"`fleetctl wait {label}` resumes it, and `fleetctl cancel {label}` ends it"
        errors.append(Problem("not_done", f"the job {label} is unfinished, and has no controller", fix=fix))
    errors += filter(None, [problem])
    notes = () if watch.labels or abandoned else ("No job is waiting or running.",)
    others = (
        note for note in report.notes if not any(error.message.removeprefix("the job ") in note for error in errors)
    )
    return replace(report, ok=not errors, errors=tuple(dict.fromkeys(errors)), notes=(*others, *notes))


def _unawaited(controller: Controller, store: JobStore) -> tuple[set[str], list[str]]:
    """The jobs for a `wait` with no names, and the unfinished ones that nothing serves and it does not resume.

    A job that has failed before `wait` was given is among the first, so that the exit status does not depend on timing.
    """
    queued, path, labels, others = store.queued(), controller.inventory.path, set[str](), []
    for entry in store.jobs():
        was_given_up = entry.cancelled and not entry.cancelled_because
        is_served = entry.owner in queued or (entry.announced is None and queueing.has_controller(path, entry.label))
        if is_served or (entry.unawaited and not was_given_up and (entry.announced or entry.stopped_by)):
            labels.add(entry.label)
        elif not entry.cancelled and entry.announced in (None, *UNDER_WAY):
            others.append(entry)
    states = (Board(tasks).state() for tasks in store.tasks_of_each(others))
    return labels, [entry.label for entry, state in zip(others, states, strict=True) if state in UNDER_WAY]


def _mark_as_awaited(controller: Controller, store: JobStore, label: str) -> None:
    with contextlib.suppress(Unavailable), files.held("job", controller.inventory.path, label) as free:
        if free and (entry := entries.labelled(store, label)) and not store.queued_job(entry.owner):
            entry.unawaited = False
            store.save(entry, [])


def _named(controller: Controller, store: JobStore, names: Sequence[str]) -> set[str]:
    labels, stored = set[str](), {entry.label: entry for entry in store.jobs()}
    for name in names:
        if is_glob(name):
            labels.update(entry.label for entry in matched_by(name, list(stored.values())))
            continue
        found = [name] if name in stored else [e.label for e in entries.matching(controller.inventory, store, name, {})]
        if not found:
            raise UsageError("no_match", f"the job {name} has not been run from here", f"run `fleetctl run {name}`")
        labels.update(found)
    return labels


def _problems(entry: JobEntry, board: Board, cut_short: bool) -> list[Problem]:
    state = board.state()
    if state == "done":
        return [problem for problem in entry.problems if problem.code == "marker"]
    problems = [*entry.problems, *reporting.failures(entry.label, board), *filter(None, [entry.stopped_by])]
    if state == "cancelled" or (entry.cancelled and state in UNDER_WAY):
        problems.append(finish.cancellation(entry))
    elif not (problems or cut_short):
        problems.append(
            Problem("not_done", f"the job {entry.label} is {state}", fix=f"see `fleetctl jobs {entry.label}`")
        )
    return problems


class _Watch:
    def __init__(
        self, controller: Controller, store: JobStore, labels: set[str], on_progress: Callable[[Progress], None] | None
    ) -> None:
        self._controller = controller
        self._store = store
        self._path = controller.inventory.path
        self._on_progress = on_progress
        self.labels = labels
        self._mark: object = None
        self._entries: dict[str, JobEntry] = {}
        self._queued: set[str] = set()
        self.ended: set[str] = set()
        self._seen_served: set[str] = set()
        """The owners of the queued jobs that have been seen without a handoff."""
        self._supplied: set[str] = set()
        self._starts: list[float] = []
        self._scheduler_seen_at = -math.inf

    async def until_all_have_ended(self, timeout_s: float | None) -> Problem | None:
        """Returns why it has stopped waiting before that."""
        clock = self._controller.clock
        deadline = clock.monotonic() + (math.inf if timeout_s is None else timeout_s)
        while True:
            began = clock.monotonic()
            with contextlib.suppress(Unavailable):
                if not (pending := self._pending()):
                    return None
                if any(entry.owner in self._queued for entry in pending) and (
                    problem := await self._keep_a_scheduler()
                ):
                    return problem
                if problem := await self._bring_secrets(pending):
                    return problem
            if clock.monotonic() >= deadline:
                unended = some(sorted(self.labels - self.ended))
                message = f"the time is up after {duration(timeout_s or 0)}, and the work goes on: {unended}"
                return Problem("timeout", message, fix="run `fleetctl wait` again")
            # Reading a very long queue takes time, and keeps the scheduler from writing.
            await asyncio.sleep(min(max(_POLL_S, 20 * (clock.monotonic() - began)), 2, deadline - clock.monotonic()))

    def _pending(self) -> list[JobEntry]:
        """The jobs that have not ended, with those that they come after."""
        if (mark := self._store.change_mark()) != self._mark:
            self._queued = self._store.queued()
            self._entries, self._mark = {entry.label: entry for entry in self._store.jobs()}, mark
            self._show_progress()
        pending, labels = dict[str, JobEntry](), [*self.labels]
        while labels:
            entry = self._entries.get(labels.pop())
            if entry and entry.label not in pending and not self._has_ended(entry):
                pending[entry.label] = entry
                labels += entry.after
        return list(pending.values())

    def _has_ended(self, entry: JobEntry) -> bool:
        """A job whose own controller has died is put into the queue."""
        if entry.owner in self._queued:
            self.ended.discard(entry.label)
            return False
        if entry.label in self.ended:
            return True
        with files.held("job", self._path, entry.label) as free:
            present = entries.labelled(self._store, entry.label) if free else None
            if not free or (present and present.owner in self._store.queued()):
                return False
            is_given_up = present is None or present.stopped_by or present.cancelled
            if present and not is_given_up and Board(self._store.tasks(present)).state() in UNDER_WAY:
                if present.revision is None:
                    message = f"release 0.1.0 began the job {entry.label}, so it cannot go into the queue as it is"
                    raise FleetError("job_changed", message, f"run `fleetctl run {entry.label} --detach` once")
                self._store.set_queued(present, True)
                self._queued.add(present.owner)
                return False
        self.ended.add(entry.label)
        return True

    async def _keep_a_scheduler(self) -> Problem | None:
        now, queued = self._controller.clock.monotonic(), [e for e in self._entries.values() if e.owner in self._queued]
        if queueing.has_scheduler(self._path) or queueing.is_locked(self._path):
            self._scheduler_seen_at = now
            self._seen_served.update(entry.owner for entry in queued if not entry.handed_off)
            return None
        if now - self._scheduler_seen_at < _GONE_AFTER_S:
            return None
        if any(entry.handed_off and entry.owner in self._seen_served for entry in queued):
            fix = "run `fleetctl wait` again when you are back; it takes back the tasks that have not begun"
            return Problem(
                "handed_off", "the queue has been handed off to the hosts, and the work goes on there", fix=fix
            )
        self._starts = [at for at in self._starts if now - at < _STARTS_WITHIN_S]
        if len(self._starts) >= _MAX_STARTS:
            message = f"the scheduler has been started {_MAX_STARTS} times within a minute, and has not stayed"
            return Problem("scheduler", message, fix=f"see what it has written to {queueing.log_path(self._path)}")
        self._starts.append(now)
        self._supplied.clear()
        await queueing.wake_scheduler(self._controller)
        self._scheduler_seen_at = now
        return None

    async def _bring_secrets(self, pending: Sequence[JobEntry]) -> Problem | None:
        """The scheduler has the environment of the command that started it, and we may have a better one."""
        inventory = self._controller.inventory
        for entry in pending:
            if entry.missing_secret and entry.owner in self._queued and entry.owner not in self._supplied:
                with contextlib.closing(Secrets(inventory.secret_stores, self._path.parent)) as stores:
                    try:
                        values = await stores.get(ResolvedJob.of_entry(inventory, entry).job.secrets)
                    except FleetError as error:
                        message = f"{entry.label} stays in the queue, but cannot start: {error.message}"
                        return Problem(error.code, message, fix=f"{error.fix}, and run `fleetctl wait` again")
                await queueing.wake_scheduler(self._controller, {entry.owner: values})
                self._supplied.add(entry.owner)
        return None

    def _show_progress(self) -> None:
        awaited = sorted((e for e in self._entries.values() if e.label in self.labels), key=lambda entry: entry.rank)
        if self._on_progress and awaited:
            counts = sum(map(Counter, self._store.counts(awaited).values()), Counter[str]())
            first = next((entry for entry in awaited if entry.after or entry.waiting_for), awaited[0])
            waiting_for = [comes_after(first)] if first.after and len(awaited) == 1 else first.waiting_for
            label = some([entry.label for entry in awaited]) if len(awaited) < 4 else count(len(awaited), "job")
            self._on_progress(Progress(label, counts, None, None, waiting_for))
