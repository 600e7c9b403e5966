"""`ps` and `gpus`: the GPUs and workers as they are now."""

from fleetctl.commands.fleet_report import report_of
from fleetctl.report import Report
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.telemetry.rates import sample_rates


async def ps(controller: Controller, selection: Selection) -> Report:
    async with open_session(controller, selection) as session:
        await fanout.on_each_host(session, fanout.observe)
    return report_of(session, sample_rates(session))
