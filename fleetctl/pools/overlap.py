"""Finding the new workers that may have loaded files which another pass put in place while they were starting."""

from msgspec.structs import replace

from fleetctl.plan.pools import Goal, Move
from fleetctl.plan.reasons import SimpleReason
from fleetctl.pools.apply import apply_stops
from fleetctl.pools.host import HostPools
from fleetctl.remote.client import AgentClient
from fleetctl.remote.replies import Outcome
from fleetctl.report import Problem

_RESTART_THEM = (
    "they may have loaded those files; unless the other command replaces them, give their names to `fleetctl restart`"
)


async def check_loaded_files(host: HostPools, agent: AgentClient, goal: Goal) -> None:
    """Such a start has failed, and says nothing about its revision, whether the worker has settled or crashed.

    A rollout stops the worker, so that it is put back. `top-up` and `rebalance` leave it running.
    """
    unsure = set[tuple[str, str]]()
    for pool, (revision, moves) in list(host.unchecked.items()):
        if await host.has_other_files(agent, revision, thorough=goal.rollout):
            for move in moves:
                name = move.worker or ""
                message = f"another fleetctl put other files of the pool {pool} here while a worker was starting"
                fix = "run one rollout at a time" if goal.rollout else _RESTART_THEM
                problem = Problem("files", message, fix=fix, worker=name)
                host.started[move.replaces or name] = name, Outcome(False, problem=problem)
                host.visit.add_problem(problem)
                unsure.add((name, revision.name))
        del host.unchecked[pool]
    if unsure and goal.rollout:
        async with agent.lock() as lock:
            workers = (w for w in lock.snapshot.workers if w.running and (w.name, w.revision) in unsure)
            holds = (Move.hold(worker, SimpleReason.OTHER_FILES) for worker in workers)
            stops = [replace(hold, action="stop", intent="vacate") for hold in holds]
            await apply_stops(host.session, host.visit, lock, stops)
