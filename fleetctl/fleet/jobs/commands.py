"""run, retry, cancel and jobs. A job has one controller at a time, under a lock on this machine."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from msgspec import Struct

from fleetctl import files
from fleetctl.errors import FleetError, UsageError
from fleetctl.fleet import history
from fleetctl.fleet.engine import Engine, Visit
from fleetctl.fleet.jobs import reporting
from fleetctl.fleet.jobs.board import Board
from fleetctl.fleet.jobs.runner import Halt, Runner, Status
from fleetctl.fleet.jobs.setting import Setting, job_named
from fleetctl.fleet.selection import Selection
from fleetctl.inventory.job import Job
from fleetctl.ledger import THEN, JobEntry, Ledger, Request
from fleetctl.plan import placement, tasks
from fleetctl.report import JobsReport, Problem
from fleetctl.text import count, some
from fleetctl.transport.agent import Agent

_GROUPING = "Grouped cards help only a program that spreads its memory over all the cards that it is given."
_LOCK_WAIT_S = 1.0


class Hooks(Struct):
    """For the command line."""

    on_status: Callable[[Status], None] | None = None
    on_begun: Callable[[str], None] | None = None
    """Called once the job is checked and in the journal."""
    patience_s: float | None = None


def _lock(engine: Engine, label: str) -> contextlib.AbstractContextManager[bool]:
    return files.held("job", engine.inventory.path, label)


@contextlib.asynccontextmanager
async def _control(engine: Engine, label: str, until: Callable[[float], bool]) -> AsyncIterator[bool]:
    """Yields True once the job is ours, or False if `until` says so first. It is given the seconds waited."""
    for turn in range(1 << 60):
        with _lock(engine, label) as ours:
            if ours or until(turn * 0.05):
                yield ours
                return
        await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def _runner(
    engine: Engine, setting: Setting, entry: JobEntry, board: Board, dry_run: bool
) -> AsyncIterator[Runner]:
    async with engine.begin(Selection(), dry_run) as run:
        runner = Runner(run, setting, entry, board, None)
        try:
            yield runner
        except Halt as halt:
            raise halt.args[0] from None
        finally:
            await runner.close()


def _new_entry(setting: Setting) -> JobEntry:
    job = setting.job
    return JobEntry(
        owner=os.urandom(8).hex(),
        name=job.name,
        label=setting.label,
        params=setting.params,
        command=job.command,
        split=job.split,
        shards=job.shards,
    )


def _check_unchanged(entry: JobEntry, job: Job, command: bool) -> None:
    again = f"begin it again with `fleetctl run {entry.label} --fresh`"
    if job.split != entry.split or (job.shards != entry.shards and (job.shards or not job.split)):
        raise UsageError("job_changed", f"the split of {entry.label} has changed since it began", again)
    if command and job.command != entry.command:
        fix = f"{again}, or run only what failed with `fleetctl retry {entry.label}`"
        raise UsageError("job_changed", f"the command of {entry.label} has changed since it began", fix)


def _usable_places(runner: Runner) -> int:
    stations = [station for station in runner.stations.values() if station.visit.snapshot]
    found = (
        placement.if_empty(runner.setting.job, s.visit.host, s.visit.snapshot, 1000)
        for s in stations
        if s.visit.snapshot
    )
    return sum(len(places.free) for places in found)


def _result(
    runner: Runner,
    problems: Sequence[Problem] = (),
    planned: reporting.Planned | None = None,
    notes: tuple[str, ...] = (),
) -> JobsReport:
    errors = (*runner.run.problems, *reporting.host_problems(runner), *problems)
    job = reporting.job_report(runner.entry, runner.board, False, planned)
    return JobsReport(ok=not errors, dry_run=runner.run.dry_run, errors=errors, jobs=(job,), notes=notes)


async def _peek(runner: Runner, outputs: bool) -> None:
    """Bring the board up to date with the hosts, changing nothing there."""

    async def look(visit: Visit, agent: Agent) -> None:
        station = runner.stations[visit.host.name]
        snapshot = await station.observe(agent)
        for seen in (seen for seen in snapshot.tasks if seen.key in runner.board.open):
            runner.board.heard(seen.key or "", visit.host, seen.log_path)
        await station.collect(agent, snapshot, forget=False)
        if outputs:
            await station.look_for_outputs(agent)

    await asyncio.gather(*(runner.run.on(station.visit, look) for station in runner.stations.values()))
    for host in {attempt.host for _, attempt in runner.board.open.values()}:
        if host not in runner.stations or runner.stations[host].visit.snapshot is None:
            runner.board.silence(host, time.time())


async def _dry_run(runner: Runner) -> JobsReport:
    await _peek(runner, outputs=True)
    job, board, offers = runner.setting.job, runner.board, []
    for station in runner.stations.values():
        if snapshot := station.visit.snapshot:
            found = placement.places(job, runner.setting.label, station.visit.host, snapshot, runner.vram, 1000)
            station.obstacles = found.obstacles
            offers += [(station.name, place) for place in found.free]
    offers.sort(key=lambda offer: (offer[1].load, offer[0]))
    waiting = [task.number for task in board.listed() if task.state == "waiting"]
    runner.entry.waiting_for = runner.waiting_for()
    hopeless = [reporting.nowhere_to_run(runner)] if waiting and not _usable_places(runner) else []
    notes = (_GROUPING,) if job.group_gpus else ()
    return _result(runner, hopeless, planned=dict(zip(waiting, offers, strict=False)), notes=notes)


async def _carry_out(runner: Runner, ledger: Ledger, hooks: Hooks, replacing: JobEntry | None = None) -> JobsReport:
    board, entry, label = runner.board, runner.entry, runner.setting.label
    if not runner.cancelling:
        entry.announced = None if board.state() in ("waiting", "running") else entry.announced
    ledger.save(entry, board.take_changes(), replacing)
    runner.ledger, runner.on_status, runner.patience_s = ledger, hooks.on_status, hooks.patience_s
    if hooks.on_begun:
        hooks.on_begun(label)
    await runner.work()
    await runner.finish()
    state, problems = board.state(), reporting.failures(label, board)
    if (board.counts["waiting"] or board.then_is_due) and not runner.cancelling:
        problems.append(reporting.nowhere_to_run(runner))
    elif state == "cancelled":
        problems.append(Problem("cancelled", f"the job {label} was cancelled", fix="`fleetctl run` resumes it"))
    if entry.announced != state:
        done = f"{board.counts['done']:,} of {count(board.counts.total(), 'task')} done"
        await history.job_ended(runner.run, state, f"the job {label} has ended, {state}: {done}")
    entry.announced, entry.waiting_for = state, []
    ledger.save(entry, [])
    return _result(runner, problems)


async def _get_ready(runner: Runner) -> None:
    for station in runner.stations.values():
        if station.visit.snapshot:
            runner.refuse_if_foreign(station.visit.host, station.visit.snapshot)
    state = runner.board.state()
    if state in ("waiting", "running", "lost") or (runner.board.then and state != "done"):
        await runner.load(runner.setting)


async def run_job(
    engine: Engine, name: str, params: Mapping[str, str], fresh: bool, dry_run: bool, hooks: Hooks
) -> JobsReport:
    with contextlib.closing(Ledger(engine.inventory.path)) as ledger:
        # A job with parameters can be resumed by the name that `jobs` shows.
        known = next((e for e in ledger.jobs() if e.label == name != e.name and not params), None)
        setting = Setting(engine.inventory, *((known.name, known.params) if known else (name, params)))
        job, rows = setting.job, setting.rows()
        tasks.check_count(job, len(rows) * (job.shards or 1))
        async with _control(engine, setting.label, lambda waited_s: dry_run or waited_s >= _LOCK_WAIT_S) as ours:
            if not ours and not dry_run:
                fix = (
                    f"follow it with `fleetctl jobs {setting.label}`, or end it with `fleetctl cancel {setting.label}`"
                )
                raise FleetError(
                    "job_running", f"the job {setting.label} has a controller on this machine already", fix
                )
            old = next((entry for entry in ledger.jobs() if entry.label == setting.label), None)
            entry = old if old and not fresh else _new_entry(setting)
            if entry is old:
                _check_unchanged(entry, job, command=True)
                if entry.params != setting.params:
                    raise UsageError(
                        "job_changed", f"a default of {name}'s `params` has changed since it began", "add --fresh"
                    )
            board = Board(ledger.tasks(entry), job.retries)
            unsized = job.split is not None and entry.shards is None
            if not unsized:
                _fill_board(board, setting, entry, rows)
            async with _runner(engine, setting, entry, board, dry_run) as runner:
                runner.fresh = fresh
                await runner.survey(everyone=unsized or dry_run or job.skip_existing)
                if unsized:
                    if not (usable := _usable_places(runner)):
                        return _result(runner, [reporting.nowhere_to_run(runner)])
                    entry.shards = min(usable, job.split or 1)
                    _fill_board(board, setting, entry, rows)
                await _get_ready(runner)
                if dry_run:
                    return await _dry_run(runner)
                # A cancel that no controller took up was meant for the run before this one.
                ledger.drop_requests(entry)
                return await _carry_out(runner, ledger, hooks, old if fresh else None)


def _fill_board(board: Board, setting: Setting, entry: JobEntry, rows: list[dict[str, str]]) -> None:
    job = setting.job
    board.update_rows(tasks.with_shards(job, rows, entry.shards), has_then=job.then is not None)
    board.requeue([task for task in board.tasks.values() if task.state == "cancelled"])
    setting.check_outputs_differ(board.listed())
    entry.outputs_each = len(job.expect.templates) if job.expect and not job.expect.rows else None


def _matching(engine: Engine, ledger: Ledger, name: str, params: Mapping[str, str]) -> list[JobEntry]:
    entries = [e for e in ledger.jobs() if name in (e.label, e.name) and params.items() <= e.params.items()]
    if not entries:
        job_named(engine.inventory, name)
    return entries


def _one(engine: Engine, ledger: Ledger, name: str, params: Mapping[str, str]) -> JobEntry | None:
    entries = _matching(engine, ledger, name, params)
    exact = [entry for entry in entries if entry.label == name and not params]
    if len(exact or entries) > 1:
        raise UsageError(
            "usage", f"{name} has run with several parameters", f"name one: {some([e.label for e in entries])}"
        )
    return next(iter(exact or entries), None)


def _numbers(entry: JobEntry, board: Board, names: Sequence[str]) -> tuple[int, ...]:
    numbers = []
    for name in names:
        short = name.removeprefix(f"{entry.label}.")
        number = THEN if short == "then" else int(short) if short.isascii() and short.isdigit() else None
        if number is None or number not in board.tasks or board.tasks[number].dropped:
            raise UsageError("no_match", f"{entry.label} has no task {name}", f"see `fleetctl jobs {entry.label}`")
        numbers.append(number)
    return tuple(numbers)


async def retry(
    engine: Engine, name: str, params: Mapping[str, str], names: Sequence[str], lost: bool, dry_run: bool, hooks: Hooks
) -> JobsReport:
    with contextlib.closing(Ledger(engine.inventory.path)) as ledger:
        entry = _one(engine, ledger, name, params)
        if entry is None:
            raise UsageError("no_match", f"the job {name} has not been run from here", f"run `fleetctl run {name}`")
        setting = Setting(engine.inventory, entry.name, entry.params, entry.label)
        _check_unchanged(entry, setting.job, command=False)
        request = Request(numbers=_numbers(entry, Board(ledger.tasks(entry)), names), lost=lost)
        with _lock(engine, entry.label) as free:
            handed = not free and not dry_run
        if handed:
            ledger.ask(entry, request)
        async with _control(engine, entry.label, lambda _: dry_run or (handed and not ledger.requests(entry))) as ours:
            board = Board(ledger.tasks(entry), setting.job.retries)
            if not ours and not dry_run:
                if refusal := next(other.refusal for other in ledger.jobs() if other.label == entry.label):
                    raise FleetError(refusal.code, f"the job's controller says: {refusal.message}", refusal.fix)
                note = "The job's controller has taken this up."
                return JobsReport(ok=True, jobs=(reporting.job_report(entry, board, True),), notes=(note,))
            setting.check_values(board.listed())
            async with _runner(engine, setting, entry, board, dry_run) as runner:
                # What failed or fell silent while no controller ran is meant too.
                await _peek(runner, outputs=False)
                board.requeue(board.to_retry(request))
                entry.command = setting.job.command
                await runner.survey(everyone=False)
                await _get_ready(runner)
                if dry_run:
                    return await _dry_run(runner)
                ledger.drop_requests(entry)
                return await _carry_out(runner, ledger, hooks)


async def cancel(engine: Engine, name: str, params: Mapping[str, str], dry_run: bool) -> JobsReport:
    with contextlib.closing(Ledger(engine.inventory.path)) as ledger:
        entry = _one(engine, ledger, name, params)
        if entry and not dry_run:
            ledger.ask(entry, Request(cancel=True))
        setting = Setting.for_ending(engine.inventory, entry) if entry else Setting(engine.inventory, name, params)
        # A controller that runs does the cancelling, and ends. Then we make sure.
        async with _control(engine, setting.label, lambda _: dry_run):
            known = next((other for other in ledger.jobs() if other.label == setting.label), None)
            entry = known or _new_entry(setting)
            async with _runner(engine, setting, entry, Board(ledger.tasks(entry)), dry_run) as runner:
                runner.cancelling = True
                await runner.survey(everyone=False)
                if dry_run:
                    await _peek(runner, outputs=False)
                    live = sum(len(station.still_runs()) for station in runner.stations.values())
                    return _result(runner, notes=(f"Dry run: would stop {count(live, 'task')}.",))
                runner.ledger = ledger if known else None
                await runner.work()
                await runner.finish()
                lost = [
                    problem for problem in reporting.failures(entry.label, runner.board) if problem.code == "task_lost"
                ]
                fix = f"run `fleetctl cancel {entry.label}` again once the host is back"
                report = _result(runner, [Problem(p.code, p.message, p.host, fix, p.worker) for p in lost])
                return (
                    report
                    if known
                    else JobsReport(ok=report.ok, errors=report.errors, notes=("Its tasks are stopped.",))
                )


async def status(engine: Engine, name: str | None, params: Mapping[str, str]) -> JobsReport:
    with contextlib.closing(Ledger(engine.inventory.path)) as ledger:
        entries = _matching(engine, ledger, name, params) if name else ledger.jobs()
        boards = [Board(ledger.tasks(entry)) for entry in entries]
    jobs, errors = [], list[Problem]()
    for entry, board in zip(entries, boards, strict=True):
        with _lock(engine, entry.label) as free:
            pass
        if free and board.open:
            # No controller keeps the journal up to date, so the hosts are asked.
            setting = Setting.for_ending(engine.inventory, entry)
            board.retries, entry.waiting_for = setting.job.retries, []
            async with _runner(engine, setting, entry, board, dry_run=True) as runner:
                runner.stations = {host: station for host, station in runner.stations.items() if board.on_host(host)}
                await _peek(runner, outputs=False)
                errors += [problem for station in runner.stations.values() for problem in station.visit.problems]
        jobs.append(reporting.job_report(entry, board, not free))
    return JobsReport(ok=not errors, errors=tuple(dict.fromkeys(errors)), jobs=tuple(jobs))
