"""The commands that start and stop workers."""

import click

from fleetctl.cli import options
from fleetctl.cli.options import SELECTORS

Names = tuple[str, ...]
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
    return finish(report, lambda r, width: steps.changes(r, width, quiet), not (selectors or pool or gpu))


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
