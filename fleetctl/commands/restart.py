"""`restart`: replacing workers in a rollout."""

from msgspec.structs import replace

from fleetctl.commands.fleet_report import report_of
from fleetctl.commands.selector_hints import selector_hints
from fleetctl.errors import UsageError
from fleetctl.events import recording
from fleetctl.model import ObservedWorker
from fleetctl.plan.pools import is_outdated
from fleetctl.plan.subjects import is_shared
from fleetctl.pools.announce import announce
from fleetctl.pools.catalog import Catalog
from fleetctl.pools.put_back import changes_of, halt, to_blame
from fleetctl.pools.rollout import HostRollout, Rollout
from fleetctl.report import Report
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.text import some


async def restart(
    controller: Controller,
    selection: Selection,
    *,
    everything: bool,
    outdated: bool,
    adopted: bool,
    batch: int | None,
    rollback: bool,
    dry_run: bool,
) -> Report:
    if not (selection.selectors or selection.pools or selection.models or everything or outdated):
        raise UsageError("usage", "say which workers to restart", "give a name, a host or a glob, --outdated or --all")
    if batch is not None and batch < 1:
        raise UsageError("usage", "a batch holds at least one worker", "give 1 or more")
    selection.workers_only = True
    with selector_hints(
        controller.inventory, selection, "{job} is a job, and not a worker", "use `fleetctl retry {selector}`"
    ):
        async with open_session(controller, selection, dry_run) as session:
            if outdated:
                # Without a pool's files, nothing says which of its workers are outdated.
                unreadable = session.pool_files.unreadable
                session.problems += [
                    unreadable[name] for name in selection.pools or session.pools if name in unreadable
                ]
            catalog = Catalog(session)
            await fanout.on_each_host(session, fanout.observe)
            if not selection.mismatch():
                rollout = Rollout(session, catalog, adopted, trial=True)
                rotating = {
                    w.pool
                    for p in rollout.parts
                    for w in p.before.workers
                    if w.name in p.visit.old_secrets and w.running
                }
                pools = rollout.choose(
                    lambda part, w: not outdated or (adopted and w.adopted) or _is_due(part, w, rotating)
                )
                await _roll_out(rollout, pools & catalog.current.keys(), batch, rollback)
            catalog.remember_pass()
            recording.record_steps(session)
    return report_of(session)


def _is_due(part: HostRollout, worker: ObservedWorker, rotating: set[str | None]) -> bool:
    """`rotating` are the pools that still have workers with old secrets.

    A worker that fails with the new ones is tried again first. Otherwise each rollout would break one more.
    """
    if worker.pool in rotating and worker.failures and worker.state != "stopped":
        return True
    goal = replace(part.replacer.goal, old_secrets=part.visit.old_secrets)
    return is_outdated(worker, goal) or part.is_untested(worker)


def _leaves_some_out(rollout: Rollout, pool: str) -> bool:
    """Whether the selection spares a host of the pool, or a worker of another revision."""
    session, selection = rollout.session, rollout.session.selection
    if not (selection.selectors or selection.models):
        return False
    counted = {part.visit.host.name for part in rollout.parts}
    hosts = (host for host in session.listing.hosts if not host.skipped and session.pools[pool].runs_on(host))
    return any(host.name not in counted for host in hosts) or any(
        worker.pool == pool and worker.present and worker not in part.queue and is_outdated(worker, part.replacer.goal)
        for part in rollout.parts
        for worker in part.before.workers
    )


def _try_again(rollout: Rollout, pool: str) -> None:
    """Set aside the rejections that stand against the chosen workers: for good, or for this rollout alone."""
    catalog = rollout.catalog
    visits = (part.visit for part in rollout.parts if any(worker.pool == pool for worker in part.queue))
    chosen = {subject for visit in visits for subject in catalog.subjects_on(pool, visit)} & catalog.rejected(pool)
    retried = {subject for subject in chosen if catalog.rejects(pool, subject)}
    if retried:
        catalog.retried[pool] = retried
        outcome = "If it passes, the rejection ends on every host."
        if _leaves_some_out(rollout, pool):
            catalog.excused[pool] = retried
            outcome = f"For all others it stays rejected, until `fleetctl restart --pool {pool}`."
        names = some(sorted({subject.partition(".")[0] for subject in retried}))
        rollout.session.notes.append(
            f"Revision {names} of the pool {pool} was rejected, and `restart` tries it again on the chosen workers."
            f" {outcome}"
        )
    for subject in sorted(chosen.difference(catalog.excused.get(pool, ()))):
        catalog.judge(pool, subject, rejected=False)


async def _roll_out(rollout: Rollout, pools: set[str], batch: int | None, rollback: bool) -> None:
    session, catalog, retried = rollout.session, rollout.catalog, rollout.catalog.retried
    for pool in sorted(pools):
        catalog.freeze(pool)
        _try_again(rollout, pool)
    await announce(session, catalog, retried.keys() - catalog.excused.keys())
    await rollout.run(batch)
    changes = changes_of(rollout)
    blamed = to_blame(rollout, changes)
    # A rejected revision that was tried again stays rejected unless it has now passed.
    for pool in retried if rollout.failures else retried.keys() - rollout.passed:
        blamed.setdefault(pool, set()).update(retried[pool])
    for pool, chosen in blamed.items():
        overridden = any(f.pool == pool and not is_shared(f.revision) for f in rollout.failures)
        for subject in sorted(chosen):
            catalog.judge(pool, subject, rejected=True, overridden=overridden)
    if rollout.failures:
        catalog.excused.clear()
        changes = blamed | changes if changes else {}
        await halt(rollout, changes, set(blamed), rollback)
    else:
        await announce(session, catalog, blamed)
        await rollout.record_success()
        catalog.excused.clear()
