"""Decide which revisions of a pool are rejected, which one to go back to, and which workers have old secrets."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence

from fleetctl.inventory.pool import Pool
from fleetctl.inventory.program import digest
from fleetctl.model import ObservedWorker, PoolHistory, SecretChanges, Snapshot, Verdict

Verdicts = Mapping[str, Verdict]
"""By revision."""
_KEPT_VERDICTS = 50


def merged(first: Verdicts, second: Verdicts) -> dict[str, Verdict]:
    """The later verdict on each revision. Between two with the same serial, the rejection wins."""
    ordered = sorted((*first.items(), *second.items()), key=lambda item: (item[1].serial, item[1].rejected))
    latest = sorted(dict(ordered).items(), key=lambda item: item[1].serial)
    return dict(latest[-_KEPT_VERDICTS:])


def settings_of(pool: Pool) -> str:
    """A digest of the keys that can make a rollout fail, but that outdate no worker."""
    return digest(pool.setup, pool.ready)


def rejected(verdicts: Verdicts) -> set[str]:
    return {revision for revision, verdict in verdicts.items() if verdict.rejected}


def rejects(verdicts: Verdicts, revision: str | None, pool: Pool) -> bool:
    """Whether the inventory's revision is rejected. Correcting its `setup` or `ready` ends the rejection."""
    verdict = verdicts.get(revision or "")
    return verdict is not None and verdict.rejected and verdict.settings in ("", settings_of(pool))


def history_of(snapshot: Snapshot, pool: str) -> PoolHistory:
    return snapshot.pools.get(pool) or PoolHistory()


def sound_workers(snapshot: Snapshot, pool: str) -> list[ObservedWorker]:
    """The pool's workers that have not been failing: the running ones first, and among those the oldest.

    On a host that knows no good revision, a worker that has crashed and runs again counts too, after the others. The
    host must still have its revision's files, since those are what its keeper started it with.
    """
    history = history_of(snapshot, pool)

    def has_recovered(worker: ObservedWorker) -> bool:
        return worker.state == "running" and not history.good and history.installed in (None, worker.revision)

    workers = (w for w in snapshot.workers if w.pool == pool and w.revision and (not w.failures or has_recovered(w)))
    return sorted(workers, key=lambda worker: (worker.failures > 0, not worker.running, worker.launched_at or 0))


def fallbacks(snapshot: Snapshot, pool: str, remembered: Sequence[str], avoided: Collection[str]) -> list[str]:
    """The revisions that a host could go back to, best first.

    Those are the ones that were good there, then those of its sound workers, which an older release may have started,
    and then the ones that the controller remembers as good, which is all that a new host has.
    """
    at_work = (worker.revision or "" for worker in sound_workers(snapshot, pool))
    names = dict.fromkeys([*reversed(history_of(snapshot, pool).good), *at_work, *reversed(remembered)])
    return [name for name in names if name not in avoided]


def present_revision(snapshots: Iterable[Snapshot], pool: str, verdicts: Verdicts, newest: str | None) -> str | None:
    """The revision that `rollback` should leave. `newest` is the inventory's.

    While a rejected revision still has workers, it is that one, so that a second `rollback` finishes an interrupted
    one instead of going back further. In a fleet that is partly rolled out, it is the later revision.
    """
    counts, orders = collections.Counter[str](), []
    for snapshot in snapshots:
        workers = (worker for worker in snapshot.workers if worker.pool == pool and worker.state != "stopped")
        counts.update(worker.revision for worker in workers if worker.revision)
        history = history_of(snapshot, pool)
        orders.append([*history.good, *(name for name in history.stored if name not in history.good)])
    superseded = {name for order in orders for name in [name for name in order if name in counts][:-1]}
    refused = rejected(verdicts)
    return max(counts, key=lambda r: (r in refused, r not in superseded, r == newest, counts[r], r), default=None)


def workers_with_old_secrets(
    snapshot: Snapshot, pools: Mapping[str, Pool], changes: SecretChanges, now: float
) -> frozenset[str]:
    """The workers that were launched before this controller changed one of their secrets. `now` is the count's time."""

    def is_old(worker: ObservedWorker) -> bool:
        names = pools[worker.pool].secrets if worker.pool and worker.pool in pools else ()
        changed_at = max((changes.changed_at[name] for name in names if name in changes.changed_at), default=None)
        if changed_at is None or worker.launched_at is None:
            return False
        controller, _, stamp = (worker.secret_stamp or "").partition(" ")
        if controller == changes.controller and stamp.replace(".", "", 1).isdecimal():
            return float(stamp) < changed_at
        # Another controller's stamp means nothing here. Ages can be compared, though the two clocks may differ.
        return snapshot.clock_s - worker.launched_at > now - changed_at

    return frozenset(worker.name for worker in snapshot.workers if is_old(worker))
