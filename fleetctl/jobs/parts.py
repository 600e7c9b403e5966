"""How the ends of its parts add up to the end of a task with `nodes`."""

from collections.abc import Sequence
from typing import Any

from fleetctl.store.tasks import Attempt, Part, TaskEntry

_CLOCKS_AGREE_S = 2.0


def under_way(task: TaskEntry) -> list[Attempt]:
    """The parts whose ends the task still waits for."""
    return [attempt for attempt in task.open if attempt.rank is not None and not attempt.given_up]


def outcome(parts: Sequence[Part]) -> tuple[str, int]:
    """How a start has ended, and the rank of the part that decided it. All the parts must have ended.

    A program fails when it cannot reach its peers. So a failure counts only if no part was cancelled, lost or missing.
    """
    if all(part.state == "done" for part in parts):
        return "done", 0
    if stop_as := next((part.stop_as for part in parts if part.stop_as), None):
        return stop_as, 0
    if any(part.state == "unstarted" for part in parts):
        return "waiting", 0
    if lost := [rank for rank, part in enumerate(parts) if part.state == "lost" or part.cut_off]:
        return "lost", lost[0]
    failed = [rank for rank, part in enumerate(parts) if part.state in ("failed", "incomplete")]
    if not failed:
        return "waiting", 0  # A `retry` has overtaken a `cancel`.
    ended_at = _times_of_the_ends(parts)
    first = min(failed, key=lambda rank: (parts[rank].exit_code == 0, ended_at[rank]))
    return parts[first].state, first


def _times_of_the_ends(parts: Sequence[Part]) -> list[float]:
    """The parts began together. If the hosts' clocks say otherwise, one is wrong, and only the durations count."""
    starts = [part.began_at or 0 for part in parts]
    clocks_agree = max(starts) - min(starts) < _CLOCKS_AGREE_S
    return [(part.ran_s or 0) + (start if clocks_agree else 0) for part, start in zip(parts, starts, strict=True)]


def merged_result(parts: Sequence[Part]) -> tuple[dict[str, Any] | None, tuple[str, ...]]:
    """The result and the notes on it. For a key that several parts give, the lowest rank wins."""
    results = [part.findings.result for part in parts if part.findings.result is not None]
    merged: dict[str, Any] = {}
    for result in results:
        merged |= {key: value for key, value in result.items() if key not in merged}
    notes = dict.fromkeys(note for part in parts for note in part.findings.result_notes)
    return merged if results else None, tuple(notes)
