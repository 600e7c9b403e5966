"""Reaching into hosts by the fleet's own names: exec, push, pull and ssh."""

import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.errors import FleetError, UsageError
from fleetctl.fleet import copying, manifest, reports
from fleetctl.fleet.engine import Engine, Visit
from fleetctl.fleet.orders import command_order
from fleetctl.fleet.selection import Selection
from fleetctl.model import Amount
from fleetctl.report import Problem, Report
from fleetctl.text import encodable, some
from fleetctl.transport.channel import Channel, Refused


class Output(Struct, frozen=True):
    host: str
    exit_code: int | None
    """None if it ran out of time, or in a dry run."""
    lines: tuple[str, ...]
    dropped_bytes: int


class Ran(Struct, frozen=True):
    exit_code: int | None = None
    lines: tuple[str, ...] = ()
    dropped_bytes: Amount = 0


class Copied(Struct, frozen=True):
    host: str
    files: tuple[str, ...]
    bytes: int


async def _on_each(
    engine: Engine, selection: Selection, dry_run: bool, work: Callable[[Visit, Channel], Awaitable[None]]
) -> Report:
    async def visit_once(visit: Visit, agent: Channel) -> None:
        # The count finds two entries for one account, where a command would otherwise run twice.
        await run.observe(visit, agent, gpus=False)
        visit.snapshot = None
        try:
            await work(visit, agent)
        except Refused as error:
            visit.complain(error.problem())

    async with engine.begin(selection, dry_run, workers=False) as run:
        if selection.pools:
            pool = run.pools.get(selection.pools[0])
            run.visits = [visit for visit in run.visits if pool and pool.runs_on(visit.host)]
        await run.each(visit_once)
    return reports.build(run)


async def execute(
    engine: Engine, selection: Selection, script: str, timeout_s: float, dry_run: bool
) -> tuple[Report, list[Output]]:
    outputs = {}
    pool = next((pool for pool in engine.inventory.pools if pool.name in selection.pools), None)

    async def work(visit: Visit, agent: Channel) -> None:
        order = command_order(script, pool, visit.host) | {"timeout_s": timeout_s}
        ran = Ran() if dry_run else await agent.call("run", Ran, timeout_s, order=order)
        outputs[visit.host.name] = Output(visit.host.name, ran.exit_code, ran.lines, ran.dropped_bytes)
        if ran.exit_code:
            visit.complain(Problem("exec_failed", f"the command exited with status {ran.exit_code}"))
        elif ran.exit_code is None and not dry_run:
            message = f"the command was killed after {timeout_s:g} s"
            visit.complain(Problem("exec_failed", message, fix="raise --timeout"))

    report = await _on_each(engine, selection, dry_run, work)
    return report, [outputs[host.name] for host in report.hosts if host.name in outputs]


async def push(
    engine: Engine, selection: Selection, local: str, remote: str, dry_run: bool
) -> tuple[Report, list[Copied]]:
    top = Path(os.path.abspath(local))
    copied = []
    try:
        items = manifest.items_under(top, "." if top.is_dir() else top.name, Path.cwd())
    except FleetError as error:
        raise UsageError(error.code, error.message, error.fix) from None

    async def work(visit: Visit, agent: Channel) -> None:
        folder, wanted = remote, items
        if top.is_dir() and remote.endswith("/"):
            folder = remote + top.name
        elif not top.is_dir() and not remote.endswith("/") and not await agent.call("is_folder", bool, path=remote):
            folder, name = os.path.split(remote)
            wanted = [replace(item, name=name) for item in items]
        stale = await copying.differing(agent, folder, wanted)
        if not dry_run:
            await copying.send(agent, folder, stale)
        names = tuple(encodable(item.name) for item in stale)
        copied.append(Copied(visit.host.name, names, sum(item.size for item in stale)))

    return await _on_each(engine, selection, dry_run, work), copied


async def pull(
    engine: Engine, selection: Selection, remote: str, local: str, dry_run: bool
) -> tuple[Report, list[Copied]]:
    copied = []

    async def work(visit: Visit, agent: Channel) -> None:
        offers = await copying.fetch(agent, remote, Path(local).absolute() / visit.host.name, dry_run)
        copied.append(Copied(visit.host.name, tuple(offer.name for offer in offers), sum(o.size for o in offers)))

    return await _on_each(engine, selection, dry_run, work), copied


async def ssh_command(engine: Engine, name: str, command: Sequence[str], terminal: bool) -> list[str]:
    """The ssh command line for a host, on the route that answers and with its key pinned."""
    async with engine.begin(Selection([name]), workers=False) as run:
        await run.each(None)
    if not run.visits:
        raise FleetError(run.problems[0].code, run.problems[0].message, run.problems[0].fix)
    hosts = [visit.host for visit in run.visits if not visit.host.skipped]
    if not hosts:
        raise FleetError("skipped", f"{name} cannot be reached: {run.visits[0].reason}", "see `fleetctl hosts`")
    if len(hosts) > 1:
        raise UsageError("usage", f"{name} matches {some([host.name for host in hosts])}", "name one, or use exec")
    if hosts[0].local:
        return [os.environ.get("SHELL") or "sh", *(["-c", " ".join(command)] if command else [])]
    return [*await engine.connections.ssh_arguments(hosts[0], terminal), *command]
