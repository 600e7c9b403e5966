"""The commands that start and stop workers."""

import click

from fleetctl.cli import options
from fleetctl.cli.options import SELECTORS, Names

adopted_option = click.option("--adopted", is_flag=True, help="Include workers that fleetctl did not start.")


@click.command("top-up", epilog=SELECTORS)
@options.selecting
@options.changing
def top_up(selectors: Names, pool: Names, gpu: Names, dry_run: bool, quiet: bool, as_json: bool) -> int:
    """Start workers until every GPU has its target.

    It replaces whatever is not running, stopped workers too, and never stops one that runs.
    """
    from fleetctl.cli.draw import steps
    from fleetctl.cli.running import finish, with_fleet

    report = with_fleet(lambda fleet: fleet.top_up(*selectors, pool=pool, gpu=gpu, dry_run=dry_run), "Topping up")
    return finish(report, lambda r, width: steps.changes(r, width, quiet), whole=not (selectors or pool or gpu))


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
    as_json: bool,
) -> int:
    """Stop workers, and all the processes that they started.

    They get SIGTERM, and SIGKILL after the pool's stop_timeout. They stay stopped until the next top-up.
    """
    from fleetctl.cli.draw import steps
    from fleetctl.cli.running import finish, with_fleet

    report = with_fleet(
        lambda fleet: fleet.stop(*selectors, pool=pool, gpu=gpu, all=everything, adopted=adopted, dry_run=dry_run),
        "Stopping",
    )
    return finish(report, lambda r, width: steps.changes(r, width, quiet, with_summary=False))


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
    as_json: bool,
) -> int:
    """Replace workers in batches, halting at the first failure.

    One worker goes first. Each batch waits for the pool's `ready` line, or else for its `settle` time.
    """
    from fleetctl.cli.draw import steps
    from fleetctl.cli.running import finish, with_fleet

    report = with_fleet(
        lambda fleet: fleet.restart(
            *selectors,
            pool=pool,
            gpu=gpu,
            all=everything,
            outdated=outdated,
            adopted=adopted,
            batch=batch,
            dry_run=dry_run,
        ),
        "Restarting",
    )
    return finish(report, lambda r, width: steps.changes(steps.as_restarts(r), width, quiet, with_summary=False))


def _draining(name: str, purpose: str) -> click.Command:
    @click.command(name, help=purpose)
    @click.argument("hosts", nargs=-1, required=True, metavar="HOST...", shell_complete=options.complete_hosts)
    @options.inventory_option
    @options.changing
    def command(hosts: Names, dry_run: bool, quiet: bool, as_json: bool) -> int:
        from fleetctl.cli.draw import steps
        from fleetctl.cli.running import finish, with_fleet

        report = with_fleet(lambda fleet: getattr(fleet, name)(*hosts, dry_run=dry_run), "Connecting")
        return finish(report, lambda r, width: steps.changes(r, width, quiet, with_summary=False))

    return command


drain = _draining("drain", "Start nothing new on a host. What runs there goes on.")
undrain = _draining("undrain", "Let workers start on a host again.")
