"""`events`."""

from fleetctl.cli.context import inventory_path
from fleetctl.cli.invocation import Names, current
from fleetctl.cli.output import print_listing
from fleetctl.cli.render.events import event_table
from fleetctl.cli.render.screen import Screen
from fleetctl.commands.events import list_events


def print_events(patterns: Names, limit: int, since_s: float | None) -> None:
    events = list_events(inventory_path(), patterns, limit, since_s)
    if current().as_json:
        print_listing(events=events)
    else:
        screen = Screen()
        screen.show(event_table(events, screen.width))
