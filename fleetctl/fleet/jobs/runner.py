"""The controller of one job, while its tasks run: a station for each host, and what they share."""

import asyncio
import collections
import contextlib
import heapq
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from msgspec import Struct

from fleetctl import inventory as inventories
from fleetctl.errors import FleetError
from fleetctl.fleet import history
from fleetctl.fleet.engine import Pass, Visit
from fleetctl.fleet.jobs.board import UNDER_WAY, Board
from fleetctl.fleet.jobs.outputs import Columns, distinct
from fleetctl.fleet.jobs.setting import Setting
from fleetctl.fleet.jobs.station import Station
from fleetctl.inventory.rows import Row
from fleetctl.inventory.template import Value, fill
from fleetctl.ledger import THEN, JobEntry, Ledger, TaskEntry
from fleetctl.model import Host, Snapshot
from fleetctl.plan.placement import describe_obstacles
from fleetctl.plan.reasons import RunsThisJob

RELIST_S = 30.0
_STRAGGLER_S = 3.0
"""How long the first hosts to answer wait for the rest, so that the least used cards of all are chosen."""
_TICK_S = 0.25


class Status(Struct, frozen=True):
    """For a progress display."""

    label: str
    counts: dict[str, int]
    then: str | None
    remaining_s: float | None
    waiting_for: list[str]


class Halt(BaseException):
    """Carries the error that ends the whole job. Any Exception would be taken for the trouble of one host."""


class Runner:
    def __init__(self, run: Pass, setting: Setting, entry: JobEntry, board: Board) -> None:
        self.run = run
        self.setting = setting
        self.entry = entry
        self.board = board
        self.ledger: Ledger | None = None
        """Until there is one, changes stay on the board."""
        self.stations: dict[str, Station] = {}
        self.vram = {pool.name: pool.vram_mib for pool in run.inventory.pools}
        self.secrets: dict[str, str] = {}
        self.durations_s = collections.deque[float](maxlen=500)
        self.cancelling = self.fresh = False
        self.patience_s: float | None = None
        """How long to wait for silent hosts once nothing else is left to do. None is twice their timeout."""
        self.on_status: Callable[[Status], None] | None = None
        self.changed = asyncio.Event()
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self._looked: set[str] = set()
        self._told: dict[str, object] = {}
        self._was_waiting, self._then_was_due = 0, False
        self._columns: Columns | None = None
        for visit in run.visits:
            self._add_station(visit)

    @property
    def owner(self) -> str:
        return self.entry.owner

    def _add_station(self, visit: Visit) -> Station | None:
        host = visit.host
        if host.skipped or not (self.setting.job.runs_on(host) or self.board.on_host(host.name)):
            return None
        self.stations[host.name] = Station(self, visit)
        return self.stations[host.name]

    def spawn(self, key: object, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[key] = asyncio.create_task(work)
        self._tasks[key].add_done_callback(lambda _: self.changed.set())

    async def close(self) -> None:
        tasks, self._tasks = list(self._tasks.values()), {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    # What the stations call.

    def save(self, answered: int = 0) -> None:
        changes = self.board.take_changes() if self.ledger else []
        if self.ledger and (changes or answered):
            try:
                self.ledger.save(self.entry, changes, answered=answered)
            except FleetError as error:
                raise Halt(error) from None
        self.changed.set()
        # New work, or a copy that has lost its race, is news for the other hosts.
        waiting, then_is_due = self.board.counts["waiting"], self.board.then_is_due
        new_work = waiting > self._was_waiting or (then_is_due and not self._then_was_due)
        if new_work or any(task.state == "done" and task.open for task in changes):
            self.wake_all()
        self._was_waiting, self._then_was_due = waiting, then_is_due

    def wake_all(self) -> None:
        for station in self.stations.values():
            station.wake()

    def share_of(self, station: Station) -> int:
        """How many of a station's offers are among the least used of all that the waiting tasks can fill."""
        waiting = self.board.counts["waiting"]
        if waiting >= sum(len(other.offers) for other in self.stations.values()):
            return len(station.offers)
        offers = ((load, other.name) for other in self.stations.values() for load in other.offers)
        return sum(name == station.name for _, name in heapq.nsmallest(waiting, offers))

    def refuse_if_foreign(self, host: Host, snapshot: Snapshot) -> None:
        claim, label = self.setting.claim_name(host), self.setting.label
        live = any(task.claim == claim and task.owner != self.owner and task.holds_gpus for task in snapshot.tasks)
        if self.cancelling or not (live or (snapshot.claim not in (None, self.owner) and not self.fresh)):
            return
        if self.fresh:
            message = f"tasks of {label} still run on {host.name}"
            raise Halt(FleetError("job_running", message, f"run `fleetctl cancel {label}` first"))
        message = f"the job {label} belongs to another controller, says {host.name}"
        otherwise = f"run `fleetctl cancel {label}` and begin again with --fresh"
        raise Halt(FleetError("foreign_job", message, f"go on from that controller; or, if it is gone, {otherwise}"))

    async def all_have_looked(self, station: Station) -> None:
        """With `skip_existing`, a task's outputs may be on a host that has not looked yet."""
        self._looked.add(station.name)
        while self.setting.job.skip_existing and any(
            other.visit.state == "up" and other.name not in self._looked for other in self.stations.values()
        ):
            await asyncio.sleep(0.02)

    async def tell_of(self, visit: Visit) -> None:
        """Have a change in a host's health noted and notified, without waiting for that."""
        health = visit.snapshot and [card.fault for card in visit.snapshot.gpus or ()]
        if self.ledger and visit.state != "busy" and self._told.get(visit.host.name, self) != health:
            self._told[visit.host.name] = health
            history.note_health(self.run, visit)
            if "notify" not in self._tasks or self._tasks["notify"].done():
                self.spawn("notify", history.deliver_quietly(self.run))

    def marker(self) -> str:
        return fill(self.setting.job.markers or "", self.setting.job.constants)

    def columns_of(self, rows: Sequence[Row]) -> Columns:
        return distinct(rows, self.setting.job.listed_columns())

    def values_for(self, task: TaskEntry, host: str, host_columns: Columns) -> dict[str, Value]:
        job, columns = self.setting.job, host_columns
        if task.number == THEN and job.expect and job.expect.rows:
            columns = {
                column: list(dict.fromkeys(v for done in self.board.listed() for v in done.columns.get(column, ())))
                for column in job.listed_columns()
            }
        elif job.listed_columns() and not (job.expect and job.expect.rows):
            columns = self._columns = self._columns or self.columns_of([entry.values for entry in self.board.listed()])
        lists = {f"rows.{column}": tuple(found) for column, found in columns.items()}
        return {**self.setting.values(task, self.board.counts.total(), host), **lists}

    # The run.

    async def survey(self, everyone: bool) -> None:
        """The first look. Unless `everyone` must answer, a slow host joins when it does."""
        stations = list(self.stations.values())
        for station in stations:
            self.spawn(("survey", station.name), station.survey())
        deadline = math.inf
        while (pending := [s for s in stations if not s.surveyed.is_set()]) and time.monotonic() < deadline:
            self.run.progress(len(stations) - len(pending), len(stations))
            if not everyone and any(station.visit.state == "up" for station in stations):
                deadline = min(deadline, time.monotonic() + _STRAGGLER_S)
            await self._pause()

    async def _pause(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.changed.wait(), _TICK_S)
        self.changed.clear()
        for task in self._tasks.values():
            if task.done() and not task.cancelled():
                task.result()

    def _serve(self, station: Station) -> None:
        async def serve() -> None:
            await station.surveyed.wait()
            await station.serve()

        self.spawn(("serve", station.name), serve())

    async def work(self) -> None:
        """Until every task has ended, or nothing more can be done."""
        for station in self.stations.values():
            station.first_offers()
            self._serve(station)
        self.spawn("relist", self._relist())
        stuck_since, ticked = None, 0.0
        while True:
            if time.monotonic() - ticked >= _TICK_S:
                ticked = time.monotonic()
                await self._answer_requests()
                self._give_up_on_the_lost()
                self._report()
                patience_s = self._stuck()
                stuck_since = None if patience_s is None else stuck_since or ticked
                if patience_s is not None and stuck_since and ticked - stuck_since >= patience_s:
                    return
            if self.board.state() not in UNDER_WAY and self._nothing_to_hear():
                return
            await self._pause()

    def _nothing_to_hear(self) -> bool:
        """No host that answers has a task left, or outputs still to look for."""
        for station in self.stations.values():
            if station.visit.state == "up" and (not station.attached or station.attempts()):
                return False
            if self.cancelling and (not station.surveyed.is_set() or station.still_runs()):
                return False
        return True

    def _stuck(self) -> float | None:
        """None while something is going on. Otherwise, how long it is worth waiting for a silent host."""
        stations = self.stations.values()
        if not self._nothing_to_hear() or any(not s.surveyed.is_set() or s.visit.state == "busy" for s in stations):
            return None
        if self.cancelling:
            return 0
        silent = [attempt for _, attempt in self.board.open.values() if not attempt.given_up]
        if any(s.could_help() for s in stations) or (silent and self.setting.job.lost_after_s is not None):
            return None
        hoped_for = [s for s in stations if s.visit.snapshot is None and (s.was_up or self.board.on_host(s.name))]
        if not hoped_for:
            return 0
        return self.patience_s or 2 * max(station.visit.host.login.timeout_s for station in hoped_for)

    async def _answer_requests(self) -> None:
        requests = self.ledger.requests(self.entry) if self.ledger else {}
        for request in requests.values():
            self.cancelling = request.cancel
            try:
                if not request.cancel:
                    await self._take_the_job_as_it_stands()
                    self.board.requeue(self.board.to_retry(request))
                self.entry.refusal = None
            except FleetError as error:
                self.entry.refusal = error.problem()
        if self.cancelling:
            self.board.cancel_waiting()
        if requests or self.cancelling:
            self.save(answered=max(requests, default=0))
        if requests:
            self.wake_all()

    async def load(self, setting: Setting) -> None:
        """Read a job's files and secrets. What would fail on every host alike is raised before anything starts."""
        self.run.read_files(setting.job)
        if problem := self.run.blocked.get(setting.job.name):
            raise FleetError(problem.code, problem.message, problem.fix)
        self.run.secrets.forget_missing()
        self.secrets = await self.run.secrets.get(setting.job.secrets)
        self.setting, self.board.retries = setting, setting.job.retries

    async def _take_the_job_as_it_stands(self) -> None:
        engine = self.run.engine
        engine.inventory = inventories.load(engine.inventory.path)
        setting = Setting(engine.inventory, self.entry.name, self.entry.params, self.entry.label)
        setting.check_values(self.board.listed())
        await self.load(setting)
        self.entry.command = setting.job.command
        for station in self.stations.values():
            station.blocked, station.failures = None, 0
            station.visit.prepared.clear()

    def _give_up_on_the_lost(self) -> None:
        listing, after_s, now = self.run.listing, self.setting.job.lost_after_s, time.time()
        listed = {host.instance for host in (*listing.hosts, *listing.excluded)}
        for key, (_, attempt) in list(self.board.open.items()):
            station = self.stations.get(attempt.host)
            if station is None or station.visit.host.instance != attempt.instance:
                self.board.silence(attempt.host, now, key)
            if attempt.silent_since is None or attempt.given_up:
                continue
            gone = attempt.instance is not None and attempt.instance not in listed and not listing.problems
            if gone:
                self.board.vanished(key, started=True)
            elif after_s is not None and now - attempt.silent_since >= after_s:
                self.board.give_up(key)
        self.save()

    async def _relist(self) -> None:
        """Rentals come and go while a job runs."""
        while self.run.inventory.sources:
            silent = any(attempt.silent_since for _, attempt in self.board.open.values())
            await asyncio.sleep(RELIST_S / 6 if silent or not self.run.listing.hosts else RELIST_S / 3)
            if not silent and time.monotonic() - self.run.listed_at < RELIST_S:
                continue
            await self.run.relist()
            current = {host.name: host for host in self.run.listing.hosts if not host.skipped}
            for name in self.run.listing.clashes:
                del current[name]
            for name, station in list(self.stations.items()):
                if current.get(name) != station.visit.host and (name in current or not self.run.listing.problems):
                    self._tasks.pop(("serve", name)).cancel()
                    del self.stations[name]
                    self.run.leave(station.visit)
            for name in current.keys() - self.stations.keys():
                if added := self._add_station(Visit(current[name])):
                    self.spawn(("survey", name), added.survey())
                    self._serve(added)

    def waiting_for(self) -> list[str]:
        lines = []
        for station in self.stations.values():
            others = {index: why for index, why in station.obstacles.items() if not isinstance(why, RunsThisJob)}
            for line in describe_obstacles(others):
                lines.append(f"{station.name} {line}" if line.startswith("GPU") else f"{station.name}: {line}")
            if station.visit.snapshot is None and station.visit.reason:
                lines.append(f"{station.name}: {station.visit.reason}")
        return lines

    def _report(self) -> None:
        hopeful = any(station.visit.snapshot is None or station.could_help() for station in self.stations.values())
        counts, waiting_for = self.board.counts, self.waiting_for()[:20] if hopeful else []
        if self.ledger and len(waiting_for) != len(self.entry.waiting_for):
            self.entry.waiting_for = waiting_for
            self.ledger.save(self.entry, [])
        remaining_s = None
        if self.durations_s and counts["running"]:
            mean_s = sum(self.durations_s) / len(self.durations_s)
            remaining_s = mean_s * (counts["waiting"] / counts["running"] + 0.5)
        if self.on_status:
            then = self.board.then
            self.on_status(Status(self.setting.label, +counts, then.state if then else None, remaining_s, waiting_for))
