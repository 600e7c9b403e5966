"""Workers' rates, from the counters in their logs and the samples in the journal."""

import contextlib
import time

from fleetctl import journal
from fleetctl.errors import FleetError
from fleetctl.fleet.engine import Pass
from fleetctl.model import ObservedWorker

_SHORTEST_WINDOW_S = 1.0


def rate_per_hour(worker: ObservedWorker, earlier: tuple[float, float] | None) -> float | None:
    """`earlier` is how many seconds ago this run had which count. A longer window gives the steadier figure."""
    if worker.count is None:
        return None
    seconds, before = earlier if earlier and earlier[1] <= worker.count else (0.0, 0.0)
    age_s = worker.age_s or 0
    if worker.first_count is not None and (age_s < journal.SAMPLES_KEPT_S or seconds < journal.SAMPLE_EVERY_S):
        seconds, before = age_s, worker.first_count
    return max(0, worker.count - before) / seconds * 3600 if seconds >= _SHORTEST_WINDOW_S else None


def measure(run: Pass) -> dict[tuple[str, str], float | None]:
    """Units an hour, by host and worker."""
    counting = {
        f"{visit.snapshot.account} {worker.name} {worker.pid}": (visit.host.name, worker)
        for visit in run.visits
        if visit.snapshot
        for worker in visit.snapshot.workers
        if worker.count is not None and worker.running
    }
    earlier: dict[str, tuple[float, float]] = {}
    if counting:
        # Without a journal there is still the average since each start.
        with contextlib.suppress(FleetError), journal.opened() as book:
            earlier = book.sample({key: worker.count or 0 for key, (_, worker) in counting.items()}, time.time())
    return {(host, worker.name): rate_per_hour(worker, earlier.get(key)) for key, (host, worker) in counting.items()}
