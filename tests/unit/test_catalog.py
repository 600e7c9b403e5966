"""What a pass waits for before it starts a revision that no host has shown."""

import asyncio
from types import SimpleNamespace

from fleetctl.inventory.pool import Pool
from fleetctl.model import Host
from fleetctl.pools.catalog import Catalog
from fleetctl.session.pool_files import PoolFiles
from fleetctl.session.visit import Visit


def test_a_silent_host_is_waited_for_once_however_many_pools_start(tmp_path):
    pools, now = {name: Pool(name=name, command="true") for name in "abcdefgh"}, 0.0

    def monotonic():
        nonlocal now
        return (now := now + 0.05)

    session = SimpleNamespace(
        inventory=SimpleNamespace(path=tmp_path / "inventory.yaml"),
        pools=pools,
        pool_files=PoolFiles(pools.values(), lambda _: []),
        clock=SimpleNamespace(monotonic=monotonic),
        visits=[Visit(Host(name="silent"))],
        verdicts={},
        proven=set(),
    )

    async def start_all():
        catalog = Catalog(session)
        for name in pools:
            await catalog.hear_from_others(name, Visit(Host(name="quick")))

    asyncio.run(start_all())
    assert 2 < now < 4
