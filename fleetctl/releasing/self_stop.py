"""Keeping a host's `self_stop` watcher as the inventory wants it."""

import hashlib
import os

from fleetctl.inventory.rentals import why_unsuitable
from fleetctl.model import Host, SelfStop
from fleetctl.providers.registry import base_url
from fleetctl.releasing.listings import source_of
from fleetctl.releasing.steps import add_step
from fleetctl.remote.client import AgentClient
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.text import duration
from fleetctl.transport.channel import Refused


def _wanted_after_s(host: Host) -> float | None:
    if host.idle and host.idle.self_stop and host.rental and not host.kept:
        return None if why_unsuitable(host.idle, host.rental.provider) else host.idle.after_s
    return None


async def maintain(session: Session, visit: Visit, agent: AgentClient) -> None:
    """An inventory is known by its path. A watcher that another one has set is left alone."""
    assert visit.snapshot
    host, present, after_s = visit.host, visit.snapshot.self_stop, _wanted_after_s(visit.host)
    owner = hashlib.sha256(os.fsencode(session.inventory.path.resolve())).hexdigest()[:16]
    if present and present.owner != owner:
        if present.after_s != after_s:
            visit.notes.append(f"Another inventory has it stop itself once idle for {duration(present.after_s)}.")
        return
    if present == (after_s and SelfStop(owner, after_s)):
        return
    if not session.dry_run:
        url = base_url(source_of(session.inventory, host, host.rental)) if host.rental else ""
        try:
            await agent.set_self_stop(owner, after_s, host.instance or "", url)
        except Refused as error:
            visit.add_problem(error.problem())
            return
    reason = f"it stops itself once idle for {duration(after_s)}" if after_s else "it no longer stops itself"
    add_step(visit, reason, None if session.dry_run else True, "self_stop")
