"""`init`."""

import click

from fleetctl.cli.invocation import Names, current
from fleetctl.commands import init


def write_inventory(hosts: Names, vast_label: str | None, command: str | None, force: bool, dry_run: bool) -> None:
    starter = init.init(current().inventory, hosts, vast_label, command, force, dry_run)
    if dry_run:
        click.echo(starter.text, nl=False)
        return
    click.echo(
        f"Wrote {starter.path}, and its schema for editors.\n"
        "To keep workers running, put your command and targets under `pools`, then:\n"
        "  fleetctl doctor\n"
        "  fleetctl top-up --dry-run\n"
        "To run experiments, you can delete `pools` and queue a command:\n"
        "  fleetctl submit -- python3 train.py"
    )
