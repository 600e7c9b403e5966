"""`doctor`."""

from fleetctl.cli.context import with_fleet
from fleetctl.cli.invocation import Names
from fleetctl.cli.output import print_report
from fleetctl.cli.render.doctor import checklist
from fleetctl.fleet.doctor import examine
from fleetctl.fleet.selection import Selection


def run_doctor(selectors: Names) -> int:
    checks, report = with_fleet(lambda fleet: examine(fleet._engine, Selection(selectors)), "Checking")
    return print_report(
        report, lambda _, width: checklist(checks, report.notes, width), whole_fleet=not selectors, checks=checks
    )
