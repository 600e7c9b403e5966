"""Read the GPUs through NVIDIA's NVML bindings. Any single call may fail while the others work."""

from __future__ import annotations

import pynvml

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from . import Json

_MODES = {1: "exclusive", 2: "prohibited", 3: "exclusive"}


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
            gpu["fault"] = str(error)
        gpus.append(gpu)
    return gpus


def _optional(call: Callable[..., Any], *args: object) -> Any:
    """Call NVML, and return None if the GPU or driver lacks the feature. Errors that mean a faulty GPU are raised."""
    try:
        return call(*args)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
            raise
        return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _fill(gpu: Json, handle: object) -> None:
    gpu["uuid"] = _text(pynvml.nvmlDeviceGetUUID(handle))
    gpu["name"] = _text(pynvml.nvmlDeviceGetName(handle))
    # Prefer version 2 of this call, because version 1 counts the driver's reserved memory as used.
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2) or _optional(
        pynvml.nvmlDeviceGetMemoryInfo, handle
    )
    if memory:
        gpu.update(total_mib=memory.total >> 20, used_mib=memory.used >> 20, free_mib=memory.free >> 20)
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    gpu["util"] = rates.gpu if rates else None
    # This may be the only call that reveals a GPU that needs a reset.
    _optional(pynvml.nvmlDeviceGetPerformanceState, handle)
    mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    mode = _optional(pynvml.nvmlDeviceGetComputeMode, handle)
    gpu["mode"] = "mig" if mig and mig[0] else _MODES.get(mode, "default")
    processes = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if processes is not None:
        gpu["pids"] = [[process.pid, process.usedGpuMemory and process.usedGpuMemory >> 20] for process in processes]
