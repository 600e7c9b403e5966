"""`top-up` and `rebalance`: bringing every GPU to its target."""

import asyncio
import functools

from msgspec.structs import replace

from fleetctl.commands.fleet_report import report_of
from fleetctl.errors import UsageError
from fleetctl.events import bookkeeping, recording
from fleetctl.pools.announce import announce
from fleetctl.pools.catalog import Catalog
from fleetctl.pools.confirm import confirm
from fleetctl.pools.host import HostPools
from fleetctl.pools.reconcile import reconcile, remove_rejected_files
from fleetctl.pools.unproven import take_back_unproven_files
from fleetctl.pools.waking import resting
from fleetctl.remote.client import AgentClient
from fleetctl.report import Report
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.session.visit import Visit


async def top_up(controller: Controller, selection: Selection, dry_run: bool) -> Report:
    return await _fill(controller, selection, dry_run, rebalancing=False)


async def rebalance(controller: Controller, selection: Selection, dry_run: bool) -> Report:
    return await _fill(controller, selection, dry_run, rebalancing=True)


async def _fill(controller: Controller, selection: Selection, dry_run: bool, rebalancing: bool) -> Report:
    async def fill_host(visit: Visit, agent: AgentClient) -> None:
        host = hosts[visit]
        tried = frozenset(name for name, _ in host.started.values())
        goal = replace(session.goal(visit.host, rebalancing), tried=tried, resting=resting(session, visit))
        await reconcile(host, agent, goal)
        await remove_rejected_files(host, agent, goal)
        if policies:
            await policies.look(visit, agent)

    async def confirm_host(visit: Visit) -> None:
        await confirm(hosts[visit], session.goal(visit.host, rebalancing), functools.partial(fill_host, visit))

    if not controller.inventory.pools and not (rebalancing and controller.inventory.has_rentals):
        raise UsageError("inventory", "the inventory has no pools", "add one under `pools:`")
    async with open_session(controller, selection, dry_run) as session:
        _ = session.pool_files  # Hashing blocks, so it is done before any login can time out over it.
        if rebalancing:
            await session.read_backlogs()
        catalog = Catalog(session)
        hosts = {visit: HostPools(session, catalog, visit) for visit in session.visits}
        policies = None
        if rebalancing:
            from fleetctl.releasing.policy import IdlePolicies  # Slow to import, and `top-up` does not need it.

            bookkeeping.ask_for_tallies(session)
            policies = IdlePolicies(session, catalog)
        await fanout.on_each_host(session, fill_host, changes=True)
        await asyncio.gather(*(confirm_host(visit) for visit, host in hosts.items() if host.unconfirmed))
        await announce(session, catalog, {pool for host in hosts.values() for pool in host.lift_corrected()})
        await take_back_unproven_files(catalog, hosts.values())
        catalog.remember_pass()
        if policies:
            await policies.act()
            await recording.record_rebalance(session)
        else:
            recording.record_steps(session)
    return report_of(session)
