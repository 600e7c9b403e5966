"""Doing work on many hosts at once, so that a host that fails costs only itself."""

import asyncio
import functools
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path

from fleetctl.errors import FleetError
from fleetctl.remote.client import AgentClient
from fleetctl.remote.pool_description import view_of
from fleetctl.report import Problem
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit

Work = Callable[[Visit, AgentClient], Awaitable[object]]


async def observe(_: Visit, agent: AgentClient) -> None:
    """The work of only counting a host."""
    await agent.observe()


async def on_host(session: Session, visit: Visit, work: Work) -> None:
    """Do some work on a host, unless it has failed already. An error is recorded on the visit, and not raised."""
    if visit.state not in ("listed", "up"):
        return
    host, connections = visit.host, session.controller.connections
    try:
        async with connections.visit(host, visit.lane) as channel:
            pools = session.inventory.pools_on(host)
            view = view_of(host, pools, session.window_s, may_mark=not session.dry_run, cpu_sample=session.cpu_sample)
            view["tallies"] = visit.tallies
            try:
                await work(visit, AgentClient(channel, view, functools.partial(session.note_count, visit)))
            finally:
                visit.endpoint = await connections.whereabouts(host, channel.route)
    except FleetError as error:
        visit.fail(error)
        session.controller.addresses.pop(host.instance or "", None)
    except BrokenPipeError:
        raise  # Our own output has been closed.
    except Exception as error:
        visit.fail(as_bug(error))


def as_bug(error: Exception) -> FleetError:
    """The text of an exception could quote a secret, so only its type and its line are reported."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = f"fleetctl failed with {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    return FleetError("internal", message, "report this as a bug in fleetctl")


async def on_each_host(session: Session, work: Work, changes: bool = False) -> None:
    """Do some work on every selected host. With `changes`, none of it begins while a selector may yet match nothing."""
    selection, on_progress = session.selection, session.controller.on_progress
    reachable = [visit for visit in session.visits if visit.state == "listed"]
    # A single selector that matches nothing selects nothing, but a mistyped exclusion would select too much.
    count_first = changes and bool(selection.unmatched) and (len(selection.selectors) > 1 or bool(selection.excluded))
    selectors_known = asyncio.Event()
    uncounted, done = len(reachable), 0

    async def one(visit: Visit) -> None:
        nonlocal uncounted, done
        if count_first:
            await on_host(session, visit, observe)
            uncounted -= 1
            if not uncounted or not selection.unmatched:
                selectors_known.set()
            await selectors_known.wait()
        if not (count_first and selection.unmatched):
            await on_host(session, visit, work)
        done += 1
        on_progress(done, len(reachable))

    on_progress(0, len(reachable))
    async with asyncio.TaskGroup() as group:
        for visit in reachable:
            group.create_task(one(visit))
    await resolve_endpoints(session)
    check_selectors(session)


async def resolve_endpoints(session: Session) -> None:
    """Look up the address, port and user of the hosts that were not contacted."""
    for visit in session.visits:
        if visit.endpoint[0] is None:
            visit.endpoint = await session.controller.connections.whereabouts(visit.host)


def check_selectors(session: Session) -> None:
    """A selector that matches nothing is a usage error, unless it may mean something on a host that was not read."""
    if error := session.selection.mismatch():
        unread = any(visit.state in ("unreachable", "error", "busy") for visit in session.visits)
        if not unread and not session.listing.problems:
            raise error
        message = f"{error.message}, but some hosts could not be read"
        problem = Problem(error.code, message, fix="if it is on one of those, run this again when that host answers")
        if problem not in session.problems:
            session.problems.append(problem)
