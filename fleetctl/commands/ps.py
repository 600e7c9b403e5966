"""`ps` and `gpus`: the GPUs and workers as they are now."""

import asyncio

from fleetctl.agent.messages import CpuSample
from fleetctl.commands.fleet_report import report_of
from fleetctl.commands.selector_hints import selector_hints
from fleetctl.report import Report
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session


async def ps(
    controller: Controller, selection: Selection, window_s: float | None = None, cpu_sample: CpuSample = "none"
) -> Report:
    with selector_hints(
        controller.inventory, selection, "{job} is a job, and not a host or a worker", "see `fleetctl jobs {job}`"
    ):
        async with open_session(controller, selection, only_reads=True) as session:
            session.window_s, session.cpu_sample = window_s or session.window_s, cpu_sample
            await asyncio.gather(fanout.on_each_host(session, fanout.observe), session.read_backlogs())
    return report_of(session)
