"""Ranges among the values of `each`: `0..5`, `00..20..5` and `{first}..{last}`. Both ends are included."""

import re
from collections.abc import Collection, Mapping

from msgspec import Struct

from fleetctl.errors import FleetError
from fleetctl.inventory.template import NAME, fill, placeholders

_MOST_DIGITS = 100
_NUMBER = r"-?[0-9]+"


def _shape(part: str) -> re.Pattern[str]:
    return re.compile(rf"({part}) ?\.\. ?({part})(?: ?\.\. ?({part}))?")


_RANGE = _shape(_NUMBER)
_WITH_PARAMETERS = _shape(rf"{_NUMBER}|\{{{NAME}\}}")


class Span(Struct, frozen=True):
    """Numbers are padded with zeros to `width`."""

    first: int
    last: int
    width: int
    step: int = 1

    @property
    def size(self) -> int:
        return (self.last - self.first) // self.step + 1

    def at(self, index: int) -> str:
        return str(self.first + index * self.step).zfill(self.width)


def is_simple(text: str) -> bool:
    """Whether this is a range that is read with the inventory. The others are read when their job is run."""
    return bool(re.fullmatch(r"-?[0-9]{1,15} ?\.\. ?-?[0-9]{1,15}", text))


def is_range(text: str, params: Collection[str]) -> bool:
    return bool(_WITH_PARAMETERS.fullmatch(text)) and all(name in params for name in placeholders(text, params))


def read_span(text: str, params: Mapping[str, str]) -> Span:
    filled = fill(text, params)
    match = _RANGE.fullmatch(filled)
    if not match or filled.count("..") != text.count(".."):
        raise FleetError("usage", f"{filled[:80]} is not a range", "give each parameter in it a whole number")
    if max(len(part or "") for part in match.groups()) > _MOST_DIGITS:
        raise FleetError("usage", f"this range has a number of more than {_MOST_DIGITS} digits", "list its values")
    first, last, step = int(match[1]), int(match[2]), int(match[3] or 1)
    if first > last or step < 0:
        low, high = sorted(match.group(1, 2), key=int)
        fix = f"write {low}..{high}" + (f"..{abs(step) or 1}" if match[3] else "")
        raise FleetError("usage", "this range runs backwards", fix)
    if step == 0:
        raise FleetError("usage", "the step of this range is 0", "write FIRST..LAST..STEP, as in 0..20..5")
    if step > last > first and step > last - first and not placeholders(text, params):
        fix = f"the step comes last: write {match[1]}..{match[3]}..{match[2]}, or {match[1]} alone"
        raise FleetError("usage", "the step of this range is longer than the range", fix)
    return Span(first, last, len(match[1]) if re.match(r"0\d", match[1]) else 0, step)
