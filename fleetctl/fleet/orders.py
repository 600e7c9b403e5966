"""Turning a planned start into the order that the agent carries out."""

from collections.abc import Mapping, Sequence
from typing import Any

from fleetctl.agent.launch import FREE_PORT
from fleetctl.fleet.adoption import host_values, workdir_of
from fleetctl.fleet.manifest import Item
from fleetctl.inventory.pool import Pool
from fleetctl.inventory.program import Program, digest
from fleetctl.inventory.template import Value, fill, fill_command, placeholders
from fleetctl.model import Host, Snapshot
from fleetctl.plan.pools import Move

SETUP_TIMEOUT_S = 3600
Order = dict[str, Any]
_ONCE: Order = {
    **dict.fromkeys(("replaces", "place", "log", "port", "last_port", "vram_mib", "recipe", "revision", "ready")),
    **dict.fromkeys(("max_restarts", "stall_after_s", "timeout_s")),
    "gpus": [],
    "secrets": {},
    "wants_port": False,
    "restart": "never",
    "stagger_s": 0,
    "settle_s": 0,
    "extra": {},
}
"""An order's defaults: run once, on no card."""


def device_variables(gpus: tuple[int, ...], snapshot: Snapshot, pin: bool) -> dict[str, str]:
    variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if pin and gpus:
        cards = {card.index: card for card in snapshot.gpus or ()}
        # CUDA may skip a sick or MIG card when it counts. Otherwise indices are safer: some programs parse them.
        exact = any(card.fault or card.mode == "mig" for card in cards.values())
        variables["CUDA_VISIBLE_DEVICES"] = ",".join((exact and cards[index].uuid) or str(index) for index in gpus)
    return variables


def card_values(gpus: tuple[int, ...], pin: bool) -> dict[str, str]:
    return {
        "gpus": ",".join(map(str, gpus)),
        "devices": ",".join(map(str, range(len(gpus)) if pin else gpus)),
        "gpu_count": str(len(gpus)),
    }


def with_activation(activate: str | None, command: str) -> str:
    return f"{{ {activate}\n}} || exit\n{command}" if activate else command


def launch_order(
    program: Program, name: str, host: Host, snapshot: Snapshot, gpus: tuple[int, ...], values: Mapping[str, Value]
) -> Order:
    """What a worker and a task have in common."""
    values = {"port": FREE_PORT, **host_values(program, host), **card_values(gpus, program.pin), **values}
    script = with_activation(program.activate, program.command)
    uuids = {card.index: card.uuid for card in snapshot.gpus or ()}
    return _ONCE | {
        "name": name,
        "pool": program.name,
        "gpus": [{"index": index, "uuid": uuids[index]} for index in gpus],
        "script": fill_command(script, values),
        "workdir": workdir_of(program, host),
        "container_env": program.container_env,
        "env": {
            "PYTHONUNBUFFERED": "1",
            # Keeps setproctitle from wiping the environment, where the launch's mark is.
            "SPT_NOENV": "1",
            **device_variables(gpus, snapshot, program.pin),
            **{variable: fill(value, values) for variable, value in program.env.items()},
            "FLEETCTL_WORKER": name,
        },
        "log": program.log and fill(program.log, values),
        "wants_port": "port" in placeholders(" ".join([script, program.log or "", *program.env.values()])),
        "vram_mib": program.vram_mib,
        "stop_timeout_s": program.stop_timeout_s,
        "stall_after_s": program.stall_after_s,
    }


def start_order(move: Move, pool: Pool, host: Host, snapshot: Snapshot) -> Order:
    assert move.worker
    previous = next((worker for worker in snapshot.workers if worker.name == move.replaces), None)
    return launch_order(pool, move.worker, host, snapshot, move.gpus, {"worker": move.worker}) | {
        "replaces": move.replaces,
        "place": move.ordinal,
        "port": pool.port and pool.port + (move.ordinal or 0),
        "last_port": previous and previous.port,
        "recipe": pool.recipe,
        "restart": pool.restart,
        "max_restarts": pool.max_restarts,
        "stagger_s": pool.stagger_s,
        "settle_s": pool.settle_s,
    }


def command_order(script: str, program: Program | None, host: Host, activate: bool = True) -> Order:
    """A command in a program's folder, with those of its variables that are the same for all its workers."""
    if program is None:
        return {"script": script, "workdir": None, "container_env": True, "env": {}}
    values = host_values(program, host)
    shared = {name: value for name, value in program.env.items() if values.keys() >= set(placeholders(value))}
    activation = program.activate if activate and values.keys() >= set(placeholders(program.activate or "")) else None
    return {
        "script": with_activation(activation and fill_command(activation, values), script),
        "workdir": workdir_of(program, host),
        "container_env": program.container_env,
        "env": {name: fill(value, values) for name, value in shared.items()},
    }


def setup_order(program: Program, host: Host, files: Sequence[Item]) -> Order:
    # Here `activate` may fail: the setup may be what makes its environment.
    script = fill_command(f"{program.activate or ':'}\nset -e\n{program.setup}", host_values(program, host))
    order = _ONCE | command_order(script, program, host, activate=False)
    return order | {
        "name": program.name,
        "pool": program.name,
        "revision": digest(script, order["workdir"], [(item.name, item.digest) for item in files]),
        "stop_timeout_s": 10,
        "timeout_s": SETUP_TIMEOUT_S,
    }
