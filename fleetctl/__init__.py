"""Keep GPU machines busy over SSH.

The names in `__all__` are the public API. Every module inside the package is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from fleetctl.version import __version__ as __version__

if TYPE_CHECKING:
    from fleetctl.errors import FleetError, UsageError
    from fleetctl.fleet import Fleet
    from fleetctl.report import (
        Cleaned,
        CleanReport,
        Cpu,
        Crash,
        Gpu,
        GpuHolder,
        Happening,
        HostReport,
        HostSpend,
        JobReport,
        JobsReport,
        LogLine,
        Memory,
        ModelSpend,
        Outputs,
        Period,
        PeriodReport,
        PoolWork,
        Problem,
        Rate,
        Rental,
        Report,
        Step,
        Summary,
        Task,
        TaskPart,
        Trial,
        TuneGroup,
        TuneReport,
        Worker,
    )

__all__ = [
    "CleanReport",
    "Cleaned",
    "Cpu",
    "Crash",
    "Fleet",
    "FleetError",
    "Gpu",
    "GpuHolder",
    "Happening",
    "HostReport",
    "HostSpend",
    "JobReport",
    "JobsReport",
    "LogLine",
    "Memory",
    "ModelSpend",
    "Outputs",
    "Period",
    "PeriodReport",
    "PoolWork",
    "Problem",
    "Rate",
    "Rental",
    "Report",
    "Step",
    "Summary",
    "Task",
    "TaskPart",
    "Trial",
    "TuneGroup",
    "TuneReport",
    "UsageError",
    "Worker",
]


def __getattr__(name: str) -> object:
    """Import on use, so that `fleetctl --help` pays for none of it."""
    if name not in __all__:
        raise AttributeError(f"module 'fleetctl' has no attribute {name!r}")
    module = {"Fleet": "fleet", "FleetError": "errors", "UsageError": "errors"}.get(name, "report")
    return getattr(importlib.import_module(f"fleetctl.{module}"), name)
