"""`clean`."""

from fleetctl.cli.context import with_controller
from fleetctl.cli.invocation import Names
from fleetctl.cli.output import print_report
from fleetctl.cli.render.clean import cleaned_lines
from fleetctl.commands.clean import clean
from fleetctl.session.selection import Selection


def run_clean(selectors: Names, older_than_s: float, dry_run: bool, quiet: bool) -> int:
    report = with_controller(
        lambda controller: clean(controller, Selection(selectors), older_than_s, dry_run), "Cleaning"
    )
    return print_report(report, lambda _, width: cleaned_lines(report, width, quiet))
