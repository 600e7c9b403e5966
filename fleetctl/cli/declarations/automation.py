"""The commands for running a fleet unattended: rebalance, cron, events and report."""

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.declarations.options import SELECTORS, Duration
from fleetctl.cli.invocation import Names


@click.command(epilog=SELECTORS)
@options.selecting
@click.option("--every", type=Duration(), help="Repeat this often, reading the inventory again each time.")
@options.window_option
@options.changing
def rebalance(selectors: Names, pool: Names, gpu: Names, every: float | None, dry_run: bool, quiet: bool) -> int:
    """Start or stop workers until every GPU is at its target.

    It is meant for a timer. Of surplus workers it removes first those that have ended, then those that are crashing,
    then the youngest. It starts a finished worker again only if that worker is outdated, or its pool's backlog is above
    0. It never undoes a stop or a drain, and never signals an adopted worker. With --quiet, a pass is skipped while an
    earlier one still runs.
    """
    from fleetctl.cli.actions.rebalance import run_rebalance

    return run_rebalance(selectors, pool, gpu, every, dry_run, quiet)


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
    from fleetctl.cli.actions.cron import install_schedule

    return install_schedule(selectors, pool, gpu, every, dry_run)


@cron.command()
@options.inventory_option
@options.json_option
def show() -> None:
    """Show the schedule, and how the last pass ended."""
    from fleetctl.cli.actions.cron import show_schedule

    show_schedule()


@cron.command()
@options.inventory_option
@options.dry_run_option
def remove(dry_run: bool) -> None:
    """Take the schedule away. Workers keep running."""
    from fleetctl.cli.actions.cron import remove_schedule

    remove_schedule(dry_run)


@click.command()
@click.argument("patterns", nargs=-1, metavar="[NAME]...", shell_complete=options.complete_hosts)
@click.option("-n", "--lines", type=click.IntRange(1), default=50, show_default=True, help="How many events to show.")
@click.option("--since", type=Duration(), help="How far to look back, such as 2d.")
@options.inventory_option
@options.json_option
def events(patterns: Names, lines: int, since: float | None) -> None:
    """Show what happened, from this controller's journal.

    A NAME is that of a host or a worker, or a glob.
    """
    from fleetctl.cli.actions.events import print_events

    print_events(patterns, lines, since)


@click.command(epilog="A SELECTOR is the name of a host, a glob such as 'nc-04*', or tag:NAME.")
@options.selecting
@click.option("--since", type=Duration(), default="24h", show_default=True, help="How far to look back.")
@click.option("--html", type=click.Path(), metavar="FILE", help="Also write one page with plots.")
@click.option("-q", "--quiet", is_flag=True, help="Print only the summary; with --html, nothing.")
@options.json_option
def report(selectors: Names, pool: Names, gpu: Names, since: float, html: str | None, quiet: bool) -> int:
    """Say what the last day cost, and what it achieved.

    It adds up what the passes of `rebalance` have seen, and connects to nothing. Money is an estimate from listed
    prices. Time that no pass observed is a gap.
    """
    from fleetctl.cli.actions.report import print_period

    return print_period(selectors, pool, gpu, since, html, quiet)
