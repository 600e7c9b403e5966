"""The cards, through NVIDIA's own bindings. Each call can fail by itself."""

from __future__ import annotations

import pynvml

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from . import Json

_MODES = {1: "exclusive", 2: "prohibited", 3: "exclusive"}


def read_cards() -> list[Json]:
    pynvml.nvmlInit()
    cards = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        card: Json = {"index": index}
        try:
            _fill(card, pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
                raise
            card["fault"] = str(error)
        cards.append(card)
    return cards


def _optional(call: Callable[..., Any], *args: object) -> Any:
    """None for what this card or driver does not offer. An error that means a sick card goes on up."""
    try:
        return call(*args)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
            raise
        return None


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _fill(card: Json, handle: object) -> None:
    card["uuid"] = _text(pynvml.nvmlDeviceGetUUID(handle))
    card["name"] = _text(pynvml.nvmlDeviceGetName(handle))
    # Version 1 counts the driver's reserve as used.
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2) or _optional(
        pynvml.nvmlDeviceGetMemoryInfo, handle
    )
    if memory:
        card.update(total_mib=memory.total >> 20, used_mib=memory.used >> 20, free_mib=memory.free >> 20)
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    card["util"] = rates.gpu if rates else None
    # A card that needs a reset may say so here and nowhere else.
    _optional(pynvml.nvmlDeviceGetPerformanceState, handle)
    mig = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    mode = _optional(pynvml.nvmlDeviceGetComputeMode, handle)
    card["mode"] = "mig" if mig and mig[0] else _MODES.get(mode, "default")
    users = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if users is not None:
        card["pids"] = [[user.pid, user.usedGpuMemory and user.usedGpuMemory >> 20] for user in users]
