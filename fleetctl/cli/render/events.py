"""The table of `events`."""

import time
from collections.abc import Sequence

from fleetctl.cli.render.lines import Cell, Line
from fleetctl.cli.render.tables import table
from fleetctl.store.history import Event
from fleetctl.text import plain

_STYLES = {"start": "green", "back": "green", "stop": "yellow", "idle": "yellow", "job_done": "green"}
_STYLES |= dict.fromkeys(("job_resumed", "joined"), "green")
_STYLES |= dict.fromkeys(("copy", "setup", "drain", "undrain", "digest"), "")


def event_table(events: Sequence[Event], width: int | None) -> list[Line]:
    rows: list[list[Cell]] = [
        [
            time.strftime("%b %d %H:%M:%S", time.localtime(event.at)),
            [(event.kind, _STYLES.get(event.kind, "red"))],
            event.worker or event.host or "",
            plain(event.message),
        ]
        for event in events
    ]
    return table(["WHEN", "EVENT", "ON", "WHAT"], rows, width) if rows else [[("No events.", "")]]
