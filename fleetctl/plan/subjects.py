"""What a verdict is about, and so which hosts it binds.

A revision's name is a hash that all of a pool's hosts share. Where overrides change `env`, a dash and a hash of those
variables follow. A verdict on the shared part binds every host, whatever its variables, because bad code is bad
everywhere. A verdict on a change of variables alone binds only the hosts that make that change: a host that fails
without its override says nothing against the hosts that never had one.
"""

from collections.abc import Collection, Iterable

from fleetctl.model import Snapshot

_FAILED = ".failed"
"""A host failed when its variables changed to this revision's. Hosts that run it well already may go on."""
_LEFT = ".left"
"""A person rolled back from this revision's variables. Hosts that have had no others keep them."""


def shared_part(revision: str) -> str:
    """This takes a verdict's subject as well as a revision."""
    return revision.partition(".")[0].partition("-")[0]


def is_shared(subject: str) -> bool:
    return shared_part(subject) == subject


def _run_well(snapshot: Snapshot | None, pool: str) -> list[str]:
    """The revisions that have been good on a host, newest last. Failing that, those of its workers that do not fail."""
    if snapshot is None:
        return []
    if pool in snapshot.pools and snapshot.pools[pool].good:
        return list(snapshot.pools[pool].good)
    workers = sorted(
        (w for w in snapshot.workers if w.pool == pool and not w.failures), key=lambda w: w.launched_at or 0
    )
    return [worker.revision for worker in reversed(workers) if worker.revision]


def subjects(revision: str, snapshot: Snapshot | None, pool: str) -> list[str]:
    """The subjects of all the verdicts that would bind this host, if it were to start the revision."""
    shared = shared_part(revision)
    alike = [name for name in _run_well(snapshot, pool) if shared_part(name) == shared]
    is_new = alike[-1] != revision if alike else revision != shared
    had_others = any(name != revision for name in alike)
    return [shared, *([revision + _FAILED] if is_new else []), *([revision + _LEFT] if had_others else [])]


def bound(chosen: Collection[str], revisions: Iterable[str], snapshot: Snapshot | None, pool: str) -> set[str]:
    """Those of the revisions that verdicts on the chosen subjects would keep from this host."""
    return {name for name in revisions if any(subject in chosen for subject in subjects(name, snapshot, pool))}


def of_change(previous: str | None, revision: str) -> str:
    """The subject to blame when a host fails on its way from one revision to another."""
    only_variables = previous is not None and previous != revision and shared_part(previous) == shared_part(revision)
    return revision + _FAILED if only_variables else shared_part(revision)


def of_leaving(revision: str) -> str:
    """The subject to reject when hosts go back from a revision to one that differs only in their own variables."""
    return revision + _LEFT
