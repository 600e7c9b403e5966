"""List the events that this controller has recorded for an inventory."""

import fnmatch
import time
from collections.abc import Sequence
from pathlib import Path

from fleetctl.store import history
from fleetctl.store.history import Event


def list_events(inventory_path: Path, patterns: Sequence[str], limit: int, since_s: float | None) -> list[Event]:
    """Return the latest `limit` events, oldest first.

    `patterns` are globs for the name of a host or a worker. `since_s` leaves out events older than that many seconds.
    """
    with history.opened(inventory_path) as records:
        events = [event for event in records.events() if not patterns or _matches(event, patterns)]
    if since_s is not None:
        earliest = time.time() - since_s
        events = [event for event in events if event.at >= earliest]
    return events[-limit:]


def _matches(event: Event, patterns: Sequence[str]) -> bool:
    return any(fnmatch.filter([event.host or "", event.worker or ""], pattern) for pattern in patterns)
