"""run, retry, cancel and jobs. A job has one controller at a time, under a lock on this machine."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from fleetctl import files
from fleetctl.errors import FleetError, UsageError
from fleetctl.fleet.engine import Engine
from fleetctl.fleet.jobs import ending, entries, looking, reporting
from fleetctl.fleet.jobs.board import UNDER_WAY, Board
from fleetctl.fleet.jobs.runner import Halt, Runner, Status
from fleetctl.fleet.jobs.setting import Setting
from fleetctl.fleet.selection import Selection
from fleetctl.inventory.rows import Row
from fleetctl.ledger import JobEntry, Ledger, Request
from fleetctl.plan import tasks
from fleetctl.report import JobsReport, Problem
from fleetctl.text import count

_LOCK_WAIT_S = 1.0


class Hooks(Struct):
    """For the command line."""

    on_status: Callable[[Status], None] | None = None
    on_begun: Callable[[str], None] | None = None
    """Called once the job is checked and in the journal."""
    patience_s: float | None = None


def _has_controller(engine: Engine, label: str) -> bool:
    with files.held("job", engine.inventory.path, label) as free:
        return not free


class _Command(contextlib.AsyncExitStack):
    """What one command holds until it ends: the ledger, the job's lock and the runner."""

    def __init__(self, engine: Engine, dry_run: bool) -> None:
        super().__init__()
        self.engine = engine
        self.dry_run = dry_run
        self.ledger = self.enter_context(contextlib.closing(Ledger(engine.inventory.path)))

    async def take_control(self, label: str, give_up: Callable[[], bool]) -> bool:
        """Wait for the job's lock, and say whether we may go on. A dry run needs none."""
        while not self.dry_run:
            with contextlib.ExitStack() as attempt:
                if attempt.enter_context(files.held("job", self.engine.inventory.path, label)):
                    self.enter_context(attempt.pop_all())
                    break
            if give_up():
                return False
            await asyncio.sleep(0.05)
        return True

    async def runner(self, setting: Setting, entry: JobEntry, board: Board) -> Runner:
        return await self.enter_async_context(_running(self.engine, setting, entry, board, self.dry_run))

    async def carry_out(self, runner: Runner, hooks: Hooks, replacing: JobEntry | None = None) -> JobsReport:
        board, entry = runner.board, runner.entry
        for station in runner.stations.values():
            if station.visit.snapshot:
                runner.refuse_if_foreign(station.visit.host, station.visit.snapshot)
        if board.state() in UNDER_WAY or (board.then and board.state() != "done"):
            await runner.load(runner.setting)
        if self.dry_run:
            return await looking.dry_run(runner)
        # A request that no controller took up was meant for the run before this one.
        self.ledger.drop_requests(entry)
        if board.state() in ("waiting", "running"):
            entry.announced = None
        self.ledger.save(entry, board.take_changes(), replacing)
        runner.ledger, runner.on_status, runner.patience_s = self.ledger, hooks.on_status, hooks.patience_s
        if hooks.on_begun:
            hooks.on_begun(entry.label)
        await runner.work()
        await ending.leave_hosts(runner)
        return await ending.announce(runner, self.ledger)


@contextlib.asynccontextmanager
async def _running(
    engine: Engine, setting: Setting, entry: JobEntry, board: Board, dry_run: bool
) -> AsyncIterator[Runner]:
    async with engine.begin(Selection(), dry_run) as run:
        runner = Runner(run, setting, entry, board)
        try:
            yield runner
        except Halt as halt:
            raise halt.args[0] from None
        finally:
            await runner.close()


def _fill_board(board: Board, setting: Setting, entry: JobEntry, rows: list[Row]) -> None:
    job = setting.job
    board.update_rows(tasks.with_shards(job, rows, entry.shards), has_then=job.then is not None)
    board.requeue([task for task in board.tasks.values() if task.state == "cancelled"])
    setting.check_outputs_differ(board.listed())
    entry.outputs_each = len(job.expect.templates) if job.expect and not job.expect.rows else None


async def run_job(
    engine: Engine, name: str, params: Mapping[str, str], fresh: bool, dry_run: bool, hooks: Hooks
) -> JobsReport:
    async with _Command(engine, dry_run) as command:
        # A job with parameters can be resumed by the name that `jobs` shows.
        known = entries.labelled(command.ledger, name)
        if known and known.name != name and not params:
            name, params = known.name, known.params
        setting = Setting(engine.inventory, name, params)
        job, label, rows = setting.job, setting.label, setting.rows()
        tasks.check_count(job, len(rows) * (job.shards or 1))
        deadline = time.monotonic() + _LOCK_WAIT_S
        if not await command.take_control(label, give_up=lambda: time.monotonic() >= deadline):
            fix = f"follow it with `fleetctl jobs {label}`, or end it with `fleetctl cancel {label}`"
            raise FleetError("job_running", f"the job {label} has a controller on this machine already", fix)

        old = entries.labelled(command.ledger, label)
        entry = old if old and not fresh else entries.new(setting)
        entries.check_resumable(entry, setting)
        board = Board(command.ledger.tasks(entry), job.retries)
        unsized = job.split is not None and entry.shards is None
        if not unsized:
            _fill_board(board, setting, entry, rows)
        runner = await command.runner(setting, entry, board)
        runner.fresh = fresh
        await runner.survey(everyone=unsized or dry_run or job.skip_existing)
        if unsized:
            if not (usable := looking.usable_places(runner)):
                return reporting.result(runner, [reporting.nowhere_to_run(runner)])
            entry.shards = min(usable, job.split or 1)
            _fill_board(board, setting, entry, rows)
        return await command.carry_out(runner, hooks, old if fresh else None)


async def retry(
    engine: Engine, name: str, params: Mapping[str, str], names: Sequence[str], lost: bool, dry_run: bool, hooks: Hooks
) -> JobsReport:
    async with _Command(engine, dry_run) as command:
        ledger = command.ledger
        asked = entries.one(engine.inventory, ledger, name, params)
        if asked is None:
            raise UsageError("no_match", f"the job {name} has not been run from here", f"run `fleetctl run {name}`")
        setting = Setting(engine.inventory, asked.name, asked.params, asked.label)
        entries.check_split(asked, setting.job)
        request = Request(numbers=entries.task_numbers(asked, Board(ledger.tasks(asked)), names), lost=lost)
        ours = await command.take_control(asked.label, give_up=lambda: True)
        if not ours:
            ledger.ask(asked, request)
            ours = await command.take_control(asked.label, give_up=lambda: not ledger.requests(asked))

        # Its controller may have changed the entry while we waited.
        entry = entries.labelled(ledger, asked.label) or asked
        board = Board(ledger.tasks(entry), setting.job.retries)
        if not ours:
            if refusal := entry.refusal:
                raise FleetError(refusal.code, f"the job's controller says: {refusal.message}", refusal.fix)
            note = "The job's controller has taken this up."
            return JobsReport(ok=True, jobs=(reporting.job_report(entry, board, True),), notes=(note,))
        setting.check_values(board.listed())
        runner = await command.runner(setting, entry, board)
        # What failed or fell silent while no controller ran is meant too.
        await looking.catch_up(runner)
        board.requeue(board.to_retry(request))
        entry.command = setting.job.command
        return await command.carry_out(runner, hooks)


async def cancel(engine: Engine, name: str, params: Mapping[str, str], dry_run: bool) -> JobsReport:
    async with _Command(engine, dry_run) as command:
        ledger = command.ledger
        asked = entries.one(engine.inventory, ledger, name, params)
        if asked and not dry_run:
            ledger.ask(asked, Request(cancel=True))
        setting = Setting.for_ending(engine.inventory, asked) if asked else Setting(engine.inventory, name, params)
        # A controller that runs does the cancelling, and ends. Then we make sure.
        await command.take_control(setting.label, give_up=lambda: False)

        known = entries.labelled(ledger, setting.label)
        entry = known or entries.new(setting)
        runner = await command.runner(setting, entry, Board(ledger.tasks(entry)))
        runner.cancelling = True
        if dry_run:
            await looking.catch_up(runner)
            live = sum(len(station.still_runs()) for station in runner.stations.values())
            return reporting.result(runner, notes=(f"Dry run: would stop {count(live, 'task')}.",))
        await runner.survey(everyone=False)
        runner.ledger = ledger if known else None
        await runner.work()
        await ending.leave_hosts(runner)
        fix = f"run `fleetctl cancel {entry.label}` again once the host is back"
        failures = reporting.failures(entry.label, runner.board)
        report = reporting.result(runner, [replace(lost, fix=fix) for lost in failures if lost.code == "task_lost"])
        return report if known else JobsReport(ok=report.ok, errors=report.errors, notes=("Its tasks are stopped.",))


async def status(engine: Engine, name: str | None, params: Mapping[str, str]) -> JobsReport:
    with contextlib.closing(Ledger(engine.inventory.path)) as ledger:
        chosen = entries.matching(engine.inventory, ledger, name, params) if name else ledger.jobs()
        boards = [Board(ledger.tasks(entry)) for entry in chosen]
    jobs, errors = [], list[Problem]()
    for entry, board in zip(chosen, boards, strict=True):
        controlled = _has_controller(engine, entry.label)
        if board.open and not controlled:
            # No controller keeps the journal up to date, so the hosts are asked.
            setting = Setting.for_ending(engine.inventory, entry)
            board.retries, entry.waiting_for = setting.job.retries, []
            async with _running(engine, setting, entry, board, dry_run=True) as runner:
                runner.stations = {host: station for host, station in runner.stations.items() if board.on_host(host)}
                await looking.catch_up(runner)
                errors += [problem for station in runner.stations.values() for problem in station.visit.problems]
        jobs.append(reporting.job_report(entry, board, controlled))
    return JobsReport(ok=not errors, errors=tuple(dict.fromkeys(errors)), jobs=tuple(jobs))
