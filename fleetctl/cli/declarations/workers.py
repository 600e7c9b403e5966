"""The commands that start and stop workers."""

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.declarations.options import SELECTORS
from fleetctl.cli.invocation import Names

adopted_option = click.option("--adopted", is_flag=True, help="Include workers that fleetctl did not start.")
batch_option = click.option(
    "--batch", type=click.IntRange(1), metavar="N", help="This many at a time. Default: one on each host."
)


@click.command("top-up", epilog=SELECTORS)
@options.selecting
@options.window_option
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
@click.option(
    "--outdated",
    is_flag=True,
    help="Those whose command, folder, activate, env, strict, files or secrets have changed.",
)
@batch_option
@click.option("--no-rollback", is_flag=True, help="After a failure, leave the new revision in place for debugging.")
@adopted_option
@options.changing
def restart(
    selectors: Names,
    pool: Names,
    gpu: Names,
    everything: bool,
    outdated: bool,
    batch: int | None,
    no_rollback: bool,
    adopted: bool,
    dry_run: bool,
    quiet: bool,
) -> int:
    """Replace workers in batches, halting at the first failure.

    One worker of each pool goes first. A new worker must print the pool's `ready` line, if it has one, and then keep
    running for its `settle` time. After a failure, the previous revision is put back.
    """
    from fleetctl.cli.actions import workers

    return workers.restart_workers(
        selectors, pool, gpu, everything, outdated, adopted, batch, not no_rollback, dry_run, quiet
    )


@click.command(epilog=SELECTORS)
@options.selecting
@batch_option
@options.changing
def rollback(selectors: Names, pool: Names, gpu: Names, batch: int | None, dry_run: bool, quiet: bool) -> int:
    """Go back to a pool's previous good revision.

    The present revision is rejected, so that no top-up or rebalance starts it again. Your own files are not changed.
    """
    from fleetctl.cli.actions import workers

    return workers.roll_back(selectors, pool, gpu, batch, dry_run, quiet)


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
