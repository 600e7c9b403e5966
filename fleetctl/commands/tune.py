"""`tune`: finding the best count of workers for each GPU model, by trying counts with the real workers."""

import asyncio
import collections
import contextlib
import os
from collections.abc import Callable

from msgspec import Struct

from fleetctl.commands.fill import rebalance
from fleetctl.errors import FleetError, UsageError
from fleetctl.events import recording
from fleetctl.inventory.pool import Pool
from fleetctl.plan.groups import Group, Member, group, members_of
from fleetctl.pools.catalog import Catalog
from fleetctl.pools.host import HostPools
from fleetctl.report import Problem, TuneGroup, TuneReport
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session, open_session
from fleetctl.text import count, some
from fleetctl.tuning.applying import InventoryFile
from fleetctl.tuning.group import GroupSearch, Settings
from fleetctl.tuning.results import NO_HOST, describe, result_of

MAX_COUNT = 64
_TYPICAL_WINDOWS = 10


class Proposal(Struct, frozen=True):
    """What `tune` is about to do."""

    groups: list[TuneGroup]
    workers: list[dict[str, list[str]]]
    """For each group, by trial host, the running workers that may be stopped."""
    seconds: float
    """About how long it takes, without the time that workers need to load."""


class Hooks(Struct, frozen=True):
    confirm: Callable[[Proposal], bool] = lambda _: True
    on_progress: Callable[[list[TuneGroup]], None] = lambda _: None
    on_restoring: Callable[[], None] = lambda: None


async def tune(
    controller: Controller, selection: Selection, window_s: float, most: int, apply: bool, dry_run: bool, hooks: Hooks
) -> TuneReport:
    if not (window_s > 0 and 1 <= most <= MAX_COUNT):
        raise UsageError("usage", "the window or the highest count is out of range", f"try 1 to {MAX_COUNT} workers")
    pools = _pools_to_tune(controller, selection)
    file = InventoryFile(controller.inventory) if apply else None
    async with open_session(controller, selection, dry_run, workers=False) as session:
        if session.listing.problems:
            message = "no trial begins while a source cannot be listed, because hosts and tags may be missing"
            session.problems.append(Problem("no_host", message, fix="run `tune` again when the source works"))
            return _report(session, [])
        catalog = Catalog(session)
        await fanout.on_each_host(session, fanout.observe)
        groups = await _find_groups(session, catalog, pools)
        proposal = _proposal(groups, window_s)
        if not any(found.tried for found in groups):
            fix = "the notes say why each host is left out" if groups else "compare the pool with `fleetctl ps`"
            session.problems.append(FleetError("no_host", "no host can be used for a trial", fix).problem())
            return _report(session, proposal.groups)
        if file:
            file.check([found for found in groups if found.tried])
        if not hooks.confirm(proposal) and not dry_run:
            raise FleetError("declined", "nothing was changed")
        if dry_run:
            return _report(session, proposal.groups)
        settings = Settings(window_s, most, os.urandom(8).hex())
        searches = [GroupSearch(session, catalog, found, settings) for found in groups]
        try:
            await _run(session, searches, hooks)
        finally:
            catalog.remember_pass()
            recording.record_steps(session)
    results = [result_of(search) for search in searches]
    for result in results:
        if result.reason == NO_HOST:
            message = f"no host with {result.model or 'the pool ' + result.pool} can be used for a trial"
            session.problems.append(Problem("no_host", message, fix="the notes say why each host is left out"))
        elif result.tried_on and result.best is None:
            message = f"no count of the pool {result.pool} could be measured on {some(result.tried_on)}"
            session.problems.append(Problem("no_result", message, fix="see whether `fleetctl top-up` finds room there"))
    sure = [(found, result.best) for found, result in zip(groups, results, strict=True) if not result.doubt]
    changes = [(found, best) for found, best in sure if best and best != found.before]
    if file:
        session.notes += [
            f"In {result.pool}, {result.best} for each {result.model or 'host'} is in doubt, and was not written."
            for result in results
            if result.doubt
        ]
    applied = await _apply(session, file, changes) if file and changes else False
    return _report(session, results, applied)


async def _apply(session: Session, file: InventoryFile, changes: list[tuple[Group, int]]) -> bool:
    """Write the counts and rebalance. Returns whether they were written. A failure loses none of the results."""
    controller, selection = session.controller, session.selection
    try:
        file.write(changes)
    except FleetError as error:
        session.problems.append(error.problem())
        return False
    session.notes.append(
        f"The new counts are in {controller.inventory.path.name}. Any other controller needs this file too, or its "
        "`rebalance` will put the old counts back."
    )
    if selection.selectors:
        session.notes.append("Hosts that you did not select get a model's new count at their next `rebalance`.")
    controller.reload()
    pools = list(dict.fromkeys(found.pool.name for found, _ in changes))
    try:
        report = await rebalance(controller, Selection(selection.selectors, pools, selection.models), dry_run=False)
    except FleetError as error:
        session.problems.append(error.problem())
        return True
    session.problems += report.errors
    done = collections.Counter(step.action for host in report.hosts for step in host.steps if step.ok)
    session.notes.append(f"The rebalance started {count(done['start'], 'worker')}, and stopped {done['stop']}.")
    if held := [host.name for host in report.hosts if any(step.action == "hold" for step in host.steps)]:
        session.notes.append(f"It held back on {some(held)}. `fleetctl rebalance --dry-run` says why.")
    return True


def _pools_to_tune(controller: Controller, selection: Selection) -> list[Pool]:
    pools = [pool for pool in controller.inventory.pools if pool.name in (selection.pools or [pool.name])]
    if unknown := set(selection.pools) - {pool.name for pool in pools}:
        names = ", ".join(pool.name for pool in controller.inventory.pools) or "none"
        raise UsageError("no_match", f"there is no pool {min(unknown)}", f"the inventory has {names}")
    if not pools:
        raise UsageError("inventory", "the inventory has no pools", "add one under `pools:`")
    lacking = [pool.name for pool in pools if not pool.progress]
    if lacking and (selection.pools or len(lacking) == len(pools)):
        fix = r"add a pattern for a counter in its log, such as `progress: 'processed (\d+) shards'`"
        raise UsageError("no_progress", f"the pool {lacking[0]} has no `progress`, so its work cannot be measured", fix)
    return [pool for pool in pools if pool.progress]


async def _find_groups(session: Session, catalog: Catalog, pools: list[Pool]) -> list[Group]:
    groups, left_out = [], collections.defaultdict[str, list[str]](list)
    for pool in pools:
        by_model = collections.defaultdict[str | None, list[Member]](list)
        for visit in session.visits:
            if visit.snapshot and pool.runs_on(visit.host):
                goal = HostPools(session, catalog, visit).refine(session.goal(visit.host, rebalance=True))
                for model, member in members_of(pool, visit.host, visit.snapshot, goal).items():
                    by_model[model].append(member)
                    if member.unfit:
                        left_out[member.unfit.value].append(visit.host.name)
        groups += group(pool, by_model)
    session.notes += [f"No trial on {some(sorted(set(names)))}: {why}." for why, names in left_out.items()]
    return groups


def _proposal(groups: list[Group], window_s: float) -> Proposal:
    tried = [member for found in groups for member in found.tried]
    workers = [
        {m.host.name: [w.name for slot in m.slots for w in slot.workers if w.running] for m in found.tried}
        for found in groups
    ]
    turns = max(collections.Counter(member.host.name for member in tried).values(), default=0)
    settle_s = max((found.pool.settle_s for found in groups), default=0)
    described = [describe(found, "not tried yet" if found.tried else NO_HOST) for found in groups]
    return Proposal(described, workers, turns * _TYPICAL_WINDOWS * (window_s + settle_s))


async def _run(session: Session, searches: list[GroupSearch], hooks: Hooks) -> None:
    """If this is cancelled, as by Ctrl-C, the trials first restore their counts."""
    visits = {visit.host.name: visit for visit in session.visits}
    turns = collections.defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def run_one(search: GroupSearch) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for name in sorted(search.hosts):
                await stack.enter_async_context(turns[name])
            if not search.stopping:
                await search.run(visits)

    for search in searches:
        search.on_change = lambda: hooks.on_progress([result_of(other) for other in searches])
    running = asyncio.gather(*map(run_one, searches))
    try:
        await asyncio.shield(running)
    except asyncio.CancelledError:
        hooks.on_restoring()
        for search in searches:
            search.stopping, search.on_change = True, lambda: None
        await running
        raise


def _report(session: Session, groups: list[TuneGroup], applied: bool = False) -> TuneReport:
    errors = dict.fromkeys([*session.problems, *(problem for visit in session.visits for problem in visit.problems)])
    return TuneReport(
        ok=not errors,
        dry_run=session.dry_run,
        errors=tuple(errors),
        notes=tuple(session.notes),
        groups=tuple(groups),
        applied=applied,
    )
