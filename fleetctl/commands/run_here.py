"""`run -- CMD`: wait for GPUs on this machine, and reserve them for this process, which then becomes CMD."""

import asyncio
import os
from collections.abc import Callable

from msgspec.structs import replace

from fleetctl.agent.messages import Reserve
from fleetctl.agent.procs import LAUNCH_MARK
from fleetctl.errors import FleetError
from fleetctl.inventory.hosts import parse_hosts
from fleetctl.inventory.job import Job
from fleetctl.jobs.host_loop import POLL_S
from fleetctl.model import Host, Snapshot
from fleetctl.plan.placement import Placements, describe_obstacles, find_placements, placements_if_empty
from fleetctl.remote.client import AgentClient
from fleetctl.remote.launch_spec import assigned_gpus, device_variables
from fleetctl.remote.pool_description import view_of
from fleetctl.transport.connections import Connections


def _within_our_share(host: Host, snapshot: Snapshot) -> Host:
    """A CUDA_VISIBLE_DEVICES that is set already, as by Slurm, says which GPUs are ours to choose from."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return host
    words = [word.strip() for word in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if word.strip()]
    gpus = (c for c in snapshot.gpus or () if any(w == str(c.index) or (c.uuid or "").startswith(w) for w in words))
    return replace(host, gpus=tuple(gpu.index for gpu in gpus))


def _placements(job: Job, host: Host, snapshot: Snapshot) -> Placements:
    """Raises if waiting would be of no use."""
    if problem := snapshot.gpus_problem:
        raise FleetError(problem.code, problem.message, problem.fix)
    if not snapshot.gpus:
        raise FleetError("no_gpu", "the GPUs cannot be read: this machine shows no NVIDIA GPU", "check nvidia-smi")
    ours = host if job.gpus else _within_our_share(host, snapshot)
    if not (ever := placements_if_empty(job, ours, snapshot)).free:
        why = "; ".join(describe_obstacles(ever.obstacles))
        fix = "ask for less" + (", or unset CUDA_VISIBLE_DEVICES" if ours is not host else "")
        raise FleetError("no_place", f"this machine could never run it: {why}", fix)
    return find_placements(job, "", ours, snapshot, {}, 1)


def _reservation(job: Job, snapshot: Snapshot, indices: tuple[int, ...]) -> Reserve:
    pid, gpus = os.getpid(), assigned_gpus(indices, snapshot)
    return {"pid": pid, "title": f"run-{pid}", "pool": "run", "vram_mib": job.vram_mib, "gpus": gpus}


async def take_gpus(job: Job, dry_run: bool, on_wait: Callable[[list[str]], None]) -> dict[str, str] | None:
    """The variables that pin the command. None in a dry run that would have to wait."""
    (host,), connections = parse_hosts("local", "."), Connections(raise_limit=False)
    try:
        while True:
            async with (
                connections.visit(host) as channel,
                AgentClient(channel, view_of(host, ())).lock(not dry_run) as lock,
            ):
                found = _placements(job, host, lock.snapshot)
                if found.free:
                    indices = found.free[0].gpus
                    variables = device_variables(indices, lock.snapshot, pin=True)
                    if not dry_run:
                        variables[LAUNCH_MARK] = await lock.reserve(_reservation(job, lock.snapshot, indices))
                    return variables
            on_wait(describe_obstacles(found.obstacles))
            if dry_run:
                return None
            await asyncio.sleep(POLL_S)
    finally:
        await connections.close()
