"""Doing one thing on every selected host, for `exec`, `push` and `pull`."""

from collections.abc import Awaitable, Callable

from fleetctl.commands.fleet_report import report_of
from fleetctl.remote.client import AgentClient
from fleetctl.report import Report
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session, open_session
from fleetctl.session.visit import Visit
from fleetctl.transport.channel import Refused


async def on_each_account(
    controller: Controller,
    selection: Selection,
    dry_run: bool,
    work: fanout.Work,
    first: Callable[[Session], Awaitable[None]] | None = None,
) -> Report:
    """With a pool in the selection, only that pool's hosts are visited. `first` runs before any of them is."""

    async def once(visit: Visit, agent: AgentClient) -> None:
        # The count detects two entries for one account, where the work would otherwise be done twice.
        await agent.observe(gpus=False)
        visit.snapshot = None
        try:
            await work(visit, agent)
        except Refused as error:
            visit.add_problem(error.problem())

    async with open_session(controller, selection, dry_run, workers=False) as session:
        if selection.pools:
            pool = session.pools.get(selection.pools[0])
            session.visits = [visit for visit in session.visits if pool and pool.runs_on(visit.host)]
        if first:
            await first(session)
        await fanout.on_each_host(session, once)
    return report_of(session)
