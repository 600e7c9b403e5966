"""Read what ended tasks have left: the result in each one's record, and the last match of each `metrics` pattern."""

from __future__ import annotations

import binascii
import functools
import os
import re
import stat

from .census import record_and_keeper
from .logfile import NOTE
from .patterns import LIMIT_S, Pattern, PatternError
from .records import Records
from .tail import MAX_SEARCH_BYTES, read_range

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from . import Json
    from .link import Link
    from .messages import ReadResults, TaskResult

_FIRST_BLOCK_BYTES, _BLOCK_BYTES = 1 << 17, 2 << 20
_MAX_VALUE = 200
_COLOURS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def read(link: Link, request: ReadResults) -> list[TaskResult]:
    patterns = {name: Pattern(link, "metrics", text) for name, text in request["metrics"].items()}
    results = []
    for key in request["keys"]:
        link.pause(0)
        record, _ = record_and_keeper(Records("tasks"), key) or ({}, None)
        text, note = record.get("result"), record.get("result_note")
        result: TaskResult = {
            "data": text and binascii.b2a_base64(text.encode(), newline=False).decode(),
            "metrics": {},
            "notes": [note] if note else [],
        }
        if patterns and "log_end" in record:
            _add_metrics(result, record, dict(patterns))
        result["notes"] = [note[:300] for note in result["notes"][:10]]
        results.append(result)
    return results


def _add_metrics(result: TaskResult, record: Json, wanted: dict[str, Pattern]) -> None:
    if record["log_end"]["shared"]:
        result["notes"].append("Its `metrics` are left out, because something else wrote to its `log` meanwhile.")
        return
    for lines in _blocks(record):
        for name, pattern in list(wanted.items()):
            try:
                value = pattern.apply(functools.partial(_last_match, lines), 2 * LIMIT_S)
            except PatternError as error:
                result["notes"].append(f"Its {name} is left out, because {error.problem['message']}.")
                del wanted[name]
                continue
            if value is not None:
                result["metrics"][name] = value
                del wanted[name]
        if not wanted:
            return


def _last_match(lines: list[str], regex: re.Pattern[str]) -> str | None:
    """The first group that took part in the last match, or else all of that match."""
    for line in reversed(lines):
        if regex.search(line) and not line.startswith(NOTE):
            *_, match = regex.finditer(line)
            return next((group for group in match.groups() if group is not None), match[0])[:_MAX_VALUE]
    return None


def _blocks(record: Json) -> Iterator[list[str]]:
    """The lines that the attempt printed, in blocks from the last to the first. Each state of a bar is a line."""
    size, unfinished = _FIRST_BLOCK_BYTES, b""
    for path, start, end in _ranges(record):
        while end > start:
            begin = max(start, end - size)
            data = read_range(path, begin, end - begin) + unfinished[:_BLOCK_BYTES]
            unfinished, _, whole = data.replace(b"\r", b"\n").partition(b"\n")
            yield _lines(whole)
            end, size = begin, _BLOCK_BYTES
    # An attempt's first line is its keeper's note, so what is left over is that, or a line that has lost its start.


def _lines(data: bytes) -> list[str]:
    return _COLOURS.sub("", data.decode(errors="replace")).split("\n")


def _ranges(record: Json) -> Iterator[tuple[str, int, int]]:
    """The attempt's bytes in the log and in its rotated file, latest first. Other attempts use the same files."""
    ending = record["log_end"]
    left, found_the_end = min(ending["written"], MAX_SEARCH_BYTES), False
    for path in (record["log"], record["log"] + ".1"):
        try:
            info = os.stat(path)
        except OSError:
            continue
        if stat.S_ISREG(info.st_mode) and (found_the_end or info.st_ino == ending["inode"]):
            end = info.st_size if found_the_end else ending["size"]
            yield path, max(0, end - left), end
            left, found_the_end = max(0, left - end), True
