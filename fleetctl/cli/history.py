"""Printing the journal's events."""

import fnmatch
import time

from fleetctl import inventory, journal
from fleetctl.cli.draw.screen import Cell, Screen
from fleetctl.cli.draw.tables import table
from fleetctl.cli.options import Names, given
from fleetctl.cli.running import print_listing
from fleetctl.text import plain

_STYLES = {"start": "green", "back": "green", "stop": "yellow", "idle": "yellow", "job_done": "green"}
_STYLES |= dict.fromkeys(("copy", "setup", "drain", "undrain"), "")


def _concerns(event: journal.Event, patterns: Names) -> bool:
    return any(fnmatch.filter([event.host or "", event.worker or ""], pattern) for pattern in patterns)


def print_events(patterns: Names, most: int, since_s: float | None, as_json: bool) -> None:
    with journal.opened(inventory.find(given.get("inventory"))) as book:
        events = [event for event in book.events() if not patterns or _concerns(event, patterns)]
    if since_s is not None:
        events = [event for event in events if event.at >= time.time() - since_s]
    events = events[-most:]
    if as_json:
        print_listing(events=events)
        return
    rows: list[list[Cell]] = [
        [
            time.strftime("%b %d %H:%M:%S", time.localtime(event.at)),
            [(event.kind, _STYLES.get(event.kind, "red"))],
            event.worker or event.host or "",
            plain(event.message),
        ]
        for event in events
    ]
    screen = Screen()
    screen.show(table(["WHEN", "EVENT", "ON", "WHAT"], rows, screen.width) if rows else [[("No events.", "")]])
