"""Each waiting job's place in the queue."""

from collections.abc import Sequence
from pathlib import Path

from fleetctl.jobs.queueing import has_controller
from fleetctl.store.jobs import JobEntry, JobStore


def places_in_the_queue(store: JobStore, inventory: Path, entries: Sequence[JobEntry] | None = None) -> dict[str, int]:
    """By owner, from 1. A job has one while it has waiting tasks, and is queued or has a controller of its own."""
    queued = store.queued()
    unended = (entry for entry in (store.jobs() if entries is None else entries) if entry.announced is None)
    active = [entry for entry in unended if entry.owner in queued or has_controller(inventory, entry.label)]
    counts = store.counts(active)
    waiting = sorted((entry for entry in active if counts[entry.owner].get("waiting")), key=lambda entry: entry.rank)
    return {entry.owner: place for place, entry in enumerate(waiting, 1)}
