"""Making a host ready for a pool: its files, then its setup. This happens outside the host lock."""

from msgspec import Struct

from fleetctl.fleet import copying
from fleetctl.fleet.adoption import workdir_of
from fleetctl.fleet.engine import Pass, Visit
from fleetctl.fleet.orders import SETUP_TIMEOUT_S, setup_order
from fleetctl.inventory.program import Program
from fleetctl.report import Problem, Step
from fleetctl.text import count, encodable, some
from fleetctl.transport.channel import Channel, Refused


class _Setup(Struct, frozen=True):
    state: str
    exit_code: int | None = None
    timed_out: bool = False
    log: tuple[str, ...] = ()


async def prepare(run: Pass, visit: Visit, agent: Channel, program: Program, wait_s: float) -> Problem | None:
    """What keeps the program from starting here, if anything does. It is done once for each host in a pass."""
    if program.name not in visit.prepared:
        try:
            visit.prepared[program.name] = await _prepare(run, visit, agent, program, wait_s)
        except Refused as error:
            visit.prepared[program.name] = error.problem()
    return visit.prepared[program.name]


async def _prepare(run: Pass, visit: Visit, agent: Channel, program: Program, wait_s: float) -> Problem | None:
    def step(action: str, reason: str, ok: bool) -> None:
        result = None if run.dry_run else ok
        visit.steps.append(Step(action=action, pool=program.name, worker=None, gpus=(), reason=reason, ok=result))

    workdir, items = workdir_of(program, visit.host), run.manifests[program.name]
    if stale := await copying.differing(agent, workdir, items) if items else []:
        if not run.dry_run:
            await copying.send(agent, workdir, stale)
        step("copy", f"{count(len(stale), 'file')}: {some([encodable(item.name) for item in stale], 3)}", True)
    if not program.setup:
        return None
    order = setup_order(program, visit.host, items)
    if await agent.call("is_set_up", bool, order=order):
        if not run.dry_run:
            agent.tell("make_folder", workdir=workdir)
        return None
    outcome = _Setup("finished")
    if not run.dry_run:
        order["secrets"] = await run.secrets.get(program.secrets)
        outcome = await agent.call("set_up", _Setup, wait_s, order=order, wait_s=wait_s)
    if outcome.state == "running":
        message = f"the setup of {program.name} is still running"
        return Problem("setup_running", message, fix="it goes on by itself, and a later pass will start the workers")
    step("setup", "new host, setup or files", outcome.state == "finished")
    if outcome.state == "finished":
        return None
    how = (
        f"took more than {SETUP_TIMEOUT_S // 60} minutes"
        if outcome.timed_out
        else f"exited with status {outcome.exit_code}"
    )
    fix = "correct `setup` or the host; the next pass tries again"
    return Problem("setup_failed", f"the setup of {program.name} {how}", fix=fix, log=outcome.log[-8:])
