"""The commands that show the state of the fleet: ps, gpus, hosts and logs."""

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.declarations.options import SELECTORS, Duration
from fleetctl.cli.invocation import Names


@click.command(epilog=SELECTORS)
@options.selecting
@click.option(
    "-l/-s",
    "--long/--short",
    default=None,
    help="A row for each worker, or for each host. Default: by the fleet's size.",
)
@click.option("--by", type=click.Choice(["host"]), help="Rank the hosts by work per dollar, and say what limits each.")
@click.option("-w", "--watch", is_flag=True, help="Keep the view up to date, until Ctrl-C.")
@click.option("--every", type=Duration(), default="2s", show_default=True, help="How often --watch looks.")
@options.window_option
@options.quiet_option
@options.json_option
def ps(
    selectors: Names, pool: Names, gpu: Names, long: bool | None, by: str | None, watch: bool, every: float, quiet: bool
) -> int:
    """Show the workers, and a summary per GPU model."""
    from fleetctl.cli.actions import status

    if by and long is not None:
        raise click.UsageError("--by host has a table of its own. Leave out --long and --short.")
    return status.print_ps(selectors, pool, gpu, long, by == "host", every if watch else None, quiet)


@click.command(epilog=SELECTORS)
@options.selecting
@options.json_option
def gpus(selectors: Names, pool: Names, gpu: Names) -> int:
    """Show every GPU, and what holds it."""
    from fleetctl.cli.actions import status

    return status.print_gpus(selectors, pool, gpu)


@click.command()
@options.hosts_argument
@click.option("--forget-key", metavar="HOST", shell_complete=options.complete_hosts, help="Drop its pinned host key.")
@options.dry_run_option
@options.inventory_option
@options.json_option
def hosts(selectors: Names, forget_key: str | None, dry_run: bool) -> int:
    """List the hosts, and what was left out. Connects to none."""
    from fleetctl.cli.actions import status

    return status.forget_host_key(forget_key, dry_run) if forget_key else status.print_hosts(selectors)


@click.command(epilog=f"{SELECTORS} It may also be the name of a job, or of a task such as lr.3.")
@options.selecting
@click.option("-f", "--follow", is_flag=True, help="Go on printing, until Ctrl-C.")
@click.option("-n", "--lines", type=click.IntRange(0), default=20, show_default=True, help="Lines from each log.")
@click.option("--grep", metavar="RE", help="Only lines that match this regular expression.")
@click.option("--failed", is_flag=True, help="With a job's name: only its failed and incomplete tasks.")
@options.json_option
def logs(selectors: Names, pool: Names, gpu: Names, follow: bool, lines: int, grep: str | None, failed: bool) -> int:
    """Print the end of workers' and tasks' logs."""
    from fleetctl.cli.actions.logs import print_logs

    return print_logs(selectors, pool, gpu, follow, lines, grep, failed)
