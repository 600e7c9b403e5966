"""The commands that only look: ps, gpus, hosts and logs."""

import click

from fleetctl.cli import options
from fleetctl.cli.options import SELECTORS, Duration, Names


@click.command(epilog=SELECTORS)
@options.selecting
@click.option("-l/-s", "--long/--short", default=None, help="A row a worker, or a row a host. Default: by size.")
@click.option("-w", "--watch", is_flag=True, help="Keep the view up to date, until Ctrl-C.")
@click.option("--every", type=Duration(), default="2s", show_default=True, help="How often --watch looks.")
@options.quiet_option
@options.json_option
def ps(
    selectors: Names, pool: Names, gpu: Names, long: bool | None, watch: bool, every: float, quiet: bool, as_json: bool
) -> int:
    """Show the workers, and a summary per GPU model."""
    from fleetctl.cli.draw import views
    from fleetctl.cli.running import finish, with_fleet

    if watch:
        from fleetctl.cli.watch import watch_ps

        return with_fleet(lambda fleet: watch_ps(fleet, selectors, pool, gpu, long, every, as_json))
    report = with_fleet(lambda fleet: fleet.ps(*selectors, pool=pool, gpu=gpu), "Counting")
    return finish(
        report, lambda r, width: [] if quiet else views.ps(r, width, long), whole=not (selectors or pool or gpu)
    )


@click.command(epilog=SELECTORS)
@options.selecting
@options.json_option
def gpus(selectors: Names, pool: Names, gpu: Names, as_json: bool) -> int:
    """Show every card, and what holds it."""
    from fleetctl.cli.draw import views
    from fleetctl.cli.running import finish, with_fleet

    report = with_fleet(lambda fleet: fleet.ps(*selectors, pool=pool, gpu=gpu), "Reading GPUs")
    return finish(report, views.gpus, whole=not (selectors or pool or gpu))


@click.command()
@options.hosts_argument
@click.option("--forget-key", metavar="HOST", shell_complete=options.complete_hosts, help="Drop its pinned host key.")
@options.dry_run_option
@options.inventory_option
@options.json_option
def hosts(selectors: Names, forget_key: str | None, dry_run: bool, as_json: bool) -> int:
    """List the hosts, and what was left out. Connects to none."""
    from fleetctl.cli.draw import views
    from fleetctl.cli.running import finish, with_fleet
    from fleetctl.fleet import keys
    from fleetctl.report import Report

    if forget_key:
        with_fleet(lambda fleet: keys.forget_key(fleet._engine, forget_key, dry_run), "Listing hosts")
        done = f"{'Would forget' if dry_run else 'Forgot'} the key of {forget_key}. The next one it shows is pinned."
        return finish(Report(ok=True, dry_run=dry_run), lambda *_: [[(done, "")]])
    return finish(with_fleet(lambda fleet: fleet.hosts(*selectors), "Listing hosts"), views.hosts)


@click.command(epilog=SELECTORS)
@options.selecting
@click.option("-f", "--follow", is_flag=True, help="Go on printing, until Ctrl-C.")
@click.option("-n", "--lines", type=click.IntRange(0), default=20, show_default=True, help="Lines from each log.")
@click.option("--grep", metavar="RE", help="Only lines that match this regular expression.")
@options.json_option
def logs(selectors: Names, pool: Names, gpu: Names, follow: bool, lines: int, grep: str | None, as_json: bool) -> int:
    """Print the end of workers' logs."""
    from fleetctl.cli.log_printer import print_logs
    from fleetctl.cli.running import with_fleet

    if not (selectors or pool or gpu):
        raise click.UsageError("Say whose logs: a worker, a host, or a glob such as '*'.")
    if follow and as_json:
        raise click.UsageError("--json prints one document, so it cannot --follow.")
    return with_fleet(
        lambda fleet: print_logs(
            fleet.logs(*selectors, pool=pool, gpu=gpu, lines=lines, follow=follow, grep=grep), selectors, as_json
        )
    )
