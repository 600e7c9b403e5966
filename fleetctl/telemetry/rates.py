"""Workers' rates, from the counters in their logs and the samples in the journal."""

import collections
import contextlib

from fleetctl.errors import FleetError
from fleetctl.model import ObservedWorker
from fleetctl.plan.names import name_order
from fleetctl.session.session import Session
from fleetctl.store import history
from fleetctl.text import some

Rates = dict[tuple[str, str], float | None]
"""Units an hour, by host and worker."""
_SHORTEST_WINDOW_S = 1.0


def rate_per_hour(worker: ObservedWorker, earlier: tuple[float, float] | None) -> float | None:
    """`earlier` is the age in seconds and the count of an earlier sample. The longer window gives the steadier rate."""
    if worker.count is None:
        return None
    seconds, before = earlier if earlier and earlier[1] <= worker.count else (0.0, 0.0)
    age_s = worker.age_s or 0
    if worker.first_count is not None and (age_s < history.SAMPLES_KEPT_S or seconds < history.SAMPLE_EVERY_S):
        seconds, before = age_s, worker.first_count
    return max(0, worker.count - before) / seconds * 3600 if seconds >= _SHORTEST_WINDOW_S else None


def progress_notes(session: Session) -> list[str]:
    """Say which workers have no rate because their pool's pattern gave no answer."""
    names: dict[str, list[str]] = collections.defaultdict(list)
    for visit in session.visits:
        for worker in session.selection.workers(visit.host, visit.snapshot) if visit.snapshot else ():
            if problem := worker.progress_problem:
                names[f"in the pool {worker.pool}, {problem.message}; {problem.fix}."].append(worker.name)
    return [f"No rate for {some(sorted(found, key=name_order), 3)}: {why}" for why, found in names.items()]


def sample_rates(session: Session) -> Rates:
    """Store the running workers' counters in the journal, and compare them with the earlier samples."""
    counting = {
        f"{visit.snapshot.account} {worker.name} {worker.pid}": (visit.host.name, worker)
        for visit in session.visits
        if visit.snapshot
        for worker in visit.snapshot.workers
        if worker.count is not None and worker.running
    }
    earlier: dict[str, tuple[float, float]] = {}
    if counting:
        counts = {key: worker.count or 0 for key, (_, worker) in counting.items()}
        # Without a journal there is still the average since each start.
        with contextlib.suppress(FleetError), history.opened() as journal:
            earlier = journal.sample(counts, session.clock.time())
    return {(host, worker.name): rate_per_hour(worker, earlier.get(key)) for key, (host, worker) in counting.items()}
