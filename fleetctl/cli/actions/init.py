"""`init`."""

import click

from fleetctl.cli.invocation import Names, current
from fleetctl.commands import init


def write_inventory(hosts: Names, vast_label: str | None, command: str | None, force: bool, dry_run: bool) -> None:
    starter = init.init(current().inventory, hosts, vast_label, command, force, dry_run)
    if dry_run:
        click.echo(starter.text, nl=False)
        return
    click.echo(f"Wrote {starter.path}, and its schema for editors. Next:")
    click.echo("  fleetctl doctor                       checks the hosts")
    click.echo("  fleetctl submit -- python3 train.py   queues a command on a free GPU")
    click.echo("  fleetctl top-up --dry-run             plans the workers, once you have filled in `pools`")
