"""The command that ends rentals."""

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.invocation import Names


@click.command(epilog="A HOST is a name, a glob such as 'nc-04*', or tag:NAME.")
@click.argument("hosts", nargs=-1, required=True, metavar="HOST...", shell_complete=options.complete_hosts)
@click.option("--destroy", is_flag=True, help="Destroy them, which erases their disks, instead of stopping them.")
@click.option("--force", is_flag=True, help="Also a host that is in use or cannot be read. Workers are stopped first.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@options.inventory_option
@options.changing
def release(hosts: Names, destroy: bool, force: bool, yes: bool, dry_run: bool, quiet: bool) -> int:
    """Stop or destroy rentals, to end their bill.

    It refuses a host that is in use. It first fetches and checks the `collect` paths of the host's idle policy, and
    it reports a host as released only when the provider's listing shows that.
    """
    from fleetctl.cli.actions import release

    return release.release_hosts(hosts, destroy, force, yes, dry_run, quiet)
