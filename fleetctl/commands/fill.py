"""`top-up` and `rebalance`: bringing every GPU to its target."""

from fleetctl.commands.fleet_report import report_of
from fleetctl.errors import UsageError
from fleetctl.events import recording
from fleetctl.pools.reconcile import reconcile
from fleetctl.remote.client import AgentClient
from fleetctl.report import Report
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.session.visit import Visit
from fleetctl.telemetry.rates import sample_rates


async def top_up(controller: Controller, selection: Selection, dry_run: bool) -> Report:
    return await _fill(controller, selection, dry_run, rebalancing=False)


async def rebalance(controller: Controller, selection: Selection, dry_run: bool) -> Report:
    return await _fill(controller, selection, dry_run, rebalancing=True)


async def _fill(controller: Controller, selection: Selection, dry_run: bool, rebalancing: bool) -> Report:
    async def fill_host(visit: Visit, agent: AgentClient) -> None:
        await reconcile(session, visit, agent, session.goal(visit.host, rebalancing))

    if not controller.inventory.pools:
        raise UsageError("inventory", "the inventory has no pools", "add one under `pools:`")
    async with open_session(controller, selection, dry_run) as session:
        _ = session.pool_files  # Hashing blocks, so it is done before any login can time out over it.
        await fanout.on_each_host(session, fill_host, changes=True)
        if rebalancing:
            await recording.record_rebalance(session)
        else:
            recording.record_steps(session)
    return report_of(session, sample_rates(session))
