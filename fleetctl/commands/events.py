"""List the events that this controller has recorded for an inventory."""

import fnmatch
import time
from collections.abc import Sequence
from pathlib import Path

from fleetctl.errors import UsageError
from fleetctl.inventory.selectors import split
from fleetctl.store import history
from fleetctl.store.history import Event


def list_events(inventory_path: Path, patterns: Sequence[str], limit: int, since_s: float | None) -> list[Event]:
    """Return the latest `limit` events, oldest first.

    `patterns` are globs for the name of a host or a worker, and `!` before one excludes.
    `since_s` leaves out events older than that many seconds.
    """
    included, excluded = split(patterns)
    if tag := next((pattern for pattern in excluded if pattern.startswith("tag:")), None):
        raise UsageError("usage", f"events have no tags, so !{tag} would exclude nothing", "exclude names or globs")
    with history.opened(inventory_path) as records:
        events = [event for event in records.events() if not included or _matches(event, included)]
    events = [event for event in events if not _matches(event, excluded)]
    if since_s is not None:
        earliest = time.time() - since_s
        events = [event for event in events if event.at >= earliest]
    return events[-limit:]


def _matches(event: Event, patterns: Sequence[str]) -> bool:
    return any(fnmatch.filter([event.host or "", event.worker or ""], pattern) for pattern in patterns)
