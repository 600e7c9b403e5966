"""The command that ends kept connections."""

import click

from fleetctl.cli.declarations import options


@click.command()
@options.inventory_option
@options.changing
def disconnect(dry_run: bool, quiet: bool) -> int:
    """Close the connections that `ssh.persist` keeps open.

    It ends the background process that holds them, for all of your inventories. Workers and tasks keep running.
    """
    from fleetctl.cli.actions.disconnect import run_disconnect

    return run_disconnect(dry_run, quiet)
