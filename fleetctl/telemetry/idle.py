"""What fleetctl means by idle."""

from fleetctl.model import ObservedGpu, Snapshot

BUSY_PERCENT = 5
BUSY_MIB = 1024


def gpu_is_idle(gpu: ObservedGpu, running: int) -> bool | None:
    """Nothing of ours runs on it, and nobody else seems to use it. None if it cannot be read."""
    if gpu.fault or gpu.used_mib is None:
        return None
    if gpu.garbled:
        return False
    return not running and (gpu.shared or gpu.used_mib < BUSY_MIB) and (gpu.util or 0) < BUSY_PERCENT


def host_is_idle(snapshot: Snapshot) -> bool:
    """Its workers have run out of work, and no task runs there."""
    states = {worker.state for worker in snapshot.workers}
    return "finished" in states and states <= {"finished", "stopped"} and not any(t.present for t in snapshot.tasks)
