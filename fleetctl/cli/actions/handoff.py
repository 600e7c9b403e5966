"""`handoff`."""

from fleetctl.cli.context import with_controller
from fleetctl.cli.output import print_report
from fleetctl.cli.render.lines import Line, hanging
from fleetctl.commands.handoff import handoff
from fleetctl.report import JobsReport
from fleetctl.text import plain

_ALL_DEALT = "The hosts go on by themselves. `fleetctl jobs` shows their progress, and `fleetctl wait` takes over."


def hand_off(dry_run: bool, quiet: bool) -> int:
    report = with_controller(lambda controller: handoff(controller, dry_run), "Handing off")
    return print_report(report, lambda _, width: [] if quiet else _lines(report, width))


def _lines(report: JobsReport, width: int | None) -> list[Line]:
    lines = [line for note in report.notes for line in hanging([], [(plain(note), "")], width)]
    if report.ok and report.jobs and not report.dry_run:
        lines += hanging([], [(_ALL_DEALT, "green")], width)
    return lines
