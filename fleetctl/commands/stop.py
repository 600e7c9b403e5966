"""`stop`: ending workers, until the next `top-up`."""

from fleetctl.commands.fleet_report import report_of
from fleetctl.commands.selector_hints import selector_hints
from fleetctl.errors import UsageError
from fleetctl.events import recording
from fleetctl.plan import reasons
from fleetctl.plan.pools import Move
from fleetctl.plan.stops import plan_stop
from fleetctl.pools.apply import apply_stops, report_moves
from fleetctl.remote.client import AgentClient
from fleetctl.report import Report
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.session.visit import Visit


async def stop(controller: Controller, selection: Selection, everything: bool, adopted: bool, dry_run: bool) -> Report:
    async def stop_on_host(visit: Visit, agent: AgentClient) -> None:
        async with agent.lock(not dry_run) as lock:
            snapshot = lock.snapshot
            # With --gpu, a worker whose GPU cannot be read may or may not be meant, so it is left alone.
            chosen = [] if snapshot.gpus is None and selection.models else selection.workers(visit.host, snapshot)
            moves = plan_stop(chosen, session.pools, selection.selectors, adopted)
            for task in (task for task in selection.tasks(visit.host, snapshot) if task.running):
                moves.append(
                    Move.hold(task, reasons.IsTask(task.pool or "") if task.owner else reasons.RUNS_IN_TERMINAL)
                )
            if not dry_run:
                await apply_stops(session, visit, lock, [move for move in moves if move.action == "stop"])
        report_moves(session, visit, [move for move in moves if dry_run or move.action == "hold"])

    if not (selection.selectors or selection.pools or selection.models or everything):
        raise UsageError("usage", "say which workers to stop", "give a name, a host or a glob, or --all")
    selection.workers_only = True
    with selector_hints(
        controller.inventory, selection, "{job} is a job, and not a worker", "use `fleetctl cancel {selector}`"
    ):
        async with open_session(controller, selection, dry_run) as session:
            await fanout.on_each_host(session, stop_on_host, changes=True)
            recording.record_steps(session)
    return report_of(session)
