"""One word on what holds back a host's work."""

from fleetctl.model import ObservedGpu, Snapshot

# The driver's reasons for a lowered clock.
_POWER_CAP, _HARDWARE_SLOWDOWN, _THERMAL, _POWER_BRAKE = 0x4, 0x8, 0x20 | 0x40, 0x80
_HOT_C = 80
_BUSY_PERCENT = 85
_LOWERED_CAP = 0.9
_BUSY_CORES = 0.9
_SCARCE_MEMORY = 0.05


def _slowed_by(gpu: ObservedGpu) -> str | None:
    reasons = gpu.clock_reasons or 0
    if reasons & _THERMAL:
        return "heat"
    if reasons & _POWER_BRAKE:
        return "power"
    if reasons & _HARDWARE_SLOWDOWN:  # This one has either cause.
        return "heat" if (gpu.temp_c or 0) >= _HOT_C else "power"
    # Any busy card meets its power cap. That says something only if someone has lowered the cap.
    cap_w, default_w = gpu.power_limit_w, gpu.default_power_limit_w
    return "power" if reasons & _POWER_CAP and cap_w and default_w and cap_w < _LOWERED_CAP * default_w else None


def limit_of(snapshot: Snapshot) -> str | None:
    """`heat`, `power`, `gpu`, `memory` or `cpu`. None if nothing of ours runs there, or nothing is at its limit."""
    running = [occupant for occupant in (*snapshot.workers, *snapshot.tasks) if occupant.running]
    if not running:
        return None
    used = {index for occupant in running for index in occupant.actual_gpus}
    gpus = [gpu for gpu in snapshot.gpus or () if gpu.index in used]
    slowed = set(map(_slowed_by, gpus))
    if cause := next((cause for cause in ("heat", "power") if cause in slowed), None):
        return cause
    utils = [gpu.util for gpu in gpus if gpu.util is not None]
    if utils and sum(utils) / len(utils) >= _BUSY_PERCENT:
        return "gpu"
    total_mib, free_mib = snapshot.total_memory_mib, snapshot.free_memory_mib
    if total_mib and free_mib is not None and free_mib < _SCARCE_MEMORY * total_mib:
        return "memory"
    return "cpu" if snapshot.cores and (snapshot.used_cores or 0) >= _BUSY_CORES * snapshot.cores else None
