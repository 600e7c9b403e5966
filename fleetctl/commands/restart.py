"""`restart`: replacing workers in a rollout."""

from fleetctl.commands.fleet_report import report_of
from fleetctl.errors import UsageError
from fleetctl.events import recording
from fleetctl.pools.rollout import roll_out
from fleetctl.report import Report
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.telemetry.rates import sample_rates


async def restart(
    controller: Controller,
    selection: Selection,
    *,
    everything: bool,
    outdated: bool,
    adopted: bool,
    batch: int | None,
    dry_run: bool,
) -> Report:
    if not (selection.selectors or selection.pools or selection.models or everything or outdated):
        raise UsageError("usage", "say which workers to restart", "give a name, a host or a glob, --outdated or --all")
    if batch is not None and batch < 1:
        raise UsageError("usage", "a batch holds at least one worker", "give 1 or more")
    selection.workers_only = True
    async with open_session(controller, selection, dry_run) as session:
        if outdated:
            # Without a pool's files, nothing says which of its workers are outdated.
            unreadable = session.pool_files.unreadable
            session.problems += [unreadable[name] for name in selection.pools or session.pools if name in unreadable]
        await roll_out(session, outdated, adopted, batch)
        recording.record_steps(session)
    return report_of(session, sample_rates(session))
