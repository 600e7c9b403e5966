"""A worker's crashes, which its keeper counts by cause in its record, so that a controller can tell of each once."""

from __future__ import annotations

import time
from signal import SIGKILL, Signals

from .tail import run_output_tail

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json

_MOST_CAUSES = 6
_MAX_LINE = 160
"""With these limits a record stays about one block long, so that it can be rewritten on a full disk."""


def cause_of(exit_code: int | None, out_of_memory: bool = False) -> str:
    """A shell reports a child's signal as 128 and its number. The kernel's out-of-memory killer sends SIGKILL."""
    if exit_code is None:
        return "unknown"
    if exit_code == 128 + SIGKILL and out_of_memory:
        return "out of memory"
    try:
        return Signals(exit_code - 128).name
    except ValueError:
        return f"status {exit_code}"


def note(record: Json, cause: str) -> None:
    """Count a crash of the run that has just ended, with the last line that it printed."""
    crashes = record["crashes"]
    cause = cause if cause in crashes or len(crashes) < _MOST_CAUSES else "other"
    lines = run_output_tail(record["log"], record["run_log"][1], with_notes=False) if "run_log" in record else []
    count = crashes.get(cause, {}).get("count", 0) + 1
    crashes[cause] = {"count": count, "at": time.time(), "line": lines[-1][:_MAX_LINE] if lines else None}
