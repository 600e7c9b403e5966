"""`shell`: wait for GPUs, and hold them for a login shell in this terminal."""

import asyncio
import contextlib
import shlex
import signal
from collections.abc import AsyncIterator, Callable, Sequence

from msgspec.structs import replace

from fleetctl.agent.procs import LAUNCH_MARK
from fleetctl.agent.shell_holder import PID_DESCRIPTOR
from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory import values
from fleetctl.inventory.job import Job, read_priority
from fleetctl.jobs.shell_turn import Seat, ShellTurn
from fleetctl.jobs.turns import Turns
from fleetctl.plan.assign import fits_under
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from fleetctl.store.jobs import JobStore
from fleetctl.transport import forwards
from fleetctl.transport.forwards import Forward


@contextlib.asynccontextmanager
async def _open_turn(
    controller: Controller, selectors: Sequence[str], job: Job, priority: int | None, dry_run: bool
) -> AsyncIterator[ShellTurn]:
    """The queue's defaults stand in for `selectors` and a `priority` that are not given."""
    queue = controller.inventory.queue
    if not fits_under(job, queue.max_gpus):
        message = f"the shell needs {job.gpu_count} GPUs, and `queue.max_gpus` is {queue.max_gpus}"
        raise UsageError("no_place", message, "ask for fewer, or raise that limit")
    if priority is None and "priority" in queue.defaults:
        priority = read_priority(queue.defaults["priority"])
    if not selectors and "hosts" in queue.defaults:
        job = replace(job, hosts=values.list_of(values.words)(queue.defaults["hosts"]))
    async with open_session(controller, Selection(selectors), dry_run, workers=False) as session:
        fanout.check_selectors(session)
        session.visits = [visit for visit in session.visits if job.runs_on(visit.host)]
        if not session.visits:
            if session.problems:
                raise FleetError(session.problems[0].code, session.problems[0].message, session.problems[0].fix)
            why = "the inventory lists no host" if job.hosts is None else "`queue.defaults.hosts` matches no host"
            raise UsageError("no_match", why, "see `fleetctl hosts`, and correct the inventory")
        with (
            contextlib.closing(JobStore(controller.inventory.path)) as store,
            contextlib.closing(Turns(session, store)) as turns,
        ):
            yield ShellTurn(session, turns, replace(job, priority=priority or 0))


async def preview_shell(
    controller: Controller, selectors: Sequence[str], job: Job, priority: int | None, ports: Sequence[Forward]
) -> Seat | list[str]:
    """The GPUs that a shell would get now, or what it would wait for."""
    with forwards.ports_kept(ports):
        async with _open_turn(controller, selectors, job, priority, dry_run=True) as turn:
            return await turn.preview() or turn.reasons()


async def open_shell(
    controller: Controller,
    selectors: Sequence[str],
    job: Job,
    priority: int | None,
    ports: Sequence[Forward],
    terminal: bool,
    on_wait: Callable[[list[str]], None],
    on_seat: Callable[[Seat], None],
) -> int:
    """The shell has this process's input and output. Returns its exit status."""
    with contextlib.ExitStack() as kept_ports:
        kept_ports.enter_context(forwards.ports_kept(ports))
        async with _open_turn(controller, selectors, job, priority, dry_run=False) as turn, turn.seat(on_wait) as seat:
            argv = await _command(controller, seat, ports, terminal)
            kept_ports.close()
            async with forwards.relayed(ports if seat.host.local else ()):
                on_seat(seat)
                return await _run(argv)


async def _command(controller: Controller, seat: Seat, ports: Sequence[Forward], terminal: bool) -> list[str]:
    pipe = f"/proc/{seat.holder_pid}/fd/{PID_DESCRIPTOR}"
    variables = shlex.join(f"{name}={text}" for name, text in {**seat.variables, LAUNCH_MARK: seat.launch}.items())
    lost = "fleetctl: the GPUs are no longer held, or this login has reached another machine"
    # It has no single quote, backslash, `!` or newline, so that fish and tcsh pass it on unchanged.
    script = (
        f'test -p {pipe} && echo $$ >{pipe} && exec env {variables} "${{SHELL:-/bin/sh}}" -l; echo "{lost}" >&2; exit 1'
    )
    if seat.host.local:
        return ["sh", "-c", script]
    *ours, separator, destination = await controller.connections.ssh_arguments(seat.host, terminal)
    options = [*([] if terminal else ["-T"]), "-o", "RemoteCommand=none", "-o", "LogLevel=ERROR"]
    # Without `exec`, the login's own shell would stay as this one's parent, and would catch a Ctrl-C.
    return [*ours, *options, *forwards.ssh_options(ports), separator, destination, f"exec sh -c {shlex.quote(script)}"]


async def _run(argv: Sequence[str]) -> int:
    try:
        process = await asyncio.create_subprocess_exec(*argv)
    except OSError as error:
        raise FleetError("command", f"cannot run {argv[0]}: {error.strerror}", f"install {argv[0]}") from None
    try:
        status = await process.wait()
    finally:
        if process.returncode is None:
            process.send_signal(signal.SIGHUP)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(2):
                    await process.wait()
    return status if status >= 0 else 128 - status
