"""`notify.heartbeat`: a request after each finished `rebalance`, so that a dead man's switch notices when they stop."""

import asyncio

from fleetctl.errors import FleetError
from fleetctl.events.notifications import TIMEOUT_S
from fleetctl.inventory.schema import Inventory
from fleetctl.report import Problem
from fleetctl.secrets import Secrets
from fleetctl.version import __version__


async def _request(url: str) -> None:
    import httpx

    # The address is a secret, and httpx's errors may quote it, so only their type is reported.
    try:
        async with (
            asyncio.timeout(TIMEOUT_S),
            httpx.AsyncClient(headers={"User-Agent": f"fleetctl/{__version__}"}) as http,
            http.stream("GET", url, timeout=TIMEOUT_S) as reply,
        ):
            status = reply.status_code
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ImportError) as error:
        raise FleetError("notify", f"its address cannot be reached ({type(error).__name__})") from None
    if status >= 300:
        raise FleetError("notify", f"its address answered HTTP {status}")


async def beat(inventory: Inventory, secrets: Secrets) -> Problem | None:
    if inventory.notify is None or inventory.notify.heartbeat is None:
        return None
    name = inventory.notify.heartbeat.secret
    try:
        await _request((await secrets.get([name]))[name].strip())
    except FleetError as error:
        fix = error.fix or f"check that the secret {name} holds the whole address, from https:// on"
        return Problem("heartbeat", f"the heartbeat was not delivered: {error.message}", fix=fix)
    return None
