"""Removing the old logs of detached controllers, and the revisions that nothing needs, from the state folder.

All inventories share the folder, so a frozen file stays while any of them refers to it. If something that may refer to
one cannot be read, they all stay.
"""

import contextlib
import os
import re
from collections.abc import Collection

from fleetctl import files, local_keeper
from fleetctl.agent.sweep import Sweep
from fleetctl.cleaning import needs
from fleetctl.errors import FleetError
from fleetctl.plan.subjects import shared_part
from fleetctl.report import Problem
from fleetctl.session.session import Session
from fleetctl.store import collected, pools, tree_locks, trees


def clean_state_folder(session: Session, sweep: Sweep) -> None:
    if not files.state_folder().exists():
        return
    present = {trees.name_of(listed) for listed in session.pool_files.files.values()}
    try:
        with tree_locks.none_added(sweep.dry_run):
            # A command refers to a tree before it lets go of it, so the locks are read first.
            in_use = tree_locks.in_use()
            of_jobs = needs.of_jobs(session.inventory.path)
            _controller_logs(sweep, of_jobs.labels)
            _delivery_records(sweep, of_jobs.keys)
            of_pools = _pool_revisions(session, sweep)
            kept = _trees(sweep, {*present, *in_use, *of_jobs.trees, *of_pools})
            if in_use - kept:
                session.notes.append(
                    "Another command is freezing files, so their contents are left for the next `clean`."
                )
            else:
                _contents(sweep, {digest for name in kept for digest in trees.digests_of(name)})
    except (FleetError, OSError) as error:
        cause = error.problem() if isinstance(error, FleetError) else Problem("file", str(error), fix="check that path")
        message = f"the controller's frozen files are kept: {cause.message}"
        session.problems.append(Problem(cause.code, message, fix=cause.fix))


def _controller_logs(sweep: Sweep, labels: Collection[str]) -> None:
    folder = files.state_folder() / "controllers"
    for name in sweep.names_in(str(folder)):
        is_of_a_scheduler = re.fullmatch(r"queue-[0-9a-f]{16}\.log", name)
        if name.endswith(".log") and not is_of_a_scheduler and re.sub(r"(\.then\+\w+)?\.log$", "", name) not in labels:
            sweep.remove("logs", str(folder / name))


def _delivery_records(sweep: Sweep, needed: Collection[str]) -> None:
    """What `collect` and a `then` on the controller have noted. A name begins with a job's owner or a run's key."""
    for folder in (collected.folder(), local_keeper.folder()):
        for name in sweep.names_in(str(folder)):
            if name.partition(".")[0] not in needed:
                sweep.remove("records", str(folder / name))


def _pool_revisions(session: Session, sweep: Sweep) -> set[str | None]:
    """Remove this inventory's unused ones. Returns the trees of those that stay, and of other inventories' too."""
    store, removed = pools.PoolStore(session.inventory.path), set()
    if any(map(os.path.islink, (store.folder, store.folder.parent))) or not store.folder.exists():
        return set(pools.stored_trees().values())
    with contextlib.nullcontext() if sweep.dry_run else store.locked():
        stored, remembered, unsure = pools.stored_trees(), store.read(), set()
        needed = {pool: needs.of_pool(session, pool) for pool in remembered}
        for path in (path for path in stored if path.parent == store.folder):
            pool, _, name = path.stem.rpartition("+")
            if pool in remembered and name not in (
                *remembered[pool].good,
                *map(shared_part, remembered[pool].verdicts),
            ):
                if (names := needed[pool]) is None:
                    unsure.add(pool)
                elif name not in names and sweep.remove("revisions", str(path)):
                    removed.add(path)
    session.notes += [
        f"The old revisions of the pool {pool} are kept, because not all of its hosts and files were read."
        for pool in sorted(unsure)
    ]
    return {tree for path, tree in stored.items() if path not in removed}


def _trees(sweep: Sweep, needed: Collection[str | None]) -> set[str]:
    """Returns the names of those that stay."""
    folder, kept = trees.folder() / "trees", set()
    names = [name.removesuffix(".json") for name in files.names_in(folder) if re.fullmatch(r"[0-9a-f]+\.json", name)]
    for name in names:
        trees.digests_of(name)  # One that cannot be read may be of a newer format, which other records refer to.
    for name in names:
        lock = tree_locks.lock_file(name)
        recent = lock.exists() and lock.stat().st_mtime >= sweep.before
        linked = folder.is_symlink() or folder.parent.is_symlink()
        if name in needed or recent or linked or not sweep.remove("revisions", str(folder / f"{name}.json")):
            kept.add(name)
        elif not sweep.dry_run:
            lock.unlink(missing_ok=True)
    return kept


def _contents(sweep: Sweep, needed: Collection[str]) -> None:
    """A frozen file has a fixed mtime, so its age is that of its last change of status."""
    objects = trees.folder() / "objects"
    for prefix in () if objects.parent.is_symlink() else sweep.names_in(str(objects)):
        for name in sweep.names_in(str(objects / prefix)) if re.fullmatch(r"[0-9a-f]{2}", prefix) else ():
            path, found = objects / prefix / name, re.fullmatch(r"([0-9a-f]{16,})(\.\d+)?", name)
            if found and found[1] not in needed and path.lstat().st_ctime < sweep.before:
                sweep.remove("revisions", str(path))
