"""The command that finds the best count of workers."""

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.invocation import Names


@click.command(epilog="A SELECTOR is the name of a host, a glob such as 'nc-04*', or tag:NAME.")
@options.selecting
@click.option(
    "--window", "window_s", type=options.Duration(), default="1m", help="How long one measurement takes. Default: 1m."
)
@click.option(
    "--max", "most", type=click.IntRange(1, 64), default=16, metavar="N", help="The highest count to try. Default: 16."
)
@click.option("--apply", is_flag=True, help="Write the best counts into the inventory, and rebalance.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before stopping and starting workers.")
@options.changing
def tune(
    selectors: Names,
    pool: Names,
    gpu: Names,
    window_s: float,
    most: int,
    apply: bool,
    yes: bool,
    dry_run: bool,
    quiet: bool,
) -> int:
    """Find the count of workers per GPU that does the most work.

    It tries counts with the real workers, on at most three hosts for each GPU model, and measures their pool's
    `progress` counter. Then it restores the counts.
    """
    from fleetctl.cli.actions import tune

    return tune.tune_pools(selectors, pool, gpu, window_s, most, apply, yes, dry_run, quiet)
