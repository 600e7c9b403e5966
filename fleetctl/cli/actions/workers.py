"""`top-up`, `stop`, `restart`, `drain` and `undrain`."""

from fleetctl.cli.context import with_fleet
from fleetctl.cli.invocation import Names
from fleetctl.cli.output import print_report
from fleetctl.cli.render import steps


def top_up(selectors: Names, pool: Names, gpu: Names, dry_run: bool, quiet: bool) -> int:
    report = with_fleet(lambda fleet: fleet.top_up(*selectors, pool=pool, gpu=gpu, dry_run=dry_run), "Topping up")
    whole_fleet = not (selectors or pool or gpu)
    return print_report(report, lambda _, width: steps.changes(report, width, quiet), whole_fleet)


def stop(selectors: Names, pool: Names, gpu: Names, everything: bool, adopted: bool, dry_run: bool, quiet: bool) -> int:
    report = with_fleet(
        lambda fleet: fleet.stop(*selectors, pool=pool, gpu=gpu, all=everything, adopted=adopted, dry_run=dry_run),
        "Stopping",
    )
    return print_report(report, lambda _, width: steps.changes(report, width, quiet, with_summary=False))


def restart(
    selectors: Names,
    pool: Names,
    gpu: Names,
    everything: bool,
    outdated: bool,
    adopted: bool,
    batch: int | None,
    dry_run: bool,
    quiet: bool,
) -> int:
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
    return print_report(
        report, lambda _, width: steps.changes(steps.as_restarts(report), width, quiet, with_summary=False)
    )


def set_drained(hosts: Names, drained: bool, dry_run: bool, quiet: bool) -> int:
    report = with_fleet(
        lambda fleet: (fleet.drain if drained else fleet.undrain)(*hosts, dry_run=dry_run), "Connecting"
    )
    return print_report(report, lambda _, width: steps.changes(report, width, quiet, with_summary=False))
