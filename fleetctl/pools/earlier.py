"""Finding the revision that a host should go back to.

A host is someone else's machine. So a definition that it has stored is used on that host alone, and gets no secret
that the inventory's pool does not name.
"""

from collections.abc import Collection

from msgspec.structs import replace

from fleetctl.agent.messages import DescribeFiles
from fleetctl.inventory.pool import Pool
from fleetctl.model import Host, LocalFile, ObservedWorker
from fleetctl.plan import revisions
from fleetctl.plan.subjects import shared_part
from fleetctl.pools.catalog import Catalog
from fleetctl.pools.revision import Revision
from fleetctl.remote.client import AgentClient
from fleetctl.remote.launch_spec import workdir_of
from fleetctl.report import Problem
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit


async def find_earlier(
    session: Session, catalog: Catalog, visit: Visit, agent: AgentClient, pool: str, lost: Collection[str] = ()
) -> Revision | Problem:
    """The last good revision for this host, or why there is none. Nobody has the files of the `lost` ones."""
    snapshot, avoided = visit.snapshot, {*catalog.avoided(pool, visit), *lost}
    assert snapshot
    today, why = session.pools[pool].on(visit.host), "neither the host nor this controller has a good one"
    workers = {worker.revision: worker for worker in revisions.sound_workers(snapshot, pool)}
    for name in revisions.fallbacks(snapshot, pool, catalog.good_on(pool, visit.host), avoided):
        if revision := _load(catalog, today, visit.host, name):
            return revision
        if name in revisions.history_of(snapshot, pool).stored:
            revision = Revision.from_definition(today, await agent.read_definition(pool, name) or b"")
            if revision is None or revision.name != name:
                why = f"the host's definition of revision {name} is damaged"
            elif set(revision.pool.secrets) <= set(today.secrets):
                # The controller may have files that the host has not kept.
                shared = catalog.load(pool, shared_part(name))
                return replace(revision, files=shared.files) if shared else revision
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


def files_of_other_pools(catalog: Catalog, visit: Visit, pool: str) -> list[DescribeFiles]:
    """What the last good revision of each other pool ships to this host.

    If this controller has not stored that revision, the inventory's files stand in for it.
    """
    found: list[DescribeFiles] = []
    for other, current in catalog.current.items():
        if other == pool or visit.snapshot is None:
            continue
        avoided = catalog.avoided(other, visit)
        if good := [name for name in revisions.history_of(visit.snapshot, other).good if name not in avoided]:
            revision = catalog.load(other, shared_part(good[-1])) or current
            folder = workdir_of(revision.pool.on(visit.host), visit.host)
            found.append({"folder": folder, "names": [file.name for file in revision.files]})
    return found


def _load(catalog: Catalog, today: Pool, host: Host, name: str) -> Revision | None:
    """The controller's copy of a revision, if that has no overriding variables or has today's."""
    shared = catalog.load(today.name, shared_part(name))
    if shared is None:
        return None
    here = shared.on(host)
    if here.name == name:
        return here
    return Revision.from_settings(today, shared.settings, shared.files) if shared.name == name else None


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
    # That release had no overrides, so its workers have the pool's own variables.
    revision = Revision.from_settings(current.pool.on(visit.host), current.settings, files)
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
    for pool, shared in catalog.current.items():
        current = shared.on(visit.host)
        history, avoided = revisions.history_of(snapshot, pool), {current.name, *catalog.avoided(pool, visit)}
        sound = [worker for worker in revisions.sound_workers(snapshot, pool) if worker.revision not in avoided]
        # The last good revision stays that while the host has its files, and a worker runs well on them.
        if not sound or any(w.running and history.good[-1:] == (w.revision,) == (history.installed,) for w in sound):
            continue
        worker = sound[0]
        if worker.revision in history.stored:
            is_proof = worker.running and not history.doubts(worker.revision)
            if promote and is_proof and history.good[-1:] != (worker.revision,):
                notes.append(catalog.note(pool, good=True) | {"revision": worker.revision, "started_earlier": True})
        elif not history.good:
            revision = _load(catalog, current.pool, visit.host, worker.revision or "")
            revision = revision or await _reconstruct(catalog, visit, agent, worker)
            if revision and revision.name not in avoided:
                notes.append(catalog.note(pool, revision, good=True))
    if notes:
        await agent.note_pools(notes)
