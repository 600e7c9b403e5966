"""`secret set`, `secret import`, `secret rm` and `secret list`. They also work before there is an inventory."""

import asyncio
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import click

from fleetctl import files
from fleetctl.cli.context import load_inventory_if_any
from fleetctl.cli.invocation import current
from fleetctl.cli.output import print_listing
from fleetctl.cli.render.lines import Cell
from fleetctl.cli.render.screen import Screen
from fleetctl.cli.render.tables import table
from fleetctl.commands import secrets
from fleetctl.errors import FleetError, UsageError
from fleetctl.secrets import MAX_SECRET_BYTES
from fleetctl.secrets.stores import without_line_end
from fleetctl.text import some


def set_one(name: str, kind: str, dry_run: bool, extra_arguments: bool) -> None:
    if extra_arguments or "=" in name:
        fix = "give only the name, and type the value at the prompt or pipe it in"
        raise UsageError("usage", "a value on the command line shows in `ps` and in your shell's history", fix)
    # Check the name and the store first, so that nobody types a value that cannot be stored.
    secrets.check_name(name)
    destination = secrets.find_destination(load_inventory_if_any(), kind)
    if sys.stdin.isatty():
        value = click.prompt(f"Value of {name}", hide_input=True, err=True)
    else:
        # Three extra bytes leave room for a CRLF and still reveal a value that is too long.
        value = without_line_end(os.fsdecode(sys.stdin.buffer.read(MAX_SECRET_BYTES + 3)))
    _store(destination, {name: value}, dry_run)


def import_file(path: str, kind: str, dry_run: bool) -> None:
    try:
        text = files.decode(sys.stdin.buffer.read(), "stdin") if path == "-" else files.read_text(Path(path))
    except FleetError as error:
        raise UsageError("usage", error.message, error.fix) from None
    found = secrets.parse_env_file(text, path)
    _store(secrets.find_destination(load_inventory_if_any(), kind), found.values, dry_run)
    if found.empty:
        click.echo(f"Left out, being empty: {some(found.empty)}.", err=True)


def _store(destination: secrets.Destination, values: Mapping[str, str], dry_run: bool) -> None:
    stored = asyncio.run(secrets.store(destination, values, dry_run))
    click.echo(f"{'Would store' if dry_run else 'Stored'} {some(stored.names)} in {stored.location}.")
    if stored.changed:
        how = "`fleetctl ps` says which they are, and `fleetctl restart --outdated` restarts them"
        click.echo(f"Running workers keep the old {some(stored.changed)} until they are restarted: {how}.", err=True)
    for name, other in stored.shadowed_by.items():
        click.echo(f"But {name} is also in `{other}`, which is asked first. Remove it there.", err=True)


def remove(name: str, kind: str | None, dry_run: bool) -> None:
    secrets.check_name(name)
    inventory = load_inventory_if_any()

    async def remove_and_print() -> None:
        async for location in secrets.remove(inventory, name, kind, dry_run):
            click.echo(f"{'Would remove' if dry_run else 'Removed'} {name} from {location}.")

    asyncio.run(remove_and_print())


def list_all() -> None:
    listed = asyncio.run(secrets.list_secrets(load_inventory_if_any()))
    if current().as_json:
        print_listing(secrets=listed)
    elif not listed:
        click.echo("No secrets yet. Store one with `fleetctl secret set NAME`.")
    else:
        screen = Screen()
        rows: list[list[Cell]] = [
            [secret.name, secret.store or [("missing", "red")], ", ".join(secret.pools), secret.note or ""]
            for secret in listed
        ]
        screen.show(table(["SECRET", "FOUND IN", "POOLS", "NOTE"], rows, screen.width))
