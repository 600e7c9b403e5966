"""Read a `progress` counter from a log, and work out how fast it rises.

This applies a user's pattern, so it runs in a child. Only a bounded part of the log is read.
"""

from __future__ import annotations

import re

from .logfile import NOTE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import List, Optional

    from . import Json
    from .log_history import LogHistory, Point

    Values = List[Optional[float]]
    """A counter's values in order. None stands where the worker was started."""

_BLOCK_BYTES = 2 << 10
_PROBES = 16
_PROBE_BYTES = 64 << 10
"""How far a probe reads on to find a value."""
_SEARCH_BYTES = 1 << 20
"""How far to look for the value at either end of a window."""
_WHOLE_BYTES = 256 << 10
"""The most that is read in full, where probes will not do."""
_TALLY_BYTES = 4 << 20
"""The same for a tally, which cannot choose a shorter time."""
_MOST_RESETS = 3
"""Probes that see more resets than this have probably missed others."""
_LEAP = 20
_SHORTEST_S = 1.0
_STEPS_AFTER_A_CHANGE = 3

_NUMBER = re.compile(r"\s*([0-9][0-9,_]{0,24}(?:\.[0-9]+)?(?:[eE]\+?[0-9]{1,2})?) ?([kKMGBT]?)\s*")
_REST_OF_NUMBER = re.compile(r"(?:,[0-9]{3})+(?![0-9])|(?:\.[0-9]+)?[kKMGT]\b")
_MAY_GO_ON = re.compile(r"[0-9,._]*[kKMGBT]?\Z")
_FACTORS = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12}
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_KEEPERS_LINE = re.compile(re.escape(NOTE) + r" [0-9: -]+\] (.*)")


def parse_count(text: str) -> float | None:
    """Read a number such as `1200`, `1,200`, `1.20k` or `3M`."""
    number = _NUMBER.fullmatch(text)
    value = number and round(float(number[1].replace(",", "").replace("_", "")) * _FACTORS[number[2]], 6)
    return value if value is not None and value <= 1e16 else None


def rise(values: Values) -> tuple[float, int]:
    """Return the units of work that these values show, and the number of steps in which the counter rose.

    The first value after a start or a reset is work only if it is about one step. A larger one has been resumed. So
    has a counter that shows 0, as a new progress bar does, and then leaps by far more than any other step.
    """
    steps: list[float] = []
    from_zero: list[float] = []
    firsts = []
    for position, value in enumerate(values):
        before = values[position - 1] if position else value
        if value is None or value == before:
            continue
        if before is None or value < before:
            firsts.append(value)
        else:
            (steps if before else from_zero).append(value - before)
    largest = max(steps, default=0)
    steps += [step for step in from_zero if step <= _LEAP * largest or not largest]
    usual = sorted(steps)[len(steps) // 2] if steps else 0
    return sum(steps) + sum(value for value in firsts if value <= 1.5 * usual), len(steps)


def _falls(before: float | None, after: float | None) -> bool:
    return before is not None and (after is None or after < before)


class Counter:
    def __init__(self, log: LogHistory, regex: re.Pattern[str]) -> None:
        self._log = log
        self._regex = regex
        self._match_end = 0
        """Where the line of the last value ends, in the range that was read last."""

    def measure(self, window_s: float, changed_s: float | None) -> Json:
        """Return the latest value, and the rate over the window.

        `changed_s` is how long ago a worker came to its GPU or left it. The rate is taken from then on, once that is
        long enough to tell, because the rates of a GPU's workers only add up over a time in which they all ran.
        """
        log, found = self._log, {}
        ending = self._last_before(log.size)
        if ending and ending[-1] is not None:
            found = {"count": ending[-1], "counted_at": log.written_at(self._match_end)}
        points = [point for point in log.points if point.position >= log.start]
        if changed_s is not None and changed_s < window_s:
            since = [point for point in points if point.shortest_s <= changed_s]
            rate = self._rate(since, changed_s, _STEPS_AFTER_A_CHANGE)
            if rate.get("per_hour"):
                return {**found, **rate}
        rate = self._rate(points, window_s, 1)
        if "per_hour" not in rate and not found:
            return {"no_rate": "unmatched"}
        return {**found, **rate}

    def work_from(self, start: int | None) -> tuple[float | None, float | None]:
        """Return the units of work from this position on, and the latest value. None stands for unknown."""
        log, run, values = self._log, self._log.run_start, None
        latest = next((value for value in reversed(self._last_before(log.size)) if value is not None), None)
        if start is None:
            return None, latest
        if log.size - start > _WHOLE_BYTES and not (run and run.position > start):
            values = self._probe(start)
        if values is None and log.size - start <= _TALLY_BYTES:
            values = self._read(start, log.size)
        if values is None:
            return None, latest
        # The values before the start show how large a step is, which decides whether a first value is work.
        before = self._last_before(start) or [None]
        return max(0, rise([*before, *values])[0] - rise(before)[0]), latest

    def _rate(self, points: list[Point], wanted_s: float, fewest_steps: int) -> Json:
        log, run = self._log, self._log.run_start
        points = [point for point in points if point.age_nearest(wanted_s) >= _SHORTEST_S]
        # A log that has only been quiet for a moment says nothing about the rate.
        points = [point for point in points if point.position < log.size or point.longest_s >= 0.9 * wanted_s]
        if not points:
            return {} if log.marked or run else {"no_rate": "unsampled"}
        point = min(points, key=lambda p: max(p.age_nearest(wanted_s) / wanted_s, wanted_s / p.age_nearest(wanted_s)))
        start, span_s = self._line_start(point.position), point.age_nearest(wanted_s)
        restarted = run is not None and run.position > start
        values = None if restarted else self._probe(start)
        if values is None and log.size - start <= _WHOLE_BYTES:
            values = self._read(start, log.size)
        if values is None:
            # There is too much to read, so the window is shortened: to the present run, or else to the log's end.
            later = [run, *points] if run and restarted else points
            nearest = run.position if run and restarted else log.size - _WHOLE_BYTES
            return self._rate([point for point in later if point.position >= nearest], wanted_s, fewest_steps)
        values = [*(self._last_before(start)[-1:] or [None]), *values]
        units, steps = rise(values)
        # A counter that has not moved has stalled only if it had the whole window to do so.
        stalled = span_s >= 0.9 * wanted_s and any(value is not None for value in values)
        return {"per_hour": units / span_s * 3600, "rate_span_s": span_s} if steps >= fewest_steps or stalled else {}

    def _probe(self, start: int) -> Values | None:
        """The values from `start` on, without most of those in between. None if that would hide resets."""
        size = self._log.size
        if size - start <= 2 * _PROBES * _BLOCK_BYTES:
            return self._read(start, size)
        values, end = self._first_after(start, min(size, start + _SEARCH_BYTES))
        spacing = (size - start) / _PROBES
        for number in range(1, _PROBES + 1):
            # The probes are spaced unevenly, so that they cannot keep time with a counter that is reset regularly.
            position = self._line_start(start + int(spacing * (number - number * number * 0.618 % 1 * 0.9)))
            if position < end:
                continue
            found, found_end = self._first_after(position, min(size, position + _PROBE_BYTES))
            if found:
                values += [*self._around_reset(end, position, values, found), *found]
                end = found_end
            if sum(map(_falls, values, values[1:])) > _MOST_RESETS:
                return None
        last = self._last_before(size, end)
        return [*values, *self._around_reset(end, size, values, last[-1:]), *last[-1:]]

    def _around_reset(self, start: int, end: int, before: Values, after: Values) -> Values:
        """If the counter falls between two parts that were read, bisect for the values on both sides of the fall."""
        if not (before and after and _falls(before[-1], after[0])):
            return []
        middle = self._line_start((start + end) // 2)
        if end - start <= 2 * _BLOCK_BYTES or not start < middle < end:
            return self._read(start, min(end, start + _PROBE_BYTES))
        found, found_end = self._first_after(middle, min(end, middle + _PROBE_BYTES))
        if not found:
            return self._around_reset(start, middle, before, after) if found_end >= end else []
        return [
            *self._around_reset(start, middle, before, found),
            *found,
            *self._around_reset(found_end, end, found, after),
        ]

    def _first_after(self, start: int, limit: int) -> tuple[Values, int]:
        """The first few values from `start` on, and the position up to which the log was read for them."""
        values: Values = []
        length = _BLOCK_BYTES
        while start < limit and all(value is None for value in values):
            end = self._line_start(min(start + length, limit))
            values += self._read(start, end)
            start, length = end, length * 4
        return values, start

    def _last_before(self, end: int, limit: int = 0) -> Values:
        """The last few values before `end`."""
        limit, length = max(limit, self._log.start, end - _SEARCH_BYTES), _BLOCK_BYTES
        while end > limit:
            start = self._line_start(max(limit, end - length))
            if start < end and (values := self._read(start, end)):
                return values
            if end - length <= limit:
                break
            end, length = min(start, end), length * 4
        return []

    def _line_start(self, position: int) -> int:
        """The start of the first line or redraw that begins at this position or after it."""
        if position <= self._log.start or position >= self._log.size:
            return position
        data = self._log.read(position - 1, position + _BLOCK_BYTES).replace(b"\r", b"\n")
        return position + max(0, data.find(b"\n"))

    def _read(self, start: int, end: int) -> Values:
        data = self._log.read(start, end).replace(b"\r", b"\n")
        values: Values = []
        parts = _KEEPERS_LINE.split(_COLOUR.sub("", data.decode(errors="replace")))
        lines_after = 0
        for position, part in enumerate(parts):
            if position % 2:
                values += [None] if part.startswith("started, pid") else []
                continue
            done = 0
            for match in self._regex.finditer(part):
                # A pattern that ends in (\d+) means the whole of 1,200 or 1.20k.
                rest = _REST_OF_NUMBER.match(part, match.end()) if match.end(1) == match.end() else None
                value = parse_count((match[1] or "") + (rest[0] if rest else ""))
                # A number at the very end may be only half written.
                if value is not None and not _MAY_GO_ON.match(part, match.end(1)):
                    values.append(value)
                    lines_after, done = 0, match.end(1)
            lines_after += part.count("\n", done)
        self._match_end = start + len(data.rsplit(b"\n", lines_after)[0])
        return values
