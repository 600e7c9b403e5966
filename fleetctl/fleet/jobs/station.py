"""One host's part in a job: hear how its tasks ended, fill its free cards, and wait for the next change.

Exactly once rests on three things. A start is in the ledger before it is sent. It is sent under the host lock. And it
is taken not to have happened only when a count made under that lock finds no record of it.
"""

import asyncio
import contextlib
import time
from typing import TYPE_CHECKING, Any

from fleetctl.fleet.adoption import workdir_of
from fleetctl.fleet.engine import Visit
from fleetctl.fleet.jobs.board import UNDER_WAY
from fleetctl.fleet.jobs.outputs import BadRows, Checker, Columns
from fleetctl.fleet.orders import SETUP_TIMEOUT_S
from fleetctl.fleet.preparing import prepare
from fleetctl.inventory.job import Job
from fleetctl.ledger import THEN, Attempt, TaskEntry
from fleetctl.model import ObservedTask, Snapshot
from fleetctl.plan import placement
from fleetctl.plan.reasons import Obstacle
from fleetctl.report import Outputs, Problem
from fleetctl.text import count
from fleetctl.transport.channel import Channel

if TYPE_CHECKING:
    from fleetctl.fleet.jobs.runner import Runner

POLL_S = 2.0
"""How often the cards are read while tasks wait for them."""
_IDLE_POLL_S = 30.0
_OFFER_STANDS_S = 5.0
_MOST_AT_ONCE = 1000
_FAILURES_OF_A_BAD_HOST = 10
_LONGEST_RETRY_S = 15.0
_RETRY_AFTER_A_REFUSAL_S = 300.0
_LIMITS = {"timed_out": "it ran into its timeout", "stalled": "it printed nothing for longer than stall_after"}


class Station:
    def __init__(self, runner: "Runner", visit: Visit) -> None:
        self.runner = runner
        self.visit = visit
        self.surveyed = asyncio.Event()
        self.was_up = False
        self.offers: list[float] = []
        """The loads of the places that it is about to fill."""
        self.obstacles: dict[int | None, Obstacle] = {}
        self.blocked: Problem | None = None
        self.successes = self.failures = 0
        self.attached = False
        self._columns: Columns = {}
        self._woken = asyncio.Event()
        self._watching: Channel | None = None

    @property
    def name(self) -> str:
        return self.visit.host.name

    def attempts(self) -> list[Attempt]:
        """Those on this very machine. An earlier rental may have had the same name."""
        return [a for _, a in self.runner.board.on_host(self.name) if a.instance == self.visit.host.instance]

    def wake(self) -> None:
        if self._watching and not self._woken.is_set():
            self._watching.tell("nothing")
        self._woken.set()

    def _job_view(self) -> dict[str, Any]:
        return {"owner": self.runner.owner, "claim": self.runner.setting.claim_name(self.visit.host)}

    async def observe(self, agent: Channel, lock: bool = False, **watch: Any) -> Snapshot:
        return await self.runner.run.observe(self.visit, agent, lock, job=self._job_view(), **watch)

    async def survey(self) -> None:
        async def look(_: Visit, agent: Channel) -> None:
            await self.observe(agent)

        await self.runner.run.on(self.visit, look)
        self.surveyed.set()

    async def serve(self) -> None:
        """Until cancelled. A host that fails is tried again."""
        runner, visit, delay_s = self.runner, self.visit, 0.5
        while True:
            if visit.state in ("up", "listed"):
                self.was_up |= visit.state == "up"
                delay_s = 0.5 if visit.state == "up" else delay_s
                if self.attached and not (self.attempts() or self.still_runs() or self._wanted()):
                    self.offers, self.obstacles = [], {}
                    runner.changed.set()
                    await self._woken.wait()
                await runner.run.on(visit, self._step)
                continue
            self.offers, self.attached = [], False
            if visit.state != "busy":
                runner.board.silence(self.name, time.time())
            runner.save()
            await runner.tell_of(visit)
            # A login that was refused is not tried again soon: that gets an address banned.
            delay_s = min(2 * delay_s, _LONGEST_RETRY_S) if visit.state != "error" else _RETRY_AFTER_A_REFUSAL_S
            await asyncio.sleep(delay_s)
            visit.state = "listed"

    def _wanted(self) -> tuple[Job, int] | None:
        """What could start here, and how many."""
        runner, board = self.runner, self.runner.board
        if runner.cancelling or self.blocked or not runner.setting.job.runs_on(self.visit.host):
            return None
        first = board.first()
        if board.then and board.then_is_due and first and first.host == self.name:
            return runner.setting.for_task(board.then), 1
        return (runner.setting.job, min(board.counts["waiting"], _MOST_AT_ONCE)) if board.counts["waiting"] else None

    def first_offers(self) -> None:
        if self.visit.snapshot:
            self._places(self.visit.snapshot)

    def still_runs(self) -> list[ObservedTask]:
        """This job's tasks here, whichever controller started them."""
        claim, snapshot = self._job_view()["claim"], self.visit.snapshot
        live = (task for task in snapshot.tasks if task.holds_gpus) if snapshot else ()
        return [task for task in live if task.claim == claim or task.owner == self.runner.owner]

    def could_help(self) -> bool:
        wanted, snapshot = self._wanted(), self.visit.snapshot
        return bool(wanted and snapshot and placement.placements_if_empty(wanted[0], self.visit.host, snapshot).free)

    async def _step(self, visit: Visit, agent: Channel) -> None:
        runner = self.runner
        if not self.attached:
            await self._attach(agent)
        # A start that we cannot account for is looked for under the lock, and so is room for the next.
        unsure = any(not attempt.confirmed for attempt in self.attempts())
        urgent, wanted = self._woken.is_set() or unsure, self._wanted()
        self._woken.clear()
        keys = list({*(attempt.key for attempt in self.attempts()), *(task.key for task in self.still_runs())})
        wait_s = 0 if urgent else POLL_S if wanted else _IDLE_POLL_S
        self._watching = agent
        try:
            watch = {"keys": keys, "wait_s": wait_s, "lock_at_an_end": bool(wanted)}
            snapshot = await self.observe(agent, lock=unsure or (urgent and bool(wanted)), watch=watch)
        finally:
            self._watching = None
        runner.refuse_if_foreign(visit.host, snapshot)
        self._hear(agent, snapshot)
        if not snapshot.locked and self._places(snapshot):
            snapshot = await self.observe(agent, lock=True)
            self._hear(agent, snapshot)
        # Outputs take a request to check, and the free cards need not wait for that.
        if not runner.setting.job.expect:
            for seen in self._ended(snapshot):
                await self._settle(agent, seen)
        await self._start(agent, snapshot)
        await self.collect(agent, snapshot)
        await runner.tell_of(visit)

    async def _attach(self, agent: Channel) -> None:
        runner, board, host = self.runner, self.runner.board, self.visit.host
        job, workdir = runner.setting.job, workdir_of(runner.setting.job, host)
        snapshot = await self.observe(agent, lock=True)
        runner.refuse_if_foreign(host, snapshot)
        self.visit.problems.clear()
        if not runner.cancelling and board.state() != "done":
            await agent.do("claim", name=self._job_view()["claim"], owner=runner.owner)
        agent.tell("unlock")
        if job.markers and board.state() in UNDER_WAY:
            await agent.do("mark", workdir=workdir, stem=runner.marker(), ending=None, text="")
        await self.look_for_outputs(agent)
        await runner.all_have_looked(self)
        self.attached = True
        self._woken.set()

    async def look_for_outputs(self, agent: Channel) -> None:
        """Tasks whose outputs are here already: for `skip_existing`, or because someone has supplied them."""
        board, job = self.runner.board, self.runner.setting.job
        if not job.expect or not (job.skip_existing or board.counts["incomplete"]):
            return

        def eligible(task: TaskEntry) -> bool:
            # What a run that failed has left behind proves nothing.
            untried = job.skip_existing and task.state == "waiting" and not task.attempts and not task.forced
            return untried or (task.state == "incomplete" and task.host == self.name)

        tasks = list(filter(eligible, board.listed()))
        with contextlib.suppress(BadRows):
            for task, result in zip(tasks, await self._checker(agent).check(tasks, required=False), strict=True):
                if result and result[0].found == result[0].expected and eligible(task):
                    board.found(task, self.name, *result)
        self.runner.save()

    def _checker(self, agent: Channel) -> Checker:
        return Checker(self.runner.setting, self.runner.board.counts.total(), self.visit.host, agent)

    def _hear(self, agent: Channel, snapshot: Snapshot) -> None:
        """Note what is there and what is not, and stop what should not be."""
        runner, board = self.runner, self.runner.board
        records = {task.key: task for task in snapshot.tasks if task.key}
        for key in records.keys() & board.open.keys():
            board.heard(key, self.visit.host, records[key].log_path)
        for attempt in self.attempts():
            if attempt.key not in records and (attempt.confirmed or snapshot.locked):
                board.vanished(attempt.key, started=attempt.confirmed)
        intents = {}
        for key, seen in records.items():
            ours = seen.owner == runner.owner
            unwanted = ours and (key not in board.open or board.open[key][0].state in ("done", "cancelled"))
            if seen.running and (unwanted or (runner.cancelling and seen in self.still_runs())):
                intents[key] = "stop"
            elif seen.leftovers and ours:
                intents[key] = "stop" if seen.state == "stopped" else "vacate"
        if intents:
            agent.tell("stop_tasks", intents=intents)

    def _places(self, snapshot: Snapshot) -> list[placement.Placement]:
        """The free places that no less used place on another host has a better claim to."""
        runner, wanted = self.runner, self._wanted()
        if wanted is None:
            self.offers, self.obstacles = [], {}
            return []
        found = placement.find_placements(
            wanted[0], runner.setting.label, self.visit.host, snapshot, runner.vram, wanted[1]
        )
        self.offers, self.obstacles = [place.load for place in found.free], found.obstacles
        if not found.free or runner.board.then_is_due:
            return found.free
        return found.free[: runner.share_of(self)]

    async def _get_ready(self, agent: Channel) -> None:
        """Files, setup and the rows, before the first start here."""
        runner, job, first = self.runner, self.runner.setting.job, self.runner.board.first()
        if job.needs_preparing:
            # Its cards keep their claim to a task through a quick copy, and not through a long setup.
            withdrawal = asyncio.get_running_loop().call_later(_OFFER_STANDS_S, self.offers.clear)
            try:
                self.blocked = await prepare(runner.run, self.visit, agent, job, SETUP_TIMEOUT_S + 60)
            finally:
                withdrawal.cancel()
        self.visit.prepared.setdefault(job.name, None)
        if not self.blocked and not await agent.call("is_folder", bool, path=workdir_of(job, self.visit.host) or "."):
            self.blocked = Problem(
                "no_workdir", f"the folder {job.workdir} does not exist", fix="create it, or correct `workdir`"
            )
        if not self.blocked and first and job.expect and job.expect.rows:
            try:
                # A malformed row is better found now than after hours of work. The task may yet write the file.
                rows = await self._checker(agent).rows(first, required=bool(job.listed_columns(then=False)))
                self._columns = runner.columns_of(rows or [])
            except BadRows as error:
                self.blocked = error.problem()

    async def _start(self, agent: Channel, snapshot: Snapshot) -> None:
        runner, board, host = self.runner, self.runner.board, self.visit.host
        chosen = self._places(snapshot) if snapshot.locked else []
        if not chosen or runner.setting.job.name not in self.visit.prepared:
            agent.tell("unlock")
            if chosen:
                await self._get_ready(agent)
                self._woken.set()
            return
        orders = []
        for place in chosen:
            task = board.then if board.then and board.then_is_due else board.take()
            values = runner.values_for(task, host.name, self._columns)
            attempt = board.begin(task, host, place.gpus)
            order = runner.setting.order(task, attempt.key, runner.owner, host, snapshot, place, values)
            orders.append(order | {"secrets": runner.secrets})
        self.offers = self.offers[len(chosen) :]
        runner.save()
        problems = await agent.call("start_tasks", dict[str, Problem | None], len(orders), orders=orders)
        for key in (order["name"] for order in orders):
            if key in problems and problems[key] is None:
                board.open[key][1].confirmed = True
            elif key in problems:
                self.blocked = problems[key]
                board.vanished(key, started=False)

    async def collect(self, agent: Channel, snapshot: Snapshot, forget: bool = True) -> None:
        """Settle the tasks that have ended, and only then let the host forget them."""
        runner, claim = self.runner, self._job_view()["claim"]
        for seen in self._ended(snapshot):
            await self._settle(agent, seen)
        runner.save()
        ended = (task for task in snapshot.tasks if task.key and not task.holds_gpus)
        spent = [task.key for task in ended if task.owner == runner.owner or (runner.fresh and task.claim == claim)]
        if spent and forget:
            agent.tell("forget_tasks", keys=spent)

    def _ended(self, snapshot: Snapshot) -> list[ObservedTask]:
        # By key, so that a host that lists a task twice cannot have it settled twice.
        found = {task.key: task for task in snapshot.tasks if task.key in self.runner.board.open}
        return [task for task in found.values() if not task.holds_gpus]

    async def _settle(self, agent: Channel, seen: ObservedTask) -> None:
        board, job, key = self.runner.board, self.runner.setting.job, seen.key or ""
        task = board.open[key][0]
        if seen.state == "lost":
            board.vanished(key, started=seen.began)
        elif seen.state == "stopped":
            board.cancelled(key)
        elif seen.state == "failed":
            reason = _LIMITS.get(seen.cut_short or "", f"it exited with status {seen.exit_code}")
            board.failed(key, "failed", reason, seen.exit_code, seen.log[-8:], None)
            self._count_failure()
        elif task.number == THEN or not job.expect:
            self._succeed(seen, None, {})
        else:
            await self._settle_by_outputs(agent, seen, task)

    async def _settle_by_outputs(self, agent: Channel, seen: ObservedTask, task: TaskEntry) -> None:
        board, key = self.runner.board, seen.key or ""
        try:
            (result,) = await self._checker(agent).check([task])
        except BadRows as error:
            board.failed(key, "failed", error.message, 0, (), None)
            return
        assert result
        outputs, columns = result
        if outputs.found == outputs.expected:
            self._succeed(seen, outputs, columns)
        else:
            reason = "it exited with status 0, but outputs are missing"
            board.failed(key, "incomplete", reason, 0, seen.log[-8:], outputs)

    def _succeed(self, seen: ObservedTask, outputs: Outputs | None, columns: Columns) -> None:
        self.runner.board.succeeded(seen.key or "", outputs, columns)
        self.runner.durations_s.append(seen.ran_s or 0)
        self.successes += 1

    def _count_failure(self) -> None:
        """A broken host fails fastest, and would get most of the queue."""
        self.failures += 1
        others = any(station.successes for station in self.runner.stations.values())
        if self.failures >= _FAILURES_OF_A_BAD_HOST and not self.successes and others:
            message = f"{count(_FAILURES_OF_A_BAD_HOST, 'task')} failed here and none succeeded, so it got no more"
            self.blocked = Problem("bad_host", message, fix="see the tasks' logs; other hosts did better")
