"""`metrics`: what `ps` finds, as samples for Prometheus, once or pass after pass."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

from fleetctl.commands.fleet_report import report_of
from fleetctl.errors import UsageError
from fleetctl.inventory.schema import FileSource, Inventory
from fleetctl.metrics.measure import measure
from fleetctl.metrics.samples import Samples
from fleetctl.report import Report
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.rounds import Rounds
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session, open_session

LISTING_TTL_S = 60.0
"""How long a list of hosts is reused before a provider or a command is asked again."""


class Reading(NamedTuple):
    report: Report
    samples: Samples


def _reading_of(session: Session) -> Reading:
    report = report_of(session)
    return Reading(report, measure(session, report))


async def metrics(controller: Controller, selection: Selection, window_s: float | None = None) -> Reading:
    async with open_session(controller, selection, only_reads=True) as session:
        session.cpu_sample = "brief"
        session.window_s = window_s or session.window_s
        await asyncio.gather(fanout.on_each_host(session, fanout.observe), session.read_backlogs())
    return _reading_of(session)


async def readings(controller: Controller, select: Callable[[], Selection], every_s: float) -> AsyncGenerator[Reading]:
    """Read the fleet again and again over open connections, following the inventory as it is edited."""
    first = True
    async with contextlib.aclosing(Rounds(fanout.observe)) as rounds:
        while True:
            began = controller.clock.monotonic()
            async with open_session(controller, select(), only_reads=True) as session:
                session.cpu_sample = "brief"
                await asyncio.gather(rounds.count(session), session.read_backlogs())
            try:
                # A selector may yet match something on a host that has not answered.
                if all(visit.state != "listed" for visit in session.visits):
                    fanout.check_selectors(session)
            except UsageError as error:
                if first:
                    raise
                session.problems.append(error.problem())  # Its hosts have left, and may come back.
            yield _reading_of(session)
            await asyncio.sleep(every_s - (controller.clock.monotonic() - began))
            first, before = False, controller.inventory
            controller.reload()
            controller.listing_ttl_s = _listing_ttl_s(before, controller.inventory)


def _listing_ttl_s(before: Inventory, now: Inventory) -> float:
    edited = (before.hosts, before.sources, before.ssh) != (now.hosts, now.sources, now.ssh)
    return 0 if edited or all(isinstance(source, FileSource) for source in now.sources) else LISTING_TTL_S
