"""Building what the agent needs to start a worker, a task, a setup or a single command."""

from collections.abc import Mapping, Sequence

from fleetctl.agent.environment import FREE_PORT
from fleetctl.agent.messages import AssignedGpu, Checks, CommandSpec, LaunchSpec
from fleetctl.files import home_as_tilde
from fleetctl.inventory.expansion import fill_path, fill_variable
from fleetctl.inventory.pool import Pool
from fleetctl.inventory.program import Program, digest
from fleetctl.inventory.template import Value, fill, fill_command, placeholders
from fleetctl.model import Host, LocalFile, Snapshot
from fleetctl.plan.pools import Move
from fleetctl.remote.shell_checks import PRELUDE, Checked, add_checks

SETUP_TIMEOUT_S = 3600


def host_values(program: Program, host: Host) -> dict[str, str]:
    """The placeholders that have one value on a host."""
    return {"host": host.name, "pool": program.name, **program.constants}


def workdir_of(program: Program, host: Host) -> str | None:
    return program.workdir and home_as_tilde(fill(program.workdir, host_values(program, host)))


def device_variables(indices: tuple[int, ...], snapshot: Snapshot, pin: bool) -> dict[str, str]:
    variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if pin and indices:
        gpus = {gpu.index: gpu for gpu in snapshot.gpus or ()}
        # CUDA may not count a faulty, denied or MIG GPU. Otherwise indices are safer, since some programs parse them.
        by_uuid = any(gpu.out_of_reach or gpu.mode == "mig" for gpu in gpus.values())
        variables["CUDA_VISIBLE_DEVICES"] = ",".join((by_uuid and gpus[index].uuid) or str(index) for index in indices)
    return variables


def assigned_gpus(indices: tuple[int, ...], snapshot: Snapshot) -> list[AssignedGpu]:
    uuids = {gpu.index: gpu.uuid for gpu in snapshot.gpus or ()}
    return [{"index": index, "uuid": uuids[index]} for index in indices]


def _gpu_values(indices: tuple[int, ...], pin: bool) -> dict[str, str]:
    return {
        "gpus": ",".join(map(str, indices)),
        "devices": ",".join(map(str, range(len(indices)) if pin else indices)),
        "gpu_count": str(len(indices)),
    }


def _with_activation(activate: str | None, command: str) -> str:
    return f"{{ {activate}\n}} || exit\n{command}" if activate else command


def _checked(program: Program, key: str, text: str | None, after: Checked | None = None) -> Checked:
    """The value of `activate`, `command` or `setup`, with the checks that the program's `strict` asks for."""
    if not text or program.strict is False:
        return Checked(text or "")
    stops = bool(program.strict) or key == "setup"
    return add_checks(text, key, stops, watch_jobs=key != "activate", first_number=len(after.lines) if after else 0)


def _checks(script: str, *parts: Checked) -> Checks | None:
    """`script` is made of the parts, with its placeholders filled in."""
    lines = [list(line) for part in parts for line in part.lines]
    notes = [part.note for part in parts if part.note]
    return {"script": PRELUDE + script, "lines": lines, "notes": notes} if lines or notes else None


def _run_once(command: CommandSpec, name: str, program: Program) -> LaunchSpec:
    """A spec with the defaults: run once, on no GPU."""
    return {
        **command,
        "name": name,
        "pool": program.name,
        "needs_bash": bool(program.strict),
        "gpus": [],
        "secrets": {},
        "log": None,
        "replaces": None,
        "place": None,
        "port": None,
        "last_port": None,
        "wants_port": False,
        "vram_mib": None,
        "recipe": None,
        "revision": None,
        "ready": None,
        "restart": "never",
        "max_restarts": None,
        "stagger_s": 0,
        "settle_s": 0,
        "stop_timeout_s": 10,
        "stall_after_s": None,
        "timeout_s": None,
        "extra": {},
    }


def program_spec(
    program: Program, name: str, host: Host, snapshot: Snapshot, gpus: tuple[int, ...], values: Mapping[str, Value]
) -> LaunchSpec:
    """The part that a worker's spec and a task's spec have in common."""
    values = {"port": FREE_PORT, **host_values(program, host), **_gpu_values(gpus, program.pin), **values}
    script = _with_activation(program.activate, program.command)
    activation = _checked(program, "activate", program.activate)
    work = _checked(program, "command", program.command, after=activation)
    command: CommandSpec = {
        "script": fill_command(script, values),
        "checks": _checks(fill_command(_with_activation(activation.text, work.text), values), activation, work),
        "workdir": workdir_of(program, host),
        "container_env": program.container_env,
        "env": {
            "PYTHONUNBUFFERED": "1",
            # This keeps setproctitle from wiping the environment, which holds the launch id.
            "SPT_NOENV": "1",
            **device_variables(gpus, snapshot, program.pin),
            **{variable: fill_variable(variable, value, values) for variable, value in program.env.items()},
            "FLEETCTL_WORKER": name,
        },
    }
    return _run_once(command, name, program) | {
        "gpus": assigned_gpus(gpus, snapshot),
        "log": program.log and fill_path(program.log, values),
        "wants_port": "port" in placeholders(" ".join([script, program.log or "", *program.env.values()])),
        "vram_mib": program.vram_mib,
        "stop_timeout_s": program.stop_timeout_s,
        "stall_after_s": program.stall_after_s,
    }


def worker_spec(move: Move, pool: Pool, host: Host, snapshot: Snapshot) -> LaunchSpec:
    assert move.worker
    previous = next((worker for worker in snapshot.workers if worker.name == move.replaces), None)
    return program_spec(pool, move.worker, host, snapshot, move.gpus, {"worker": move.worker}) | {
        "replaces": move.replaces,
        "place": move.ordinal,
        "port": pool.port and pool.port + (move.ordinal or 0),
        "last_port": previous.port if previous else None,
        "recipe": pool.recipe,
        "restart": pool.restart,
        "max_restarts": pool.max_restarts,
        "stagger_s": pool.stagger_s,
        "settle_s": pool.settle_s,
    }


def command_spec(script: str, program: Program | None, host: Host, activate: bool = True) -> CommandSpec:
    """A command in a program's folder, with those of its variables that are the same for all its workers."""
    if program is None:
        return {"script": script, "checks": None, "workdir": None, "container_env": True, "env": {}}
    values = host_values(program, host)
    shared = {name: value for name, value in program.env.items() if values.keys() >= set(placeholders(value))}
    activation = program.activate if activate and values.keys() >= set(placeholders(program.activate or "")) else None
    checked = _checked(program, "activate", activation)
    return {
        "script": _with_activation(activation and fill_command(activation, values), script),
        "checks": _checks(_with_activation(fill_command(checked.text, values), script), checked),
        "workdir": workdir_of(program, host),
        "container_env": program.container_env,
        "env": {name: fill_variable(name, value, values) for name, value in shared.items()},
    }


def setup_spec(program: Program, host: Host, files: Sequence[LocalFile]) -> LaunchSpec:
    def whole(setup: str | None) -> str:
        # Here `activate` may fail, because the setup may be what creates its environment.
        return fill_command(f"{program.activate or ':'}\nset -e\n{setup}", host_values(program, host))

    # The revision is a digest of the script without checks, so that a change to the checks reruns no setup.
    script, setup = whole(program.setup), _checked(program, "setup", program.setup)
    command = command_spec(script, program, host, activate=False)
    return _run_once(command, program.name, program) | {
        "checks": _checks(whole(setup.text), setup),
        "revision": digest(script, command["workdir"], [(file.name, file.digest) for file in files]),
        "timeout_s": SETUP_TIMEOUT_S,
    }


def setup_revision(program: Program, host: Host, files: Sequence[LocalFile]) -> str | None:
    return setup_spec(program, host, files)["revision"] if program.setup else None
