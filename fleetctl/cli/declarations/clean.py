"""The command that removes fleetctl's own old files."""

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.invocation import Names


@click.command()
@options.hosts_argument
@click.option(
    "--older-than", type=options.Duration(), default="7d", help="Keep whatever is newer than this. Default: 7d."
)
@options.inventory_option
@options.changing
def clean(selectors: Names, older_than: float, dry_run: bool, quiet: bool) -> int:
    """Remove fleetctl's own old logs, records and revisions.

    It cleans this machine's state folder and every host, or only the hosts that you name. It keeps what rebalance,
    rollback and unfinished jobs need, and never removes a job's folder or a file that a task wrote.
    """
    from fleetctl.cli.actions.clean import run_clean

    return run_clean(selectors, older_than, dry_run, quiet)
