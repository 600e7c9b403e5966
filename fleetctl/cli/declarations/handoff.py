"""The command that leaves the queue to the hosts."""

import click

from fleetctl.cli.declarations import options


@click.command()
@options.inventory_option
@options.changing
def handoff(dry_run: bool, quiet: bool) -> int:
    """Leave the queue's waiting tasks to the hosts.

    They work through them with no controller, so this machine can sleep. `fleetctl wait` takes the queue back.
    """
    from fleetctl.cli.actions.handoff import hand_off

    return hand_off(dry_run, quiet)


COMMANDS: list[click.Command] = [handoff]
