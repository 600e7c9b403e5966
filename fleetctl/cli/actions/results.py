"""`results`."""

import csv
import sys

import click

from fleetctl.cli.context import with_controller
from fleetctl.cli.invocation import current
from fleetctl.cli.output import print_report
from fleetctl.cli.render.results import csv_rows, note_lines, result_lines
from fleetctl.cli.render.screen import Screen
from fleetctl.commands.results import results


def print_results(job: str, sort: str | None, as_csv: bool) -> int:
    if as_csv and current().as_json:
        raise click.UsageError("Give --csv or --json, and not both.")
    report, table = with_controller(lambda controller: results(controller, job, {}, sort))
    if not as_csv:
        return print_report(report, lambda _, width: [*result_lines(table, width), *note_lines(report, width)])
    csv.writer(sys.stdout, lineterminator="\n").writerows(csv_rows(table))
    sys.stdout.flush()
    stderr = Screen(stderr=True)
    stderr.show(note_lines(report, stderr.width))
    return print_report(report, lambda *_: [])
