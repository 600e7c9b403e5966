"""After a pass whose new workers finished at once, on a revision that has never been good on their host.

They may only have found no work, so nothing is rejected. But the workers that still run must not load those files when
they next restart, so the files are put back.
"""

import asyncio
import functools
from collections.abc import Collection

from fleetctl.plan.revisions import proven_instead
from fleetctl.pools.catalog import Catalog
from fleetctl.pools.host import HostPools
from fleetctl.pools.reconcile import REBALANCE_SETUP_WAIT_S
from fleetctl.remote.client import AgentClient
from fleetctl.session import fanout
from fleetctl.session.visit import Visit


def _endangers_workers(host: HostPools, pool: str) -> bool:
    """Whether this pass sent files that no worker runs, to a host where the pool has workers of an earlier revision."""
    snapshot, revision = host.visit.snapshot, host.catalog.current_on(pool, host.visit.host)
    if not (snapshot and revision and pool in host.sent and proven_instead(snapshot, pool, revision.name)):
        return False
    started = {name for name, _ in host.started.values()}
    new = [worker for worker in snapshot.workers if worker.pool == pool and worker.revision == revision.name]
    if not any(worker.name in started and worker.state == "finished" for worker in new):
        return False
    for worker in (worker for worker in snapshot.workers if worker.present):
        # Pools may share files.
        wanted = host.catalog.current_on(worker.pool or "", host.visit.host)
        if wanted and wanted.name == worker.revision and any(file.name in host.sent[pool] for file in wanted.files):
            return False
    return any(worker.pool == pool and worker.present for worker in snapshot.workers)


async def take_back_unproven_files(catalog: Catalog, hosts: Collection[HostPools]) -> None:
    async def take_back(host: HostPools, pool: str, visit: Visit, agent: AgentClient) -> None:
        await agent.observe()
        if _endangers_workers(host, pool):
            host.forget_choices()
            await host.choose_revisions(agent)
            if problem := host.why_no_earlier(pool) or await host.prepare(agent, pool, REBALANCE_SETUP_WAIT_S):
                visit.notes.append(f"The running workers will load the new files if they restart: {problem.message}.")

    for pool, shared in catalog.current.items():
        if affected := [host for host in hosts if _endangers_workers(host, pool)]:
            catalog.withdrawn = {pool: {shared.name}}
            await asyncio.gather(
                *(fanout.on_host(h.session, h.visit, functools.partial(take_back, h, pool)) for h in affected)
            )
    catalog.withdrawn = {}
