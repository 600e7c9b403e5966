"""`logs`: the logs of workers and tasks on many hosts, as one stream."""

import asyncio
import collections
import contextlib
import re
from collections.abc import AsyncGenerator

from msgspec.structs import replace

from fleetctl.agent.logfile import NOTE
from fleetctl.agent.messages import Logs
from fleetctl.commands.jobs import list_jobs
from fleetctl.commands.selector_hints import selector_hints
from fleetctl.errors import UsageError
from fleetctl.jobs.resolved import part_name
from fleetctl.jobs.task_logs import CONTROLLER, TaskLogs, find_logs, read_here
from fleetctl.plan.names import name_order
from fleetctl.remote.client import AgentClient
from fleetctl.report import LogLine, Problem
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session, open_session
from fleetctl.session.visit import Visit
from fleetctl.text import plain
from fleetctl.transport.frames import garbled


async def logs(
    controller: Controller, selection: Selection, lines: int, follow: bool, grep: str | None, failed: bool = False
) -> AsyncGenerator[LogLine | Problem]:
    _check_pattern(grep)
    if failed:
        task_logs, without_logs = await _failed_tasks(controller, selection)
        for item in without_logs:
            yield item
        if not task_logs:
            return
        selectors: list[str] = []
    else:
        task_logs, selectors = find_logs(controller.inventory.path, selection.included)
    others = bool(selectors) or not task_logs
    selectors += (f"!{selector}" for selector in selection.excluded)
    selection = Selection(selectors, selection.pools, selection.models)
    with selector_hints(controller.inventory, selection, "{selector} has not started yet", "see `fleetctl jobs {job}`"):
        async with open_session(controller, selection, only_reads=True) as session:
            task_logs = _without_excluded(session, task_logs)
            async with contextlib.aclosing(_stream(session, lines, follow, grep, task_logs, others)) as stream:
                async for item in stream:
                    yield item


async def _failed_tasks(controller: Controller, selection: Selection) -> tuple[TaskLogs, list[LogLine | Problem]]:
    """The logs of these jobs' failed tasks, and what there is to say of the tasks whose logs cannot be read.

    Like `jobs`, it asks the hosts about the tasks that have ended with no controller.
    """
    if not selection.included or selection.pools or selection.models:
        raise UsageError("usage", "--failed takes the names of jobs, and no pool or GPU", "see `fleetctl jobs`")
    found, rest = collections.defaultdict[str, dict[str, str]](dict), list[LogLine | Problem]()
    for name in dict.fromkeys(selection.included):
        report = await list_jobs(controller, name, {})
        if not report.jobs:
            raise UsageError("no_match", f"the job {name} has not been run from here", "see `fleetctl jobs`")
        stored, _ = find_logs(controller.inventory.path, [job.name for job in report.jobs])
        for task in (task for job in report.jobs for task in job.tasks if task.state in ("failed", "incomplete")):
            host = task.host or CONTROLLER
            if task.parts:
                for part in (
                    part for part in task.parts if part.state in ("failed", "incomplete") or part.host == host
                ):
                    log_name = part_name(task.name, part.rank)
                    found[part.host][log_name] = stored[part.host].get(log_name, "")
            elif task.started_at is None and task.name not in stored[host]:
                rest.append(LogLine(host, task.name, plain(f"{NOTE}] it never started: {task.reason}")))
            else:
                found[host][task.name] = stored[host].get(task.name, "")
        rest += [problem for problem in report.errors if problem.host not in found]
    return found, rest


def _without_excluded(session: Session, task_logs: TaskLogs) -> TaskLogs:
    selection = session.selection
    tasks = {name: re.sub(r"\.rank[0-9]+$", "", name) for paths in task_logs.values() for name in paths}
    selection.note_names([*tasks, *tasks.values()])
    spared = {name for name, task in tasks.items() if selection.spares(name) or selection.spares(task)}
    excluded = {host.name for host in session.listing.hosts if selection.excludes(host)}
    return {
        host: kept
        for host, paths in task_logs.items()
        if host not in excluded and (kept := {name: path for name, path in paths.items() if name not in spared})
    }


def _check_pattern(grep: str | None) -> None:
    try:
        re.compile(grep or "")
    except re.error as error:
        raise UsageError("usage", f"{grep!r} is not a regular expression: {error}", "correct it") from None


def _out_of_reach(session: Session, name: str) -> Problem:
    why, fix = "is no longer listed", "see `fleetctl hosts`"
    if any(host.name == name for host in session.listing.hosts):
        why = "is listed, but cannot be used now"
    elif session.listing.problems:
        why, fix = "could not be looked up, because a listing failed", "try again when the listing works"
    return Problem("no_log", f"the host of that task {why}", name, fix)


async def _stream(
    session: Session, lines: int, follow: bool, grep: str | None, task_logs: TaskLogs, others: bool
) -> AsyncGenerator[LogLine | Problem]:
    """Read `task_logs`, and with `others` also the logs of what the session has selected."""
    on_this_machine = task_logs.pop(CONTROLLER, {})
    chosen = {visit.host.name for visit in session.visits} if others else set()
    session.visits = [visit for visit in session.visits if visit.host.name in chosen]
    session.visits += [
        Visit(host) for host in session.listing.hosts if host.name in task_logs.keys() - chosen and not host.skipped
    ]
    for name in task_logs.keys() - {visit.host.name for visit in session.visits}:
        session.problems.append(_out_of_reach(session, name))
    # The queue is bounded, so that a slow reader slows the hosts instead of filling our memory.
    queue: asyncio.Queue[list[LogLine] | list[Problem] | None] = asyncio.Queue(16)
    found = len(on_this_machine)

    async def read(visit: Visit, agent: AgentClient) -> None:
        nonlocal found
        snapshot = await agent.observe(gpus=bool(session.selection.models))
        host, paths = visit.host.name, task_logs.get(visit.host.name, {})
        recorded = {task.name for task in snapshot.tasks}
        for name in [name for name, path in paths.items() if not path and name not in recorded]:
            del paths[name]
            await queue.put([Problem("no_log", "the host no longer has its record", host, "try again", name)])
        live = [*session.selection.workers(visit.host, snapshot), *session.selection.tasks(visit.host, snapshot)]
        names = sorted({*paths, *(worker.name for worker in live if host in chosen)}, key=name_order)
        found += len(names)
        request = Logs(names=names, paths=paths, lines=lines, pattern=grep, follow=follow)
        allowed = (lines + 1) * len(names)
        async for batch in agent.logs(request):
            allowed -= len(batch.lines or ()) or 1
            if batch.worker not in names or (allowed < 0 and not follow):
                raise garbled("is more than the logs that were asked for")
            if batch.problem:
                await queue.put([replace(batch.problem, host=host, worker=batch.worker)])
                continue
            if batch.lines is not None:
                await queue.put([LogLine(host, batch.worker, text) for text in batch.lines])
                continue
            message = "an adopted worker's log can be read only while it runs, and only if its output is a file"
            fix = f"have fleetctl run it and keep its log: `fleetctl restart {batch.worker}`"
            await queue.put([Problem("no_log", message, host, fix, batch.worker)])

    async def one(visit: Visit) -> None:
        await fanout.on_host(session, visit, read)
        if visit.host.skipped and session.selection.included and visit.host.name not in usable:
            visit.add_problem(Problem("skipped", visit.host.skipped, fix="see `fleetctl hosts`"))
        await queue.put(visit.problems)

    async def one_here(name: str, path: str) -> None:
        async for batch in read_here(name, path, lines, follow, grep):
            await queue.put(batch)

    usable = {visit.host.name for visit in session.visits if not visit.host.skipped}
    if any(re.search(r"[*?\[:]", selector) for selector in session.selection.included):
        session.visits = [visit for visit in session.visits if not visit.host.skipped]
    for problem in session.problems:
        yield problem
    told = len(session.problems)

    async def read_all() -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for visit in session.visits:
                    group.create_task(one(visit))
                for name, path in on_this_machine.items():
                    group.create_task(one_here(name, path))
        finally:
            if not readers.cancelling():
                await queue.put(None)

    readers = asyncio.create_task(read_all())
    try:
        while (batch := await queue.get()) is not None:
            for item in batch:
                yield item
        await readers
    finally:
        readers.cancel()
        await asyncio.wait([readers])
    failed = any(visit.problems for visit in session.visits)
    if not failed:
        fanout.check_selectors(session)
    for problem in session.problems[told:]:
        yield problem
    if not found and not failed and not session.problems:
        yield Problem("no_log", "there are no workers there", fix="start some with `fleetctl top-up`")
