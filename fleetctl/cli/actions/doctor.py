"""`doctor`."""

from fleetctl.cli.context import with_controller
from fleetctl.cli.invocation import Names
from fleetctl.cli.output import print_report
from fleetctl.cli.render.doctor import checklist
from fleetctl.commands.doctor import examine
from fleetctl.session.selection import Selection


def run_doctor(selectors: Names) -> int:
    checks, report = with_controller(lambda controller: examine(controller, Selection(selectors)), "Checking")
    return print_report(
        report, lambda _, width: checklist(checks, report.notes, width), whole_fleet=not selectors, checks=checks
    )
