"""Forgetting a pinned host key."""

from fleetctl.errors import FleetError, UsageError
from fleetctl.fleet.engine import Engine
from fleetctl.fleet.selection import Selection
from fleetctl.inventory.hosts import parse_target
from fleetctl.model import Route
from fleetctl.transport.pins import Pins


async def forget_key(engine: Engine, name: str, dry_run: bool) -> None:
    """`name` is a host's, or a jump host as the inventory or ssh's config spells it."""
    resolver = engine.connections.resolver
    async with engine.begin(Selection([name]), workers=False) as run:
        hosts = [visit.host for visit in run.visits]
    names = {host.instance for host in hosts if host.instance}
    logins = [(route, host.login) for host in hosts if not host.instance for route in host.routes]
    if not hosts:
        try:
            target = parse_target(name)
            logins = [(Route(target.address, target.port), run.inventory.ssh)]
        except FleetError:
            logins = []
    names |= {(await resolver.resolve(*login)).known_as for login in logins}
    pins = Pins()
    was_pinned = any(map(pins.keys, names)) if dry_run else pins.forget(names)
    if was_pinned:
        return
    if not hosts and run.problems:
        raise FleetError(run.problems[0].code, run.problems[0].message, run.problems[0].fix)
    if not hosts:
        raise run.selection.mismatch() or UsageError("no_match", f"no host matches {name}")
    raise FleetError("no_pin", f"fleetctl has pinned no key for {name}", "for ssh's known_hosts, use `ssh-keygen -R`")
