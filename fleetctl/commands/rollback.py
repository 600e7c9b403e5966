"""`rollback`: rolling out the previous good revision, and rejecting the present one."""

import asyncio
import collections

from fleetctl.commands.fleet_report import report_of
from fleetctl.errors import UsageError
from fleetctl.events import recording
from fleetctl.plan.revisions import to_leave
from fleetctl.plan.subjects import shared_part
from fleetctl.pools.announce import announce
from fleetctl.pools.catalog import Catalog
from fleetctl.pools.put_back import Changes, changes_of, halt
from fleetctl.pools.rollout import Rollout
from fleetctl.remote.client import AgentClient
from fleetctl.report import Problem, Report
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session, open_session
from fleetctl.session.visit import Visit
from fleetctl.text import some


async def rollback(controller: Controller, selection: Selection, batch: int | None, dry_run: bool) -> Report:
    if not controller.inventory.pools:
        raise UsageError("inventory", "the inventory has no pools", "add one under `pools:`")
    if batch is not None and batch < 1:
        raise UsageError("usage", "a batch holds at least one worker", "give 1 or more")
    selection.workers_only = True
    async with open_session(controller, selection, dry_run) as session:
        catalog = Catalog(session)
        await fanout.on_each_host(session, fanout.observe)
        if not selection.mismatch():
            await _roll_back(session, catalog, batch)
        catalog.remember_pass()
        recording.record_steps(session)
    return report_of(session)


async def _roll_back(session: Session, catalog: Catalog, batch: int | None) -> None:
    rollout = Rollout(session, catalog, adopted=False, trial=False)
    leaving = await _revisions_to_leave(session, catalog, rollout)
    newly_rejected = {pool for pool, chosen in leaving.items() if not chosen <= catalog.rejected(pool)}
    for pool, chosen in leaving.items():
        for subject in sorted(chosen):
            catalog.judge(pool, subject, rejected=True)
    await announce(session, catalog, leaving)
    rollout.choose(lambda part, worker: worker.pool in leaving and worker.revision in part.host.avoided(worker.pool))
    await rollout.run(batch)
    if not rollout.failures:
        session.notes += [_describe(rollout, pool, chosen) for pool, chosen in sorted(leaving.items())]
        session.notes += filter(None, (_warn_of_split(rollout, pool) for pool in sorted(leaving)))
        await rollout.record_success()
        return
    # The earlier revision does not work any more, so the one that was running until now is the better of the two.
    changes = {pool: brought for pool, brought in changes_of(rollout).items() if pool in newly_rejected}
    for pool in changes:
        for subject in sorted(leaving[pool]):
            catalog.judge(pool, subject, rejected=False)
    await halt(rollout, changes, set(changes), putting_back=True)


def _describe(rollout: Rollout, pool: str, left: set[str]) -> str:
    hosts = (part.host for part in rollout.parts if part.host.goes_back(pool))
    targets = some(sorted({revision.name for host in hosts if (revision := host.revision(pool))}))
    names = some(sorted({subject.partition(".")[0] for subject in left}))
    goes, rejects = ("would go", "would reject") if rollout.session.dry_run else ("goes", "rejects")
    target = f"revision {targets}" if targets else "an earlier revision"
    return f"The pool {pool} {goes} back to {target}, and this {rejects} {names}."


def _warn_of_split(rollout: Rollout, pool: str) -> str | None:
    """Hosts differ in their last good revision if one was tried on only some of them."""
    hosts = collections.defaultdict[str, list[str]](list)
    for part in rollout.parts:
        if part.host.goes_back(pool) and (revision := part.host.revision(pool)):
            hosts[shared_part(revision.name)].append(part.visit.host.name)
    if len(hosts) < 2:
        return None
    where = "; ".join(f"{revision} on {some(names)}" for revision, names in sorted(hosts.items()))
    return (
        f"Each host goes back to its own last good revision, and those of the pool {pool} differ: {where}. To run one"
        " version everywhere, put that version in your project and run `fleetctl restart --outdated`."
    )


async def _revisions_to_leave(session: Session, catalog: Catalog, rollout: Rollout) -> Changes:
    """The present revision of each selected pool that has an earlier one on some host."""
    snapshots, present = [part.before for part in rollout.parts], {}
    selected = {w.pool for part in rollout.parts for w in session.selection.workers(part.visit.host, part.before)}
    pools = [name for name in session.selection.pools or session.pools if name in session.pools]
    for pool in selected.intersection(pools):
        assert pool
        if chosen := to_leave(snapshots, pool, catalog.verdicts(pool), session.pool_files.revisions.get(pool)):
            present[pool] = chosen
    catalog.withdrawn = present
    hosts = {part.visit: part.host for part in rollout.parts}

    async def choose(visit: Visit, agent: AgentClient) -> None:
        await agent.ping()
        await hosts[visit].choose_revisions(agent)

    await asyncio.gather(*(fanout.on_host(session, visit, choose) for visit in hosts))
    leaving = {pool: chosen for pool, chosen in present.items() if any(host.revision(pool) for host in hosts.values())}
    catalog.withdrawn = leaving
    for pool in (pool for pool in pools if pool not in leaving):
        found = next(filter(None, (host.why_no_earlier(pool) for host in hosts.values())), None)
        message = f"the pool {pool} has no worker with a revision to go back from"
        problem = found or Problem("no_good_revision", message, fix="see `fleetctl ps`")
        if session.selection.pools or not leaving:
            session.problems.append(problem)
        else:
            session.notes.append(f"The pool {pool} has no earlier revision, and was left as it is.")
    return leaving
