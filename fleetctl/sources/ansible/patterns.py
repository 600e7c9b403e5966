"""Expanding Ansible's host ranges, such as gpu[01:08], rack-[a:f] and gpu[0:14:2], each with an optional :port."""

import itertools
import re
from string import ascii_letters

from fleetctl.sources.entries import check_totals, error_at

_BRACKETED_WITH_PORT = re.compile(r"\[(.+)\]:([0-9]+)")
_WITH_PORT = re.compile(r"((?:[^:\[\]]|\[[^\[\]]*\])+):([0-9]+)")
_FIX = "write it from low to high, as [01:08], [a:f] or [0:14:2]"


def expand(pattern: str, where: str) -> tuple[list[str], str | None]:
    """Return the host names that a pattern stands for, and its port if it has one."""
    port = None
    if match := _BRACKETED_WITH_PORT.fullmatch(pattern) or _WITH_PORT.fullmatch(pattern):
        pattern, port = match[1], match[2]
    pieces, total = [], 1
    for index, piece in enumerate(re.split(r"\[([^\[\]]*)\]", pattern)):
        pieces.append(_span(piece, where) if index % 2 else [piece])
        total *= len(pieces[-1])
        check_totals(total, 0, where)
    if len(pattern) > 1000:
        raise error_at(where, "this is too long for a host", "list one host a line")
    return ["".join(parts) for parts in itertools.product(*pieces)], port


def _span(text: str, where: str) -> list[str]:
    match = re.fullmatch(r"(?:([0-9]{0,9}):([0-9]{1,9})|([A-Za-z]):([A-Za-z]))(?::([1-9][0-9]{0,8}))?", text)
    if not match:
        raise error_at(where, "what stands in brackets is not one of Ansible's ranges", _FIX)
    step = int(match[5] or 1)
    if match[3]:
        values = list(ascii_letters[ascii_letters.index(match[3]) : ascii_letters.index(match[4]) + 1 : step])
    else:
        first, last = match[1] or "0", match[2]
        width = len(first) if first.startswith("0") and len(first) > 1 else 0
        if width and width != len(last):
            raise error_at(where, f"the ends of [{text}] are padded to different widths", _FIX)
        numbers = range(int(first), int(last) + 1, step)
        check_totals(len(numbers), 0, where)
        values = [str(number).zfill(width) for number in numbers]
    if not values:
        raise error_at(where, f"[{text}] runs backwards", _FIX)
    return values
