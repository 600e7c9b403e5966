"""The commands that start and stop workers."""

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.declarations.options import SELECTORS
from fleetctl.cli.invocation import Names

adopted_option = click.option("--adopted", is_flag=True, help="Include workers that fleetctl did not start.")


@click.command("top-up", epilog=SELECTORS)
@options.selecting
@options.changing
def top_up(selectors: Names, pool: Names, gpu: Names, dry_run: bool, quiet: bool) -> int:
    """Start workers until every GPU has its target.

    It replaces whatever is not running, stopped workers too, and never stops one that runs.
    """
    from fleetctl.cli.actions import workers

    return workers.top_up(selectors, pool, gpu, dry_run, quiet)


@click.command(epilog=SELECTORS)
@options.selecting
@click.option("--all", "everything", is_flag=True, help="Every worker that fleetctl started.")
@adopted_option
@options.changing
def stop(
    selectors: Names,
    pool: Names,
    gpu: Names,
    everything: bool,
    adopted: bool,
    dry_run: bool,
    quiet: bool,
) -> int:
    """Stop workers, and all the processes that they started.

    They get SIGTERM, and SIGKILL after the pool's stop_timeout. They stay stopped until the next top-up.
    """
    from fleetctl.cli.actions import workers

    return workers.stop_workers(selectors, pool, gpu, everything, adopted, dry_run, quiet)


@click.command(epilog=SELECTORS)
@options.selecting
@click.option("--all", "everything", is_flag=True, help="Every worker that fleetctl started, but the stopped ones.")
@click.option("--outdated", is_flag=True, help="Those whose command, folder, environment or files have changed.")
@click.option("--batch", type=click.IntRange(1), metavar="N", help="This many at a time. Default: one on each host.")
@adopted_option
@options.changing
def restart(
    selectors: Names,
    pool: Names,
    gpu: Names,
    everything: bool,
    outdated: bool,
    batch: int | None,
    adopted: bool,
    dry_run: bool,
    quiet: bool,
) -> int:
    """Replace workers in batches, halting at the first failure.

    One worker goes first. Each batch waits for the pool's `ready` line, or else for its `settle` time.
    """
    from fleetctl.cli.actions import workers

    return workers.restart_workers(selectors, pool, gpu, everything, outdated, adopted, batch, dry_run, quiet)


def _drain_command(name: str, drained: bool, purpose: str) -> click.Command:
    @click.command(name, help=purpose)
    @click.argument("hosts", nargs=-1, required=True, metavar="HOST...", shell_complete=options.complete_hosts)
    @options.inventory_option
    @options.changing
    def command(hosts: Names, dry_run: bool, quiet: bool) -> int:
        from fleetctl.cli.actions import workers

        return workers.drain_hosts(hosts, drained, dry_run, quiet)

    return command


drain = _drain_command("drain", True, "Start nothing new on a host. What runs there goes on.")
undrain = _drain_command("undrain", False, "Let workers start on a host again.")
