"""Read the GPUs through NVIDIA's NVML bindings. Any single call may fail while the others work."""

from __future__ import annotations

import ctypes

import pynvml

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from . import Json

_MODES = {1: "exclusive", 2: "prohibited", 3: "exclusive"}
_FAULTS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_UNKNOWN_BYTES = 2**64 - 1
_POWER_CALLS = {
    "power_w": "PowerUsage",
    "power_limit_w": "EnforcedPowerLimit",
    "default_power_limit_w": "PowerManagementDefaultLimit",
}
_IMPOSSIBLE_PIDS = (0, 2**32 - 1)


class _ProcessV1(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_ulonglong))


class _ProcessV2(ctypes.Structure):
    _fields_ = (*_ProcessV1._fields_, ("gpu_instance", ctypes.c_uint), ("compute_instance", ctypes.c_uint))


# The bindings call only the newest of these, which drivers before 510 lack.
_PROCESS_CALLS = (("_v3", _ProcessV2), ("_v2", _ProcessV2), ("", _ProcessV1))


def read_gpus() -> list[Json]:
    pynvml.nvmlInit()
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        gpu: Json = {"index": index}
        try:
            _fill(gpu, pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
                raise
            gpu.update({"denied": True} if error.value == pynvml.NVML_ERROR_NO_PERMISSION else {"fault": str(error)})
        gpus.append(gpu)
    return gpus


def _optional(call: Callable[..., Any], *args: object) -> Any:
    """Call NVML, and return None if the GPU or driver lacks the feature. Errors that mean a faulty GPU are raised."""
    try:
        return call(*args)
    except pynvml.NVMLError as error:
        if error.value in _FAULTS:
            raise
        return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _fill(gpu: Json, handle: object) -> None:
    gpu["uuid"] = _text(pynvml.nvmlDeviceGetUUID(handle))
    gpu["name"] = _text(pynvml.nvmlDeviceGetName(handle))
    gpu.update(_memory(handle))
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    gpu["util"] = rates.gpu if rates else None
    gpu.update(_sensors(handle))
    # This may be the only call that reveals a GPU that needs a reset.
    _optional(pynvml.nvmlDeviceGetPerformanceState, handle)
    mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    mode = _optional(pynvml.nvmlDeviceGetComputeMode, handle)
    gpu["mode"] = "mig" if mig and mig[0] else _MODES.get(mode, "default")
    processes = _optional(_processes, handle)
    if processes is not None:
        gpu["processes"] = len(processes)
        # Early 535 drivers write longer entries, which shifts every pid after the first. Only the count is right then.
        if any(process.pid in _IMPOSSIBLE_PIDS for process in processes):
            gpu["garbled"] = True
        else:
            gpu["pids"] = [[p.pid, None if p.bytes == _UNKNOWN_BYTES else p.bytes >> 20] for p in processes]


def _reading(name: str, kind: Any, *args: object) -> int | None:
    """Ask the library itself for one number, since not every release of the bindings has all of these calls."""
    call, value = getattr(pynvml.nvmlLib, f"nvmlDeviceGet{name}", None), kind()
    return int(value.value) if call and call(*args, ctypes.byref(value)) == pynvml.NVML_SUCCESS else None


def _sensors(handle: object) -> Json:
    found: Json = {"temp_c": _reading("Temperature", ctypes.c_uint, handle, 0)}
    for key, name in _POWER_CALLS.items():
        milliwatts = _reading(name, ctypes.c_uint, handle)
        found[key] = milliwatts and milliwatts / 1000
    reasons = (_reading(f"CurrentClocks{word}Reasons", ctypes.c_ulonglong, handle) for word in ("Event", "Throttle"))
    found["clock_reasons"] = next((bits & 0xFFFF for bits in reasons if bits is not None), None)
    return found


def _memory(handle: object) -> Json:
    # Prefer version 2 of this call, because version 1 counts the driver's reserved memory as used.
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    try:
        memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value in _FAULTS:
            raise
        return {"fault": f"its memory cannot be read ({error})"} if error.value == pynvml.NVML_ERROR_UNKNOWN else {}
    return {"total_mib": memory.total >> 20, "used_mib": memory.used >> 20, "free_mib": memory.free >> 20}


def _processes(handle: object) -> list[Any] | None:
    """The GPU's compute processes, from the newest call that the driver has."""
    for version, entry in _PROCESS_CALLS:
        call = getattr(pynvml.nvmlLib, f"nvmlDeviceGetComputeRunningProcesses{version}", None)
        if call is None:
            continue
        count = ctypes.c_uint(0)
        code = call(handle, ctypes.byref(count), None)
        if code == pynvml.NVML_SUCCESS:
            return []
        if code == pynvml.NVML_ERROR_INSUFFICIENT_SIZE:
            # Leave room for processes that have started since, and twice that for a driver with longer entries.
            count.value += 16
            entries = (entry * (2 * count.value))()
            code = call(handle, ctypes.byref(count), entries)
            if code == pynvml.NVML_SUCCESS:
                return list(entries[: count.value])
        raise pynvml.NVMLError(code)
    return None
