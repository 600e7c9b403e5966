"""`run -- CMD`: wait for cards on this machine, and reserve them for this very process, which then becomes CMD."""

import asyncio
import os
from collections.abc import Callable

from msgspec.structs import replace

from fleetctl.agent.procs import LAUNCH_MARK
from fleetctl.errors import FleetError
from fleetctl.fleet.jobs.station import POLL_S
from fleetctl.fleet.orders import device_variables
from fleetctl.inventory.hosts import parse_hosts
from fleetctl.inventory.job import Job
from fleetctl.model import Host, Snapshot
from fleetctl.plan import placement
from fleetctl.transport.channel import Channel
from fleetctl.transport.connections import Connections


def _within_our_share(host: Host, snapshot: Snapshot) -> Host:
    """A CUDA_VISIBLE_DEVICES that is set already, as by Slurm, says which cards are ours to choose from."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return host
    words = [word.strip() for word in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if word.strip()]
    cards = (c for c in snapshot.gpus or () if any(w == str(c.index) or (c.uuid or "").startswith(w) for w in words))
    return replace(host, gpus=tuple(card.index for card in cards))


def _places(job: Job, host: Host, snapshot: Snapshot) -> placement.Placements:
    """Raises where waiting would be no use."""
    if problem := snapshot.gpus_problem:
        raise FleetError(problem.code, problem.message, problem.fix)
    if not snapshot.gpus:
        raise FleetError("no_gpu", "the GPUs cannot be read: this machine shows no NVIDIA GPU", "check nvidia-smi")
    ours = host if job.gpus else _within_our_share(host, snapshot)
    if not (ever := placement.placements_if_empty(job, ours, snapshot)).free:
        why = "; ".join(placement.describe_obstacles(ever.obstacles))
        fix = "ask for less" + (", or unset CUDA_VISIBLE_DEVICES" if ours is not host else "")
        raise FleetError("no_place", f"this machine could never run it: {why}", fix)
    return placement.find_placements(job, "", ours, snapshot, {}, 1)


async def _reserve(agent: Channel, job: Job, snapshot: Snapshot, gpus: tuple[int, ...]) -> str:
    uuids = {card.index: card.uuid for card in snapshot.gpus or ()}
    order = {"pid": os.getpid(), "title": f"run-{os.getpid()}", "pool": "run", "vram_mib": job.vram_mib}
    order["gpus"] = [{"index": index, "uuid": uuids[index]} for index in gpus]
    return await agent.call("reserve", str, order=order)


async def take_cards(job: Job, dry_run: bool, on_wait: Callable[[list[str]], None]) -> dict[str, str] | None:
    """The variables that pin the command. None in a dry run that would have to wait."""
    (host,), connections = parse_hosts("local", "."), Connections(raise_limit=False)
    view = {"host": host.name, "pools": []}
    try:
        while True:
            async with connections.visit(host) as agent:
                snapshot = await agent.call("observe", Snapshot, view=view, lock=not dry_run)
                found = _places(job, host, snapshot)
                if found.free:
                    gpus = found.free[0].gpus
                    mark = {} if dry_run else {LAUNCH_MARK: await _reserve(agent, job, snapshot, gpus)}
                    return device_variables(gpus, snapshot, pin=True) | mark
                agent.tell("unlock")
            on_wait(placement.describe_obstacles(found.obstacles))
            if dry_run:
                return None
            await asyncio.sleep(POLL_S)
    finally:
        await connections.close()
