"""`top-up`, `stop`, `restart`, `rollback`, `drain` and `undrain`."""

from fleetctl.cli.context import with_controller
from fleetctl.cli.invocation import Names
from fleetctl.cli.output import print_report
from fleetctl.cli.render import steps
from fleetctl.commands import fill
from fleetctl.commands.drain import set_drained
from fleetctl.commands.restart import restart
from fleetctl.commands.rollback import rollback
from fleetctl.commands.stop import stop
from fleetctl.session.selection import Selection


def top_up(selectors: Names, pool: Names, gpu: Names, dry_run: bool, quiet: bool) -> int:
    report = with_controller(
        lambda controller: fill.top_up(controller, Selection(selectors, pool, gpu), dry_run), "Topping up"
    )
    whole_fleet = not (selectors or pool or gpu)
    return print_report(report, lambda _, width: steps.changes(report, width, quiet), whole_fleet)


def stop_workers(
    selectors: Names, pool: Names, gpu: Names, everything: bool, adopted: bool, dry_run: bool, quiet: bool
) -> int:
    report = with_controller(
        lambda controller: stop(controller, Selection(selectors, pool, gpu), everything, adopted, dry_run),
        "Stopping",
    )
    return print_report(report, lambda _, width: steps.changes(report, width, quiet, with_summary=False))


def restart_workers(
    selectors: Names,
    pool: Names,
    gpu: Names,
    everything: bool,
    outdated: bool,
    adopted: bool,
    batch: int | None,
    rollback_on_failure: bool,
    dry_run: bool,
    quiet: bool,
) -> int:
    report = with_controller(
        lambda controller: restart(
            controller,
            Selection(selectors, pool, gpu),
            everything=everything,
            outdated=outdated,
            adopted=adopted,
            batch=batch,
            rollback=rollback_on_failure,
            dry_run=dry_run,
        ),
        "Restarting",
    )
    return print_report(
        report, lambda _, width: steps.changes(steps.as_restarts(report), width, quiet, with_summary=False)
    )


def roll_back(selectors: Names, pool: Names, gpu: Names, batch: int | None, dry_run: bool, quiet: bool) -> int:
    report = with_controller(
        lambda controller: rollback(controller, Selection(selectors, pool, gpu), batch, dry_run), "Rolling back"
    )
    return print_report(
        report, lambda _, width: steps.changes(steps.as_restarts(report), width, quiet, with_summary=False)
    )


def drain_hosts(hosts: Names, drained: bool, dry_run: bool, quiet: bool) -> int:
    report = with_controller(
        lambda controller: set_drained(controller, Selection(hosts), drained, dry_run), "Connecting"
    )
    return print_report(report, lambda _, width: steps.changes(report, width, quiet, with_summary=False))
