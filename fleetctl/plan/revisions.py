"""Decide which revisions of a pool are rejected, which one to go back to, and which workers have old secrets."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence

from fleetctl.inventory.pool import Pool
from fleetctl.inventory.program import digest
from fleetctl.model import ObservedWorker, PoolHistory, SecretChanges, Snapshot, Verdict
from fleetctl.plan import subjects

Verdicts = Mapping[str, Verdict]
"""By subject, which is a revision unless overrides have changed a host's variables."""
_KEPT_VERDICTS = 50
_JUST_LAUNCHED_S = 10.0


def merged(first: Verdicts, second: Verdicts) -> dict[str, Verdict]:
    """The later verdict on each revision. Between two with the same serial, the rejection wins."""
    ordered = sorted((*first.items(), *second.items()), key=lambda item: (item[1].serial, item[1].rejected))
    latest = sorted(dict(ordered).items(), key=lambda item: item[1].serial)
    return dict(latest[-_KEPT_VERDICTS:])


def settings_of(pool: Pool, with_overrides: bool = False) -> str:
    """A digest of the keys that can make a rollout fail, but that the shared part of a revision's name leaves out."""
    overriding = [[override.env for override in pool.overrides if override.env]] if with_overrides else []
    return digest(pool.setup, pool.ready, *overriding)


def rejected(verdicts: Verdicts) -> set[str]:
    return {revision for revision, verdict in verdicts.items() if verdict.rejected}


def rejects(verdicts: Verdicts, revision: str | None, pool: Pool) -> bool:
    """Whether the inventory's revision is rejected. Correcting its `setup` or `ready` ends the rejection.

    So does correcting an overriding `env`, if the host that failed had one.
    """
    verdict = verdicts.get(revision or "")
    return (
        verdict is not None
        and verdict.rejected
        and verdict.settings in ("", settings_of(pool), settings_of(pool, with_overrides=True))
    )


def history_of(snapshot: Snapshot, pool: str) -> PoolHistory:
    return snapshot.pools.get(pool) or PoolHistory()


def sound_workers(snapshot: Snapshot, pool: str) -> list[ObservedWorker]:
    """The pool's workers that have not been failing: the running ones first, and among those the oldest.

    On a host that knows no good revision, a worker that has crashed and runs again counts too, after the others. The
    host must still have its revision's files, since those are what its keeper started it with. Workers that may have
    loaded another revision's files come last.
    """
    history = history_of(snapshot, pool)

    def has_recovered(worker: ObservedWorker) -> bool:
        # `installed` stays as it is when a later revision has the same files.
        earlier = history.stored[: history.stored.index(worker.revision)] if worker.revision in history.stored else ()
        return worker.state == "running" and not history.good and history.installed in (None, worker.revision, *earlier)

    of_pool = [worker for worker in snapshot.workers if worker.pool == pool and worker.revision]
    failing = {worker.revision for worker in of_pool if worker.failures and not worker.running}

    def is_too_new(worker: ObservedWorker) -> bool:
        """It has yet to start, or it has only just been launched, and other workers of its revision are down."""
        is_young = worker.launched_at is not None and snapshot.clock_s - worker.launched_at < _JUST_LAUNCHED_S
        return worker.state == "starting" or (is_young and worker.revision in failing.difference(history.good))

    workers = (w for w in of_pool if not is_too_new(w) and (not w.failures or has_recovered(w)))
    return sorted(
        workers, key=lambda w: (history.doubts(w.revision), w.failures > 0, not w.running, w.launched_at or 0)
    )


def fallbacks(snapshot: Snapshot, pool: str, remembered: Sequence[str], avoided: Collection[str]) -> list[str]:
    """The revisions that a host could go back to, best first.

    Those are the ones that were good there, then those of its sound workers, which an older release may have started,
    and then the ones that the controller remembers as good, which is all that a new host has.
    """
    at_work = (worker.revision or "" for worker in sound_workers(snapshot, pool))
    names = dict.fromkeys([*reversed(history_of(snapshot, pool).good), *at_work, *reversed(remembered)])
    return [name for name in names if name not in avoided]


def proven_instead(snapshot: Snapshot, pool: str, revision: str) -> str | None:
    """The host's last good revision, if this one has never been good there."""
    good = history_of(snapshot, pool).good
    return good[-1] if good and revision not in good else None


def was_only_tried(snapshots: Sequence[Snapshot], pool: str, shared: str) -> bool:
    """Whether a shared revision was started somewhere, has been good nowhere, and has no worker left."""
    histories = [history_of(snapshot, pool) for snapshot in snapshots]
    workers = (w for snapshot in snapshots for w in snapshot.workers if w.pool == pool and w.state != "stopped")
    kept = [*(name for history in histories for name in history.good), *(w.revision or "" for w in workers)]
    stored = (name for history in histories for name in history.stored)
    return shared in map(subjects.shared_part, stored) and shared not in map(subjects.shared_part, kept)


def known_revisions(snapshot: Snapshot | None, pool: str) -> set[str]:
    """Every revision that a host's workers or records name."""
    if snapshot is None:
        return set()
    history, of_workers = history_of(snapshot, pool), (w.revision for w in snapshot.workers if w.pool == pool)
    return {name for name in (*history.good, *history.stored, history.installed, *of_workers) if name}


def to_leave(snapshots: Sequence[Snapshot], pool: str, verdicts: Verdicts, newest: str | None) -> set[str]:
    """The subjects that `rollback` should reject. `newest` is the shared part of the inventory's revision.

    If the latest change on some hosts was to their own variables alone, that is taken back, and other hosts stay as
    they are. As with a shared revision, an interrupted rollback is finished first. A revision that was put back
    without being rejected is the latest change, since timers would start it again, so that alone is rejected.
    """
    shared, refused = present_revision(snapshots, pool, verdicts, newest), rejected(verdicts)
    if newest and not refused & {newest, shared} and was_only_tried(snapshots, pool, newest):
        return {newest}
    if shared is None or shared in refused:
        return {shared} if shared else set()
    unfinished, steps = set[str](), set[tuple[str, str]]()
    for snapshot in snapshots:
        running = {w.revision or "" for w in snapshot.workers if w.pool == pool and w.state != "stopped"}
        avoided = subjects.bound(refused, known_revisions(snapshot, pool), snapshot, pool)
        history = history_of(snapshot, pool)
        order = [*history.good, *(name for name in history.stored if name not in history.good)]
        here = sorted((name for name in running if subjects.shared_part(name) == shared), key=[*order, *running].index)
        unfinished.update(s for name in here for s in subjects.subjects(name, snapshot, pool) if s in refused)
        earlier = fallbacks(snapshot, pool, (), {*avoided, *here[-1:]})
        if here and earlier and subjects.shared_part(earlier[0]) == shared:
            steps.add((here[-1], earlier[0]))
    leaving, targets = set[str](), set[str]()
    for revision, target in sorted(steps, reverse=True):
        # What one host goes back to cannot be rejected for another at the same time.
        if revision not in targets and target not in leaving:
            leaving.add(revision)
            targets.add(target)
    return unfinished or set(map(subjects.of_leaving, leaving)) or {shared}


def present_revision(snapshots: Iterable[Snapshot], pool: str, verdicts: Verdicts, newest: str | None) -> str | None:
    """The shared part of the revision that the workers run. `newest` is the inventory's.

    While a rejected revision still has workers, it is that one, so that a second `rollback` finishes an interrupted
    one instead of going back further. In a fleet that is partly rolled out, it is the later revision.
    """
    counts, orders = collections.Counter[str](), []
    for snapshot in snapshots:
        workers = (worker for worker in snapshot.workers if worker.pool == pool and worker.state != "stopped")
        counts.update(subjects.shared_part(worker.revision) for worker in workers if worker.revision)
        history = history_of(snapshot, pool)
        good = list(dict.fromkeys(map(subjects.shared_part, reversed(history.good))))[::-1]
        orders.append(list(dict.fromkeys([*good, *map(subjects.shared_part, history.stored)])))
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
