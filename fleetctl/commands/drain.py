"""`drain` and `undrain`: keeping new workers and tasks off a host."""

from msgspec.structs import replace

from fleetctl.commands.fleet_report import report_of
from fleetctl.errors import UsageError
from fleetctl.events import recording
from fleetctl.remote.client import AgentClient
from fleetctl.report import Report, Step
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.session.visit import Visit


async def set_drained(controller: Controller, selection: Selection, drained: bool, dry_run: bool) -> Report:
    action, reason = ("drain", "nothing new starts here") if drained else ("undrain", "workers may start here again")

    async def change(visit: Visit, agent: AgentClient) -> None:
        # The lock makes sure that no pass which counted before the drain starts anything after it.
        async with agent.lock(not dry_run) as lock:
            if lock.snapshot.drained == drained:
                return
            if not dry_run:
                await lock.set_drained(drained)
                visit.snapshot = replace(lock.snapshot, drained=drained)
                await agent.read_progress()
        ok = None if dry_run else True
        visit.steps.append(Step(action=action, pool=None, worker=None, gpus=(), reason=reason, ok=ok))

    if not selection.selectors:
        raise UsageError("usage", "say which hosts", "give a name, a glob or tag:NAME")
    async with open_session(controller, selection, dry_run, workers=False) as session:
        await fanout.on_each_host(session, change)
        recording.record_steps(session)
    return report_of(session)
