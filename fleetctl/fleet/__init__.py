"""Fleet: the public API, which the command line uses too."""

import contextlib
import os
from collections.abc import AsyncGenerator, Callable
from typing import Self

from fleetctl import inventory as inventories
from fleetctl.errors import UsageError
from fleetctl.fleet import changes, logs, reports
from fleetctl.fleet.engine import Engine, Visit
from fleetctl.fleet.selection import OneOrMore, Selection
from fleetctl.report import LogLine, Problem, Report
from fleetctl.transport.agent import Agent


class Fleet:
    """The hosts of one inventory. Use it with `async with`: connections stay open from one call to the next.

    Selectors are names or globs of hosts and workers, or `tag:NAME`; `pool` and `gpu` narrow them. A host that fails
    is an entry in the report's `errors`, not an exception. A wrong inventory or selector raises UsageError.
    """

    def __init__(
        self, inventory: str | os.PathLike[str] | None = None, *, on_progress: Callable[[int, int], None] | None = None
    ) -> None:
        """`on_progress` is called with the number of hosts done and the number in all."""
        self._engine = Engine(inventories.load(inventory), on_progress)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. Workers go on running."""
        await self._engine.connections.close()

    async def hosts(self, *selectors: str) -> Report:
        """What the inventory and its sources list, and what they leave out. It connects to no host."""
        async with self._engine.begin(Selection(selectors), workers=False) as run:
            run.visits += [] if selectors else [Visit(host) for host in run.listing.excluded]
            await run.each(None)
        return reports.build(run)

    async def ps(self, *selectors: str, pool: OneOrMore = None, gpu: OneOrMore = None) -> Report:
        """Cards and workers as they are now."""

        async def look(visit: Visit, agent: Agent) -> None:
            await run.observe(visit, agent)

        async with self._engine.begin(Selection(selectors, pool, gpu)) as run:
            await run.each(look)
        return reports.build(run)

    async def top_up(
        self, *selectors: str, pool: OneOrMore = None, gpu: OneOrMore = None, dry_run: bool = False
    ) -> Report:
        """Start workers until every target is met. It never stops a running worker."""
        return await self._fill(Selection(selectors, pool, gpu), dry_run, rebalance=False)

    async def _fill(self, selection: Selection, dry_run: bool, rebalance: bool) -> Report:
        if not self._engine.inventory.pools:
            raise UsageError("inventory", "the inventory has no pools", "add one under `pools:`")
        async with self._engine.begin(selection, dry_run) as run:
            await run.each(
                lambda visit, agent: changes.fill(run, visit, agent, run.goal(visit.host, rebalance)), changes=True
            )
        return reports.build(run)

    async def stop(
        self,
        *selectors: str,
        pool: OneOrMore = None,
        gpu: OneOrMore = None,
        all: bool = False,
        adopted: bool = False,
        dry_run: bool = False,
    ) -> Report:
        """End workers and all that they started. An adopted one needs its exact name, or `adopted`."""
        if not (selectors or pool or gpu or all):
            raise UsageError("usage", "say which workers to stop", "give a name, a host or a glob, or --all")
        async with self._engine.begin(Selection(selectors, pool, gpu), dry_run) as run:
            await run.each(lambda visit, agent: changes.stop(run, visit, agent, adopted), changes=True)
        return reports.build(run)

    async def logs(
        self,
        *selectors: str,
        pool: OneOrMore = None,
        gpu: OneOrMore = None,
        lines: int = 20,
        follow: bool = False,
        grep: str | None = None,
    ) -> AsyncGenerator[LogLine | Problem]:
        """The last lines of each log, and with `follow` those still to come. What cannot be read is a Problem."""
        logs.check_pattern(grep)
        async with (
            self._engine.begin(Selection(selectors, pool, gpu)) as run,
            contextlib.aclosing(logs.stream(run, lines, follow, grep)) as stream,
        ):
            async for item in stream:
                yield item
