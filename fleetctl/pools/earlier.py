"""Finding the revision that a host should go back to.

A host is someone else's machine. So a definition that it has stored is used on that host alone, and gets no secret
that the inventory's pool does not name.
"""

from fleetctl.model import LocalFile, ObservedWorker
from fleetctl.plan import revisions
from fleetctl.pools.catalog import Catalog
from fleetctl.pools.revision import Revision
from fleetctl.remote.client import AgentClient
from fleetctl.remote.launch_spec import workdir_of
from fleetctl.report import Problem
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit


async def find_earlier(
    session: Session, catalog: Catalog, visit: Visit, agent: AgentClient, pool: str
) -> Revision | Problem:
    """The last good revision for this host, or why there is none."""
    snapshot, avoided = visit.snapshot, catalog.avoided(pool)
    assert snapshot
    today, why = session.pools[pool], "neither the host nor this controller has a good one"
    workers = {worker.revision: worker for worker in revisions.sound_workers(snapshot, pool)}
    for name in revisions.fallbacks(snapshot, pool, catalog.good(pool), avoided):
        if revision := catalog.load(pool, name):
            return revision
        if name in revisions.history_of(snapshot, pool).stored:
            revision = Revision.from_definition(today, await agent.read_definition(pool, name) or b"")
            if revision is None or revision.name != name:
                why = f"the host's definition of revision {name} is damaged"
            elif set(revision.pool.secrets) <= set(today.secrets):
                return revision
            else:
                why = f"revision {name} needs secrets that the pool no longer names"
        elif name in workers:
            revision = await _reconstruct(catalog, visit, agent, workers[name])
            if revision and revision.name not in avoided:
                return revision
            why = "an older fleetctl started its workers, and did not store their command and environment"
    message = f"the pool {pool} cannot go back to an earlier revision: {why}"
    return Problem(
        "no_good_revision", message, fix="correct the inventory or the files, then run `fleetctl restart --outdated`"
    )


async def _reconstruct(catalog: Catalog, visit: Visit, agent: AgentClient, worker: ObservedWorker) -> Revision | None:
    """Piece together what a worker of release 0.1.0 runs: today's settings, with the files that the host has now.

    That needs the command and the folder to be unchanged. If the result has the worker's revision, it is exact.
    """
    current = catalog.current.get(worker.pool or "")
    if current is None or worker.recipe != current.pool.recipe:
        return None
    names = [file.name for file in current.files]
    found = await agent.describe_files(workdir_of(current.pool, visit.host), names) if names else []
    files = [LocalFile(name, "", f.size, f.mode, f.digest) for name, f in zip(names, found, strict=False) if f]
    revision = Revision.of(current.pool, files, earlier=True)
    if revision.name not in (worker.revision, current.name):
        visit.notes.append(
            f"An older fleetctl started the workers of the pool {worker.pool}. Their files can be put back, but their"
            " `env`, `activate` and `setup` were not stored, so the inventory's are used."
        )
    return revision


async def secure_running(catalog: Catalog, visit: Visit, agent: AgentClient, promote: bool) -> None:
    """Have the host store what its workers run now, before any of their files are overwritten.

    With `promote`, that also becomes its last good revision. This covers every pool, since pools may share files.
    """
    snapshot, notes = visit.snapshot, []
    assert snapshot
    for pool, current in catalog.current.items():
        history, avoided = revisions.history_of(snapshot, pool), {current.name, *catalog.avoided(pool)}
        worker = next((w for w in revisions.sound_workers(snapshot, pool) if w.revision not in avoided), None)
        if worker is None:
            continue
        if worker.revision in history.stored:
            if promote and worker.running and history.good[-1:] != (worker.revision,):
                notes.append(catalog.note(pool, good=True) | {"revision": worker.revision})
        elif not history.good:
            revision = catalog.load(pool, worker.revision or "") or await _reconstruct(catalog, visit, agent, worker)
            if revision and revision.name not in avoided:
                notes.append(catalog.note(pool, revision, good=True))
    if notes:
        await agent.note_pools(notes)
