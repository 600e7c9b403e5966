"""`exec`: running one command on every selected host."""

from msgspec import Struct

from fleetctl.commands.each_account import on_each_account
from fleetctl.remote.client import AgentClient
from fleetctl.remote.launch_spec import command_spec
from fleetctl.remote.replies import CommandResult
from fleetctl.report import Problem, Report
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.visit import Visit


class Output(Struct, frozen=True):
    host: str
    exit_code: int | None
    """None if it ran out of time, or in a dry run."""
    lines: tuple[str, ...]
    dropped_bytes: int


async def execute(
    controller: Controller, selection: Selection, script: str, timeout_s: float, dry_run: bool
) -> tuple[Report, list[Output]]:
    outputs = {}
    pool = next((pool for pool in controller.inventory.pools if pool.name in selection.pools), None)

    async def run(visit: Visit, agent: AgentClient) -> None:
        spec = command_spec(script, pool.on(visit.host) if pool else None, visit.host)
        ran = CommandResult() if dry_run else await agent.run(spec, timeout_s)
        outputs[visit.host.name] = Output(visit.host.name, ran.exit_code, ran.lines, ran.dropped_bytes)
        if ran.exit_code:
            visit.add_problem(Problem("exec_failed", f"the command exited with status {ran.exit_code}"))
        elif ran.exit_code is None and not dry_run:
            message = f"the command was killed after {timeout_s:g} s"
            visit.add_problem(Problem("exec_failed", message, fix="raise --timeout"))

    report = await on_each_account(controller, selection, dry_run, run)
    return report, [outputs[host.name] for host in report.hosts if host.name in outputs]
