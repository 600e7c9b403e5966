"""Finding out what happened on a host whose connection was lost while workers were being started or stopped."""

from collections.abc import Awaitable, Callable

from fleetctl.plan.pools import Goal
from fleetctl.pools.apply import resume_moves
from fleetctl.pools.host import HostPools
from fleetctl.pools.overlap import check_loaded_files
from fleetctl.remote.client import AgentClient
from fleetctl.session import fanout
from fleetctl.session.visit import Visit


async def confirm(host: HostPools, goal: Goal, then: Callable[[AgentClient], Awaitable[None]]) -> None:
    """If a reply was lost, connect once more, report how those moves really went, and go on with `then`."""
    visit = host.visit

    async def work(_: Visit, agent: AgentClient) -> None:
        async with agent.lock() as lock:
            await resume_moves(host, lock, goal)
        await check_loaded_files(host, agent, goal)
        await then(agent)

    if host.unconfirmed and visit.state == "unreachable":
        lost = visit.reopen()
        await fanout.on_host(host.session, visit, work)
        if host.unconfirmed:
            visit.problems += [problem for problem in lost if problem not in visit.problems]
    host.unconfirmed = None
