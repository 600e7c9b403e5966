"""The commands for a fleet that looks after itself: rebalance, cron and events."""

import click

from fleetctl.cli import options
from fleetctl.cli.options import SELECTORS, Duration, Names


@click.command(epilog=SELECTORS)
@options.selecting
@click.option("--every", type=Duration(), help="Go on, with a pass this often. The inventory is read again each time.")
@options.changing
def rebalance(
    selectors: Names, pool: Names, gpu: Names, every: float | None, dry_run: bool, quiet: bool, as_json: bool
) -> int:
    """Bring every GPU to its target, up or down. For a timer.

    It stops surplus workers, youngest first. It never undoes a stop or a drain, leaves finished workers finished, and
    never signals an adopted one. With --quiet, a pass is skipped while an earlier one still runs.
    """
    from fleetctl.cli import rebalancing

    return rebalancing.run(selectors, pool, gpu, every, dry_run, quiet)


@click.group()
@options.inventory_option
def cron() -> None:
    """Schedule `rebalance --quiet` for this inventory."""


@cron.command()
@options.selecting
@click.option("--every", type=Duration(), default="5m", show_default=True, help="It must divide an hour or a day.")
@options.dry_run_option
def install(selectors: Names, pool: Names, gpu: Names, every: float, dry_run: bool) -> int:
    """Add one line to your crontab; on macOS, a LaunchAgent.

    First it proves that the SSH key, the sources and every secret can be read in that bare environment.
    """
    from fleetctl.cli import scheduling

    narrowing = [f"--pool={name}" for name in pool] + [f"--gpu={model}" for model in gpu]
    return scheduling.install(selectors, narrowing, every, dry_run)


@cron.command()
@options.inventory_option
@options.json_option
def show(as_json: bool) -> None:
    """Show the schedule, and how the last pass ended."""
    from fleetctl.cli import scheduling

    scheduling.show(as_json)


@cron.command()
@options.inventory_option
@options.dry_run_option
def remove(dry_run: bool) -> None:
    """Take the schedule away. Workers keep running."""
    from fleetctl.cli import scheduling

    scheduling.remove(dry_run)


@click.command()
@click.argument("patterns", nargs=-1, metavar="[NAME]...", shell_complete=options.complete_hosts)
@click.option("-n", "--lines", type=click.IntRange(1), default=50, show_default=True, help="The latest this many.")
@click.option("--since", type=Duration(), help="Only those of the last while, such as 2d.")
@options.inventory_option
@options.json_option
def events(patterns: Names, lines: int, since: float | None, as_json: bool) -> None:
    """Show what happened, from this controller's journal.

    A NAME is that of a host or a worker, or a glob.
    """
    from fleetctl.cli.history import print_events

    print_events(patterns, lines, since, as_json)
