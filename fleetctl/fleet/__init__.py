"""Fleet: the public API, which the command line uses too."""

import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Self

from fleetctl import inventory as inventories
from fleetctl.errors import UsageError
from fleetctl.fleet import changes, history, logs, reports, rollout
from fleetctl.fleet.engine import Engine, Visit
from fleetctl.fleet.jobs import commands, task_logs
from fleetctl.fleet.selection import OneOrMore, Selection
from fleetctl.report import JobsReport, LogLine, Problem, Report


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
            if not selectors:
                run.visits += [Visit(host) for host in run.listing.excluded]
            await run.each(None)
        return reports.build(run)

    async def ps(self, *selectors: str, pool: OneOrMore = None, gpu: OneOrMore = None) -> Report:
        """Cards and workers as they are now."""
        async with self._engine.begin(Selection(selectors, pool, gpu)) as run:
            await run.each(run.look)
        return reports.build(run)

    async def top_up(
        self, *selectors: str, pool: OneOrMore = None, gpu: OneOrMore = None, dry_run: bool = False
    ) -> Report:
        """Start workers until every target is met. It never stops a running worker."""
        return await self._fill(Selection(selectors, pool, gpu), dry_run, rebalance=False)

    async def rebalance(
        self, *selectors: str, pool: OneOrMore = None, gpu: OneOrMore = None, dry_run: bool = False
    ) -> Report:
        """Start and stop workers until every target is met, without undoing what a person did. It notifies too."""
        return await self._fill(Selection(selectors, pool, gpu), dry_run, rebalance=True)

    async def _fill(self, selection: Selection, dry_run: bool, rebalance: bool) -> Report:
        if not self._engine.inventory.pools:
            raise UsageError("inventory", "the inventory has no pools", "add one under `pools:`")
        async with self._engine.begin(selection, dry_run) as run:
            await run.each(
                lambda visit, agent: changes.fill(run, visit, agent, run.goal(visit.host, rebalance)), changes=True
            )
            reports.note_cards(run)
            await history.record(run, watching=rebalance)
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
            await history.record(run)
        return reports.build(run)

    async def restart(
        self,
        *selectors: str,
        pool: OneOrMore = None,
        gpu: OneOrMore = None,
        all: bool = False,
        outdated: bool = False,
        adopted: bool = False,
        batch: int | None = None,
        dry_run: bool = False,
    ) -> Report:
        """Replace one worker, then one on each host (or `batch` in all) at a time. It halts at the first failure."""
        if not (selectors or pool or gpu or all or outdated):
            raise UsageError(
                "usage", "say which workers to restart", "give a name, a host or a glob, --outdated or --all"
            )
        if batch is not None and batch < 1:
            raise UsageError("usage", "a batch holds at least one worker", "give 1 or more")
        async with self._engine.begin(Selection(selectors, pool, gpu), dry_run) as run:
            # Without its files, nothing says which of a pool's workers are outdated.
            run.problems += [
                problem
                for name, problem in run.blocked.items()
                if outdated and name in (run.selection.pools or run.pools)
            ]
            await rollout.restart(run, outdated, adopted, batch)
            await history.record(run)
        return reports.build(run)

    async def drain(self, *hosts: str, dry_run: bool = False) -> Report:
        """Start nothing new on these hosts, from any controller. What runs there goes on."""
        return await self._drain(hosts, True, dry_run)

    async def undrain(self, *hosts: str, dry_run: bool = False) -> Report:
        return await self._drain(hosts, False, dry_run)

    async def _drain(self, hosts: tuple[str, ...], drained: bool, dry_run: bool) -> Report:
        if not hosts:
            raise UsageError("usage", "say which hosts", "give a name, a glob or tag:NAME")
        async with self._engine.begin(Selection(hosts), dry_run, workers=False) as run:
            await run.each(lambda visit, agent: changes.drain(run, visit, agent, drained))
            await history.record(run)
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
        known, rest = task_logs.known_logs(self._engine.inventory.path, selectors)
        async with (
            self._engine.begin(Selection(rest, pool, gpu)) as run,
            contextlib.aclosing(logs.stream(run, lines, follow, grep, known, bool(rest) or not known)) as stream,
        ):
            async for item in stream:
                yield item

    async def run(
        self, job: str, params: Mapping[str, str] | None = None, *, fresh: bool = False, dry_run: bool = False
    ) -> JobsReport:
        """Run or resume a job, to its end. If this is cancelled, the tasks that have started go on."""
        return await commands.run_job(self._engine, job, params or {}, fresh, dry_run, commands.Hooks())

    async def retry(
        self,
        job: str,
        params: Mapping[str, str] | None = None,
        *,
        tasks: Sequence[str] = (),
        lost: bool = False,
        dry_run: bool = False,
    ) -> JobsReport:
        """Run the failed tasks again, or the named ones, with the command as it now stands."""
        return await commands.retry(self._engine, job, params or {}, tasks, lost, dry_run, commands.Hooks())

    async def cancel(self, job: str, params: Mapping[str, str] | None = None, *, dry_run: bool = False) -> JobsReport:
        return await commands.cancel(self._engine, job, params or {}, dry_run)

    async def jobs(self, job: str | None = None, params: Mapping[str, str] | None = None) -> JobsReport:
        """The jobs that were run from this machine."""
        return await commands.status(self._engine, job, params or {})
