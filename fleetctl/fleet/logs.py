"""Workers' logs from many hosts, as one stream."""

import asyncio
import re
from collections.abc import AsyncGenerator

from msgspec import Struct

from fleetctl.errors import UsageError
from fleetctl.fleet.engine import Pass, Visit
from fleetctl.fleet.jobs.task_logs import Known
from fleetctl.plan.names import name_order
from fleetctl.report import LogLine, Problem
from fleetctl.transport.channel import Channel
from fleetctl.transport.frames import garbled


class _Lines(Struct, frozen=True):
    worker: str
    lines: tuple[str, ...] | None


def check_pattern(grep: str | None) -> None:
    try:
        re.compile(grep or "")
    except re.error as error:
        raise UsageError("usage", f"{grep!r} is not a regular expression: {error}", "correct it") from None


async def stream(
    run: Pass, lines: int, follow: bool, grep: str | None, known: Known, others: bool
) -> AsyncGenerator[LogLine | Problem]:
    """`known` are logs of tasks, found in the journal. With `others`, the pass's own selection is meant too."""
    chosen = {visit.host.name for visit in run.visits} if others else set()
    run.visits = [visit for visit in run.visits if visit.host.name in chosen]
    run.visits += [Visit(host) for host in run.listing.hosts if host.name in known.keys() - chosen and not host.skipped]
    for name in known.keys() - {visit.host.name for visit in run.visits}:
        run.problems.append(
            Problem("no_log", "the host of that task is no longer listed", name, "see `fleetctl hosts`")
        )
    # Bounded, so that a slow reader slows the hosts instead of filling our memory.
    queue: asyncio.Queue[list[LogLine] | list[Problem] | None] = asyncio.Queue(16)
    found = 0

    async def read(visit: Visit, agent: Channel) -> None:
        nonlocal found
        snapshot = await run.observe(visit, agent, gpus=bool(run.selection.models))
        host, paths = visit.host.name, known.get(visit.host.name, {})
        live = [*run.selection.workers(visit.host, snapshot), *run.selection.tasks(visit.host, snapshot)]
        names = sorted({*paths, *(worker.name for worker in live if host in chosen)}, key=name_order)
        found += len(names)
        request = {"names": names, "paths": paths, "lines": lines, "pattern": grep, "follow": follow}
        allowed = (lines + 1) * len(names)
        async for batch in agent.events("logs", _Lines, None if follow else 60, **request):
            allowed -= len(batch.lines or ()) or 1
            if batch.worker not in names or (allowed < 0 and not follow):
                raise garbled("is more than the logs that were asked for")
            if batch.lines is not None:
                await queue.put([LogLine(host, batch.worker, text) for text in batch.lines])
                continue
            message = "an adopted worker's log can be read only while it runs, and only if its output is a file"
            fix = f"have fleetctl run it and keep its log: `fleetctl restart {batch.worker}`"
            await queue.put([Problem("no_log", message, host, fix, batch.worker)])

    async def one(visit: Visit) -> None:
        await run.on(visit, read)
        if visit.host.skipped and run.selection.selectors and visit.host.name not in usable:
            visit.complain(Problem("skipped", visit.host.skipped, fix="see `fleetctl hosts`"))
        await queue.put(visit.problems)

    usable = {visit.host.name for visit in run.visits if not visit.host.skipped}
    if any(re.search(r"[*?\[:]", selector) for selector in run.selection.selectors):
        run.visits = [visit for visit in run.visits if not visit.host.skipped]
    for problem in run.problems:
        yield problem
    told = len(run.problems)

    async def read_all() -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for visit in run.visits:
                    group.create_task(one(visit))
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
    failed = any(visit.problems for visit in run.visits)
    if not failed:
        run.check_selectors()
    for problem in run.problems[told:]:
        yield problem
    if not found and not failed and not run.problems:
        yield Problem("no_log", "there are no workers there", fix="start some with `fleetctl top-up`")
