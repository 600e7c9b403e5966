"""Asking the user before a command does something costly."""

import signal
import sys
from collections.abc import Callable

import click

from fleetctl.cli.invocation import current
from fleetctl.cli.render.lines import Line
from fleetctl.cli.render.screen import Screen
from fleetctl.errors import UsageError


def approved(what: str, describe: Callable[[int | None], list[Line]], yes: bool, dry_run: bool, quiet: bool) -> bool:
    """Show what is about to happen, and ask. `what` says why that is needed, for when there is no terminal."""
    asks = not (yes or dry_run)
    with current().without_bar():
        if asks or not (quiet or current().as_json):
            screen = Screen(stderr=not dry_run)
            screen.show([*describe(screen.width), []])
        if asks and not (sys.stdin and sys.stdin.isatty()):
            raise UsageError("usage", f"{what}, and there is no terminal to ask on", "add --yes")
        return not asks or _ask()


def _ask() -> bool:
    # asyncio's own handler would keep Ctrl-C waiting until the question is answered.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return click.confirm("Go on?", err=True)
    except click.Abort:
        click.echo(err=True)
        raise
    finally:
        signal.signal(signal.SIGINT, handler)
