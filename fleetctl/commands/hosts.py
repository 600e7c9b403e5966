"""`hosts`: listing the hosts without connecting to them, and forgetting a pinned host key."""

from fleetctl.commands.fleet_report import report_of
from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory.hosts import parse_target
from fleetctl.model import Route
from fleetctl.report import Report
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.session.visit import Visit
from fleetctl.transport.pins import Pins


async def list_hosts(controller: Controller, selection: Selection) -> Report:
    async with open_session(controller, selection, workers=False, only_reads=True) as session:
        if not selection.selectors:
            session.visits += [Visit(host) for host in session.listing.excluded]
        await fanout.resolve_endpoints(session)
        fanout.check_selectors(session)
    return report_of(session)


async def forget_key(controller: Controller, name: str, dry_run: bool) -> None:
    """`name` is a host's name, or a jump host as the inventory or ssh's config spells it."""
    async with open_session(controller, Selection([name]), workers=False) as session:
        hosts = [visit.host for visit in session.visits]
    names = {host.instance for host in hosts if host.instance}
    logins = [(route, host.login) for host in hosts if not host.instance for route in host.routes]
    if not hosts:
        try:
            target = parse_target(name)
            logins = [(Route(target.address, target.port), session.inventory.ssh)]
        except FleetError:
            logins = []
    names |= {(await controller.connections.resolver.resolve(*login)).known_as for login in logins}
    pins = Pins()
    was_pinned = any(map(pins.keys, names)) if dry_run else pins.forget(names)
    if was_pinned:
        return
    if not hosts and session.problems:
        raise FleetError(session.problems[0].code, session.problems[0].message, session.problems[0].fix)
    if not hosts:
        raise session.selection.mismatch() or UsageError("no_match", f"no host matches {name}")
    raise FleetError("no_pin", f"fleetctl has pinned no key for {name}", "for ssh's known_hosts, use `ssh-keygen -R`")
