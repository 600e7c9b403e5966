"""`release`: show what would be lost, ask, and end the rentals."""

from fleetctl.cli.asking import approved
from fleetctl.cli.context import with_controller
from fleetctl.cli.invocation import Names
from fleetctl.cli.output import print_report
from fleetctl.cli.render import steps
from fleetctl.cli.render.release import proposal_lines
from fleetctl.commands.release import Proposal, release
from fleetctl.session.selection import Selection


def release_hosts(hosts: Names, destroy: bool, force: bool, yes: bool, dry_run: bool, quiet: bool) -> int:
    def confirm(proposal: Proposal) -> bool:
        return approved(
            "`release` ends rentals", lambda width: proposal_lines(proposal, force, width), yes, dry_run, quiet
        )

    report = with_controller(
        lambda controller: release(controller, Selection(hosts), destroy, force, dry_run, confirm), "Releasing"
    )
    return print_report(report, lambda _, width: steps.changes(report, width, quiet, with_summary=False))
