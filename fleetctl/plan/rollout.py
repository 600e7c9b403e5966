"""Decide the order of a rollout, whether its new workers are still healthy, and which workers to put back."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from fleetctl.model import ObservedWorker, PoolHistory, Snapshot
from fleetctl.plan.names import name_order

T = TypeVar("T")


def order(worker: ObservedWorker, wanted: str | None) -> tuple[bool, ...]:
    """A sort key that puts the best canary first.

    A worker of another revision tests the change. One that is broken already is the cheapest to try it on. A finished
    one goes last, since it may have no work left to show that it is healthy.
    """
    broken = worker.state in ("backoff", "failed", "lost") or worker.failures > 0
    return worker.revision == wanted, not broken, worker.state == "finished"


def in_order(workers: Iterable[ObservedWorker], wanted: Callable[[ObservedWorker], str | None]) -> list[ObservedWorker]:
    return sorted(workers, key=lambda w: (order(w, wanted(w)), name_order(w.name)))


def batches(queues: Sequence[Sequence[T | None]], size: int | None) -> list[list[T]]:
    """Take one from each host's queue at a time, or `size` in all. None stands for one that has had its turn."""
    rounds = [[entry for entry in row if entry is not None] for row in itertools.zip_longest(*queues)]
    if size is None:
        return list(filter(None, rounds))
    entries = [entry for row in rounds for entry in row]
    return [entries[start : start + size] for start in range(0, len(entries), size)]


def is_untested(worker: ObservedWorker, history: PoolHistory) -> bool:
    """Whether it is failing on a revision that has never been good on its host, where another one has.

    That is what an interrupted rollout leaves, or a timer that met a bad edit first.
    """
    failing = worker.failures > 0 and worker.state != "stopped"
    return failing and bool(history.good) and worker.revision not in (None, *history.good)


def deaths(snapshot: Snapshot, watched: Mapping[str, float | None]) -> list[ObservedWorker]:
    """The watched workers, given by name and launch time, whose command has ended by itself since it was launched."""
    ours = (w for w in snapshot.workers if w.name in watched and w.launched_at == watched[w.name])
    return [w for w in ours if w.state != "stopped" and (w.restarts or w.state in ("backoff", "failed", "finished"))]


def to_put_back(
    before: Snapshot, now: Snapshot, pool: str, failed: Collection[str], replaced: Collection[str], sent_files: bool
) -> list[ObservedWorker]:
    """The workers of a pool that must be replaced when a host goes back from the `failed` revisions.

    Those are the ones that run one, and the ones that the rollout stopped and could not start. If the host was sent
    files, so is any worker that has ended or restarted since `before`, because it may have loaded them.
    """
    earlier = {worker.name: worker for worker in before.workers if worker.running}

    def is_affected(worker: ObservedWorker) -> bool:
        if worker.revision in failed or (worker.name in replaced and worker.state == "lost"):
            return True
        was = earlier.get(worker.name)
        return sent_files and was is not None and not was.adopted and was.pid not in (None, worker.pid)

    return [w for w in now.workers if w.pool == pool and w.state != "stopped" and is_affected(w)]
