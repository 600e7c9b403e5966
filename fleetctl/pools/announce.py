"""Telling every host of a pool about a verdict, so that no controller's timer starts a rejected revision there."""

import asyncio
from collections.abc import Collection

from fleetctl.pools.catalog import Catalog
from fleetctl.remote.client import AgentClient
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.text import some


async def announce(session: Session, catalog: Catalog, pools: Collection[str]) -> None:
    """This includes the hosts that are drained or not selected. One that cannot be reached is named in a note."""
    untold = []

    async def tell(visit: Visit) -> None:
        notes = [catalog.note(name) for name in pools if session.pools[name].runs_on(visit.host)]

        async def work(_: Visit, agent: AgentClient) -> None:
            await agent.ping()
            await agent.note_pools(notes)

        if notes:
            await fanout.on_host(session, visit, work)
            untold.extend([visit.host.name] if visit.problems else [])

    if pools and not session.dry_run:
        listing = session.listing
        failed = {visit.host.name for visit in session.visits if not visit.was_up}
        hosts = [host for host in listing.hosts if not host.skipped and host.name not in listing.clashes]
        untold += [h.name for h in hosts if h.name in failed and any(session.pools[p].runs_on(h) for p in pools)]
        await asyncio.gather(*(tell(Visit(host)) for host in hosts if host.name not in failed))
    if untold:
        note = f"{some(sorted(untold))} could not be told which revisions are rejected. This controller remembers."
        session.notes += [note] if note not in session.notes else []
