"""Turning what a host says that a task has left into the task's `result`, which is always valid as JSON."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

from fleetctl.remote.replies import TaskResult
from fleetctl.text import encodable

MAX_DEPTH = 20
_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)


def number_in(text: str) -> int | float | None:
    """The number that this text is, if it is one."""
    if len(text) > 400 or not _NUMBER.fullmatch(text):
        return None
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def result_of(found: TaskResult, metrics: Iterable[str]) -> tuple[dict[str, Any] | None, tuple[str, ...]]:
    """The result, and the notes on what is left out of it. What the task wrote wins over a metric of the same name."""
    result, notes = None, found.notes
    if found.data is not None:
        try:
            result = _storable(dict(json.loads(found.data).items()), MAX_DEPTH)
        except (ValueError, AttributeError, RecursionError):
            why = f"it is nested more than {MAX_DEPTH} deep, or holds a number that is too long"
            notes = (*notes, f"Its $FLEETCTL_RESULT is left out, because {why}.")
    for name in metrics:
        if name in found.metrics:
            # A pattern such as loss=(\S+) also takes the comma of `loss=0.5, step=3`.
            number = number_in(found.metrics[name].strip().rstrip(",;"))
            result = result or {}
            result.setdefault(name, found.metrics[name] if number is None else _storable(number, 1))
    return result, notes


def _storable(value: Any, depth: int) -> Any:
    """JSON has no NaN or infinity, and few readers take whole numbers past 64 bits, so those become text."""
    if isinstance(value, dict | list) and not depth:
        raise RecursionError
    if isinstance(value, dict):
        return {encodable(key): _storable(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_storable(item, depth - 1) for item in value]
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return str(value) if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64 else value
