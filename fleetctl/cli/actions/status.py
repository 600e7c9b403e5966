"""`ps`, `gpus` and `hosts`."""

from msgspec.structs import replace

from fleetctl.cli.actions.watch import watch_ps
from fleetctl.cli.context import with_controller
from fleetctl.cli.invocation import Names, current
from fleetctl.cli.output import print_report
from fleetctl.cli.render import workers
from fleetctl.cli.render.gpus import gpu_table
from fleetctl.cli.render.hosts import host_table
from fleetctl.cli.render.lines import Line
from fleetctl.cli.render.ranking import ps_by_host
from fleetctl.commands.hosts import forget_key, list_hosts
from fleetctl.commands.ps import ps
from fleetctl.report import Report
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.telemetry.host_rates import ranked


def print_ps(
    selectors: Names,
    pool: Names,
    gpu: Names,
    long: bool | None,
    by_host: bool,
    watch_every_s: float | None,
    quiet: bool,
) -> int:
    async def read(controller: Controller) -> Report:
        selection = Selection(selectors, pool, gpu)
        if not by_host:
            return await ps(controller, selection, cpu_sample="brief" if current().as_json else "none")
        report = await ps(controller, selection, cpu_sample="full")
        return replace(report, hosts=tuple({id(host): host for host, _ in ranked(report.hosts)}.values()))

    def render(report: Report, width: int | None) -> list[Line]:
        return [] if quiet else ps_by_host(report, width) if by_host else workers.ps(report, width, long)

    if watch_every_s is not None:
        return with_controller(lambda controller: watch_ps(controller, read, long, by_host, watch_every_s))
    return print_report(with_controller(read, "Counting"), render, whole_fleet=not (selectors or pool or gpu))


def print_gpus(selectors: Names, pool: Names, gpu: Names) -> int:
    report = with_controller(lambda controller: ps(controller, Selection(selectors, pool, gpu)), "Reading GPUs")
    return print_report(report, gpu_table, whole_fleet=not (selectors or pool or gpu))


def print_hosts(selectors: Names) -> int:
    return print_report(
        with_controller(lambda controller: list_hosts(controller, Selection(selectors)), "Listing hosts"), host_table
    )


def forget_host_key(host: str, dry_run: bool) -> int:
    with_controller(lambda controller: forget_key(controller, host, dry_run), "Listing hosts")
    message = f"{'Would forget' if dry_run else 'Forgot'} the key of {host}. The next one it shows is pinned."
    return print_report(Report(ok=True, dry_run=dry_run), lambda *_: [[(message, "")]])
