"""`disconnect`."""

import asyncio

from fleetctl.cli.output import print_report
from fleetctl.commands.disconnect import disconnect


def run_disconnect(dry_run: bool, quiet: bool) -> int:
    report = asyncio.run(disconnect(dry_run))
    said = report.notes or (() if quiet else ("No connections are being kept.",))
    return print_report(report, lambda *_: [[(sentence, "")] for sentence in said])
