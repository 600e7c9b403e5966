"""The hold that keeps anything from starting on a host while it is being released."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fleetctl.model import Host
from fleetctl.remote.client import AgentClient
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit

HOLD_S = 600.0
HOLD_AFTER_CALL_S = 3600.0
_RENEW_EVERY_S = 180.0


def has_outlived(called_at: float, now: float) -> bool:
    """Whether the hold that followed a call has lapsed."""
    return abs(now - called_at) > HOLD_AFTER_CALL_S


async def change(session: Session, host: Host, token: str, lasts_s: float) -> None:
    """Renew a hold, or give it up with 0. One that has lapsed is not taken again, and a failure is passed over."""

    async def work(_: Visit, agent: AgentClient) -> None:
        await agent.ping()
        async with agent.lock() as lock:
            if lock.snapshot.release_hold == token:
                await lock.set_release_hold(token, lasts_s)

    await fanout.on_host(session, Visit(host), work)


@contextlib.asynccontextmanager
async def renewed(session: Session, host: Host, token: str, lasts_s: float) -> AsyncIterator[None]:
    """This uses a second connection, since the first may be busy with a large file."""

    async def keep_renewing() -> None:
        while True:
            await asyncio.sleep(_RENEW_EVERY_S)
            await change(session, host, token, lasts_s)

    task = asyncio.create_task(keep_renewing())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
