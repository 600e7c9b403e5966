"""Describing a host's pools to its agent, so that it can recognise the workers that others started."""

import collections
from collections.abc import Iterable

from fleetctl.agent.messages import CpuSample, PoolDescription, View
from fleetctl.agent.programs import ANY, WORKER
from fleetctl.inventory.expansion import split_variable
from fleetctl.inventory.pool import Pool
from fleetctl.inventory.program import Program
from fleetctl.inventory.template import fill
from fleetctl.model import DEFAULT_WINDOW_S, Host
from fleetctl.remote.command_line import Invocation, read_command
from fleetctl.remote.launch_spec import workdir_of


def view_of(
    host: Host,
    pools: Iterable[Pool],
    window_s: float = DEFAULT_WINDOW_S,
    may_mark: bool = False,
    cpu_sample: CpuSample = "none",
) -> View:
    described = [_describe(pool, host) for pool in pools]
    return {
        "host": host.name,
        "pools": described,
        "window_s": window_s,
        "may_mark": may_mark,
        "tallies": None,
        "cpu_sample": cpu_sample,
    }


def invocation_of(program: Program, host: Host) -> Invocation:
    """What the command runs, with WORKER in place of the worker's name and ANY for the values that vary."""
    return read_command(fill(program.command, _wildcards(program, host)))


def _wildcards(program: Program, host: Host) -> dict[str, str]:
    values = collections.defaultdict(lambda: ANY, {**program.constants, "worker": WORKER, "pool": program.name})
    if "{host}" in program.command:
        values["host"] = host.name
    return values


def _describe(pool: Pool, host: Host) -> PoolDescription:
    invocation, wildcards = invocation_of(pool, host), _wildcards(pool, host)
    variables = {name: fill(ANY.join(split_variable(name, text)[::2]), wildcards) for name, text in pool.env.items()}
    variables |= dict(invocation.variables)
    return {
        "name": pool.name,
        "workdir": workdir_of(pool, host),
        "folder": invocation.folder,
        "script": invocation.script,
        "module": invocation.module,
        "by_program": pool.adopt is True,
        "pattern": pool.adopt if isinstance(pool.adopt, str) else None,
        "arguments": list(invocation.arguments),
        "name_env": {name: value for name, value in variables.items() if WORKER in value},
        "gpu_count": 0 if pool.per_host is not None else pool.gpu_count,
        "secrets": list(pool.secrets),
        "progress": pool.progress,
    }
