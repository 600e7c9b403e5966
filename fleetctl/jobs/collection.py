"""When a job's outputs are fetched from each host, and what becomes of those that cannot be.

A task is `uncollected` in the job store from its end until a fetch that began after that end is on the disk here. So
a controller can be killed at any moment, and the next one goes on.
"""

import asyncio
import collections
import functools
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.inventory.program import digest
from fleetctl.jobs.active import ActiveJob
from fleetctl.jobs.board import UNDER_WAY
from fleetctl.jobs.fetching import Fetched, Fetcher, OutputPath, output_paths
from fleetctl.jobs.resolved import task_name
from fleetctl.model import Host, Login
from fleetctl.remote.client import AgentClient
from fleetctl.report import Problem
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store import collected
from fleetctl.store.tasks import TaskEntry, Uncollected
from fleetctl.text import some

_POLL_S = 0.25
_LONGEST_PAUSE_S = 30.0
_RETRY_AFTER_A_REFUSED_LOGIN_S = 300.0
_Machine = tuple[str, str | None]
"""The name that a host had when a task ended there, and its rental."""
_Ends = list[tuple[TaskEntry, Uncollected]]


class _LastTry(Struct):
    next_at: float
    keys: set[str]
    """Those of the ends that it was for."""
    failed_at: float | None = None
    """The first of an unbroken run of failures."""
    patience_s: float = 0.0
    circumstances: object = None


class Collection:
    def __init__(self, session: Session, job: ActiveJob, save: Callable[[], bool]) -> None:
        self._session = session
        self._job = job
        self._save = save
        self._fetcher = Fetcher(job)
        self._tries: dict[_Machine, _LastTry] = {}
        self._rules: object = None

    @property
    def is_pending(self) -> bool:
        if self._job.cancelling:
            return False
        self._follow_the_rules()
        is_hopeful = any(not self._is_stalled(machine, ends) for machine, ends in self._unfetched().items())
        return is_hopeful or bool(self._conclusions())

    async def run(self) -> None:
        fetches: dict[_Machine, asyncio.Task[None]] = {}
        try:
            while not self._job.cancelling and (fetches or self.is_pending):
                for machine, ends in self._unfetched().items():
                    if machine not in fetches and self._is_due(machine, ends):
                        fetches[machine] = asyncio.create_task(self._try(machine, ends))
                if fetches:
                    await asyncio.wait(fetches.values(), timeout=_POLL_S, return_when=asyncio.FIRST_COMPLETED)
                elif not self._conclude():
                    await asyncio.sleep(_POLL_S)
                for machine in [machine for machine, fetch in fetches.items() if fetch.done()]:
                    fetches.pop(machine).result()
        finally:
            for fetch in fetches.values():
                fetch.cancel()
            await asyncio.gather(*fetches.values(), return_exceptions=True)

    def _follow_the_rules(self) -> None:
        """If `collect` has changed, the tasks that are done are collected again. If it is gone, nothing is owed."""
        board, rules = self._job.board, self._job.definition.collect
        if rules == self._rules:
            return
        self._rules, name = rules, self._name_of_the_rules()
        for task in list(board.tasks.made.values()):
            if not rules:
                board.forget_uncollected(task)
            elif task.state == "done" and task.host and not task.dropped and task.collected_by != name:
                is_first_fetch_due = (task.number, 0) in board.uncollected and not task.collected_by
                if not is_first_fetch_due:
                    board.await_collection(task, task.uncollected.instance if task.uncollected else None)

    def _name_of_the_rules(self) -> str:
        return digest([rule.templates for rule in self._job.definition.collect])

    # When to fetch.

    def _unfetched(self) -> dict[_Machine, _Ends]:
        board, found = self._job.board, collections.defaultdict[_Machine, _Ends](list)
        for task, host, uncollected in board.uncollected_ends():
            if not uncollected.ended_as and not uncollected.missing:
                found[host or "", uncollected.instance].append((task, uncollected))
        return found

    def _tasks_run(self) -> bool:
        return any(attempt.silent_since is None for _, attempt in self._job.board.open.values())

    def _work_is_over(self) -> bool:
        """No task, and no `then` on a host, will write anything more."""
        board, then = self._job.board, self._job.definition.then
        on_a_host = board.then and then and then.where == "host" and (board.then_is_due or bool(board.then.open))
        return not on_a_host and not any(board.counts[state] for state in UNDER_WAY)

    def _circumstances(self, machine: _Machine) -> object:
        """A host that has been given up is tried again when this changes."""
        here = self._job.hosts.get(machine[0])
        return self._work_is_over(), here and here.visit.snapshot and here.visit.snapshot.clock_s

    def _is_stalled(self, machine: _Machine, ends: _Ends) -> bool:
        last = self._tries.get(machine)
        if last is None or last.failed_at is None or self._tasks_run():
            return False
        is_news = any(one.key not in last.keys for _, one in ends)
        waited_s = self._session.clock.monotonic() - last.failed_at
        return waited_s >= last.patience_s and not is_news and last.circumstances == self._circumstances(machine)

    def _is_due(self, machine: _Machine, ends: _Ends) -> bool:
        last, now = self._tries.get(machine), self._session.clock.monotonic()
        if last is None or (last.failed_at is None and not self._tasks_run()):
            return True
        if last.failed_at is not None:
            return now >= last.next_at and not self._is_stalled(machine, ends)
        is_news = any(uncollected.key not in last.keys for _, uncollected in ends)
        return now >= last.next_at + (0 if is_news else _LONGEST_PAUSE_S)

    # Fetching.

    async def _try(self, machine: _Machine, ends: _Ends) -> None:
        clock, host = self._session.clock, self._host(machine)
        began_at, keys = clock.monotonic(), {uncollected.key for _, uncollected in ends}
        if not (ends := self._without_the_rescued(ends)):
            self._save()
            return
        visit, logged_in = Visit(host, "collect") if host else None, False

        async def fetch(visit: Visit, agent: AgentClient) -> None:
            nonlocal logged_in
            logged_in = True
            await self._fetch(ends, visit, agent)

        if visit:
            await fanout.on_host(self._session, visit, fetch)
        if visit and not visit.problems:
            # While tasks run, a host spends at most half of its time on being listed.
            pause_s = min(_LONGEST_PAUSE_S, clock.monotonic() - began_at)
            self._tries[machine] = _LastTry(clock.monotonic() + pause_s, keys)
        else:
            self._note_failure(machine, ends, visit, logged_in)
        self._save()

    def _without_the_rescued(self, ends: _Ends) -> _Ends:
        """`release` fetches the outputs of a rental before it ends it."""
        rescued = collected.rescued(self._job.entry.owner)
        for task, uncollected in self._still_standing(ends):
            if uncollected.key in rescued:
                task.collected_by = self._name_of_the_rules()
                self._job.board.clear_uncollected(task, uncollected.rank)
        return self._still_standing(ends)

    def _host(self, machine: _Machine) -> Host | None:
        name, instance = machine
        hosts = (*(here.host for here in self._job.hosts.values()), *self._session.listing.hosts)
        return next(
            (h for h in hosts if not h.skipped and (h.instance == instance if instance else h.name == name)), None
        )

    def _note_failure(self, machine: _Machine, ends: _Ends, visit: Visit | None, logged_in: bool) -> None:
        now, last = self._session.clock.monotonic(), self._tries.get(machine)
        if visit:
            trouble = visit.problems[0]
        elif self._session.listing.problems:
            trouble = Problem("unreachable", "a listing of the hosts has failed", fix="see `fleetctl hosts`")
        else:
            fix = "bring the host back, or give `fleetctl retry` the tasks' names to run them elsewhere"
            trouble = Problem("host_gone", "the host is not listed, or is not running", fix=fix)
        failed_at = last.failed_at if last and last.failed_at is not None else now
        pause_s = min(_LONGEST_PAUSE_S, max(1, now - failed_at))
        # A login that was refused is not tried again soon, because that gets an address banned.
        if visit and visit.state == "error" and not logged_in:
            pause_s = _RETRY_AFTER_A_REFUSED_LOGIN_S
        patience_s = 0.0
        if trouble.code == "unreachable":
            patience_s = self._job.patience_s or 2 * (visit.host.login if visit else Login()).timeout_s
        keys = {uncollected.key for _, uncollected in ends}
        self._tries[machine] = _LastTry(now + pause_s, keys, failed_at, patience_s, self._circumstances(machine))
        for task, uncollected in self._still_standing(ends):
            self._job.board.set_uncollected(task, replace(uncollected, trouble=trouble))

    def _still_standing(self, ends: _Ends) -> _Ends:
        """Without the tasks that have been retried or cancelled meanwhile."""
        standing = self._job.board.uncollected
        now = ((task, standing.get((task.number, before.rank)), before.key) for task, before in ends)
        return [(task, one) for task, one, key in now if one and one.key == key and not one.ended_as]

    async def _fetch(self, ends: _Ends, visit: Visit, agent: AgentClient) -> None:
        job, rules, others_ran = self._job, self._name_of_the_rules(), self._tasks_run()
        paths = {task.number: output_paths(job, task, visit.host) for task, _ in ends}
        # A path's notes go to the last task that it is fetched for.
        last_users = {path: task for task, _ in ends for path in paths[task.number]}
        fetched: dict[OutputPath, Fetched | None] = {}
        try:
            for path, task in last_users.items():
                fetched[path] = await self._fetcher.fetch(agent, path, functools.partial(self._note, task))
        finally:
            self._fetcher.save()
        staying = set()
        for path, task in last_users.items():
            one = fetched[path]
            if one and one.unfinished and (others_ran or self._tasks_run()):
                staying.add(task.number)  # So that the path is fetched again, whatever becomes of the writer.
            elif one and one.unfinished:
                self._note(task, f"Not collected, because another program is writing them: {some(one.unfinished, 3)}.")
            if one and (passed := [output.file.name for output in one.listed if output.file.kind != "file"]):
                self._note(task, f"Links to folders, broken links and pipes are not collected: {some(passed, 3)}.")
        for task, uncollected in self._still_standing(ends):
            missing = [path for path in paths[task.number] if not fetched[path] and task.state == "done"]
            for path in missing:
                if not (job.resolved.is_shared(path.rule) or uncollected.rank):
                    self._note(task, f"There is no {path} on {visit.host.name} to collect.")
            task.collected_by, left = rules, replace(uncollected, trouble=None)
            if task.number not in staying:
                unseen = tuple(path.rule for path in missing if path.rule not in self._fetcher.record.found)
                left = replace(left, missing=unseen)
            if task.number in staying or left.missing:
                job.board.set_uncollected(task, left)
            else:
                job.board.clear_uncollected(task, left.rank)

    def _note(self, task: TaskEntry, note: str) -> None:
        if self._job.board.add_collect_note(task, note):
            self._job.note(f"{task_name(self._job.label, task.number)}: {note}")

    # What is left at the end.

    def _conclusions(self) -> _Ends:
        """A path that one host lacks is no fault if another has it. What is not to be had makes the job incomplete."""
        board, found = self._job.board, _Ends()
        if not board.uncollected or not self._work_is_over():
            return found
        unfetched = self._unfetched()
        for machine, ends in unfetched.items():
            for task, one in ends if self._is_stalled(machine, ends) else ():
                if one.trouble and one.trouble.code != "unreachable":
                    found.append((task, replace(one, ended_as="incomplete")))
        for task, _, one in () if unfetched else board.uncollected_ends():
            if one.missing and not one.ended_as:
                unseen = [rule for rule in one.missing if rule not in self._fetcher.record.found]
                fix = "correct `collect`, whose paths start from the job's `workdir`"
                if "collect" in self._job.entry.keys:
                    other = f"fetch another path with `fleetctl run {self._job.label} --collect PATH`"
                    fix = f"{other}, or move the files to that one, under {self._job.definition.workdir or '~'}"
                trouble = Problem("no_file", f"no host has {some(unseen, 3)}", fix=fix)
                found.append((task, replace(one, trouble=trouble, ended_as="incomplete") if unseen else one))
        return found

    def _conclude(self) -> bool:
        conclusions = self._conclusions()
        for task, uncollected in conclusions:
            if uncollected.ended_as:
                self._job.board.set_uncollected(task, uncollected)
            else:
                self._job.board.clear_uncollected(task, uncollected.rank)
        if conclusions:
            self._save()
        return bool(conclusions)
