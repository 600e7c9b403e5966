"""`release`: stopping or destroying rentals."""

import asyncio
from collections.abc import Callable

from msgspec import Struct

from fleetctl.commands.fleet_report import report_of
from fleetctl.errors import FleetError, UsageError
from fleetctl.events import recording
from fleetctl.inventory.rentals import TERMS, Effect
from fleetctl.model import Host
from fleetctl.pools.catalog import Catalog
from fleetctl.releasing.steps import Order, Releaser
from fleetctl.report import Report
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session, open_session
from fleetctl.session.visit import Visit
from fleetctl.text import some


class Proposal(Struct, frozen=True):
    """What `release` is about to do."""

    action: str
    hosts: list[tuple[Host, Effect]]


async def release(
    controller: Controller,
    selection: Selection,
    destroy: bool,
    force: bool,
    dry_run: bool,
    confirm: Callable[[Proposal], bool] = lambda _: True,
) -> Report:
    if not selection.included:
        raise UsageError("usage", "say which hosts to release", "give a name, a glob or tag:NAME")
    order = Order("destroy" if destroy else "stop", "asked for", force)
    async with open_session(controller, selection, dry_run, workers=False) as session:
        if session.listing.problems:
            session.notes.append("Nothing is released while a listing has failed.")
            return report_of(session)
        if mismatch := selection.mismatch():
            # A similar name is not suggested, since it would be that of another rental.
            raise UsageError(mismatch.code, mismatch.message, "`fleetctl hosts` lists them; a destroyed one is gone")
        if not confirm(_proposal(session, order.action)) and not dry_run:
            raise FleetError("declined", "nothing was released")
        await session.read_backlogs()
        releaser, done = Releaser(session, Catalog(session)), 0

        async def release_one(visit: Visit) -> None:
            nonlocal done
            await releaser.release(visit, order)
            done += 1
            controller.on_progress(done, len(session.visits))

        try:
            async with asyncio.TaskGroup() as group:
                for visit in session.visits:
                    group.create_task(release_one(visit))
        finally:
            recording.record_steps(session)
        await fanout.resolve_endpoints(session)
    return report_of(session)


def _proposal(session: Session, action: str) -> Proposal:
    hosts, effects = [visit.host for visit in session.visits], []
    names = [host.name for host in hosts]
    if unrented := [host.name for host in hosts if host.rental is None]:
        fix = "leave it out, or give the host `rental: {provider: vast, id: ...}`"
        raise UsageError("not_rental", f"no provider lists {some(unrented, 3)}", fix)
    if twice := [host for host in hosts if names.count(host.name) > 1]:
        which = some([host.instance or "" for host in twice], 4)
        raise UsageError("duplicate_name", f"{which} have the same name", "give each its own label")
    for host in hosts:
        assert host.rental
        terms = TERMS[host.rental.provider]
        if action not in terms.effects:
            message = f"{terms.title} cannot stop an instance, so {host.name} can only be destroyed"
            raise UsageError("usage", message, "add --destroy, which erases its disk")
        effects.append((host, terms.effects[action]))
    return Proposal(action, effects)
