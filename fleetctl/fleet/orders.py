"""Turning a planned start into the order that the agent carries out."""

from collections.abc import Mapping
from typing import Any

from fleetctl.agent.launch import FREE_PORT
from fleetctl.fleet.adoption import workdir_of
from fleetctl.inventory.pool import Pool
from fleetctl.inventory.template import fill, fill_command, placeholders
from fleetctl.model import Host, Snapshot
from fleetctl.plan.pools import Move


def device_variables(gpus: tuple[int, ...], snapshot: Snapshot, pin: bool) -> dict[str, str]:
    variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if pin and gpus:
        cards = {card.index: card for card in snapshot.cards or ()}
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


def start_order(
    move: Move, pool: Pool, host: Host, snapshot: Snapshot, secrets: Mapping[str, str], revision: str
) -> dict[str, Any]:
    assert move.worker
    port = pool.port and pool.port + (move.place or 0)
    values = {"worker": move.worker, "host": host.name, "pool": pool.name, "port": FREE_PORT}
    values |= card_values(move.gpus, pool.pin)
    script = with_activation(pool.activate, pool.command)
    previous = next((worker for worker in snapshot.workers if worker.name == move.replaces), None)
    uuids = {card.index: card.uuid for card in snapshot.cards or ()}
    return {
        "name": move.worker,
        "pool": pool.name,
        "replaces": move.replaces,
        "place": move.place,
        "gpus": [{"index": index, "uuid": uuids[index]} for index in move.gpus],
        "script": fill_command(script, values),
        "workdir": workdir_of(pool, host),
        "container_env": pool.container_env,
        "env": {
            "PYTHONUNBUFFERED": "1",
            # Keeps setproctitle from wiping the environment, where the launch's mark is.
            "SPT_NOENV": "1",
            **device_variables(move.gpus, snapshot, pool.pin),
            **{name: fill(value, values) for name, value in pool.env.items()},
            "FLEETCTL_WORKER": move.worker,
        },
        "secrets": secrets,
        "log": pool.log and fill(pool.log, values),
        "port": port,
        "last_port": previous and previous.port,
        "wants_port": "port" in placeholders(" ".join([script, pool.log or "", *pool.env.values()])),
        "vram_mib": pool.vram_mib,
        "recipe": pool.recipe,
        "revision": revision,
        "restart": pool.restart,
        "max_restarts": pool.max_restarts,
        "stagger_s": pool.stagger_s,
        "settle_s": pool.settle_s,
        "stop_timeout_s": pool.stop_timeout_s,
        "stall_after_s": pool.stall_after_s,
    }
