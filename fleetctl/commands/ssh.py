"""`ssh`: the command line that logs in to one host."""

import os
from collections.abc import Sequence

from fleetctl.errors import FleetError, UsageError
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.text import some


async def ssh_command(
    controller: Controller, name: str, options: Sequence[str], command: Sequence[str], terminal: bool
) -> list[str]:
    """It uses the route that answers, and the host's pinned key. `options` are the ssh program's own."""
    async with open_session(controller, Selection([name]), workers=False) as session:
        fanout.check_selectors(session)
    if not session.visits:
        raise FleetError(session.problems[0].code, session.problems[0].message, session.problems[0].fix)
    hosts = [visit.host for visit in session.visits if not visit.host.skipped]
    if not hosts:
        raise FleetError("skipped", f"{name} cannot be reached: {session.visits[0].reason}", "see `fleetctl hosts`")
    if len(hosts) > 1:
        raise UsageError("usage", f"{name} matches {some([host.name for host in hosts])}", "name one, or use exec")
    if hosts[0].local:
        if options:
            raise UsageError("usage", f"{name} is this machine, so ssh is not used", f"leave out {options[0]}")
        return [os.environ.get("SHELL") or "sh", *(["-c", " ".join(command)] if command else [])]
    *ours, separator, destination = await controller.connections.ssh_arguments(hosts[0], terminal)
    # ssh keeps the first value of a setting, so the address and the pinned key stay ours.
    return [*ours, *options, separator, destination, *command]
