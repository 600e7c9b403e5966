"""Styled lines and bars, and the stream that they go to."""

import itertools
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable

from fleetctl.text import encodable

Line = list[tuple[str, str]]
"""Pieces of text, each with its style."""
Cell = str | Line
_ASCII = str.maketrans("━╸─✓✗▁▂▃▄▅▆▇█·…", "##-+x_.:-=+*#.~")
NARROWEST_WRAP = 16


class Screen:
    def __init__(self, stderr: bool = False) -> None:
        self._file = sys.stderr if stderr else sys.stdout
        self.is_terminal = self._file.isatty()
        self._unicode = "utf" in (self._file.encoding or "").lower()
        coloured = self.is_terminal and os.environ.get("TERM") != "dumb"
        self._coloured = not os.environ.get("NO_COLOR") and (coloured or bool(os.environ.get("FORCE_COLOR")))

    @property
    def width(self) -> int | None:
        """None in a pipe, where nothing is wrapped or left out."""
        return shutil.get_terminal_size().columns if self.is_terminal or os.environ.get("COLUMNS") else None

    @property
    def height(self) -> int:
        return shutil.get_terminal_size().lines

    def write(self, line: Line) -> None:
        if self._coloured:
            from rich.style import Style

            text = "".join(Style.parse(style).render(piece) if style else piece for piece, style in line)
        else:
            text = "".join(piece for piece, _ in line)
        if not self._unicode:
            text = text.translate(_ASCII).encode("ascii", "replace").decode()
        self._file.write(encodable(text) + "\n")

    def flush(self) -> None:
        try:
            self._file.flush()
        except BrokenPipeError:
            raise SystemExit(1) from None

    def show(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self.write(line)
        self._file.flush()


def as_line(cell: Cell) -> Line:
    return [(cell, "")] if isinstance(cell, str) else cell


def length(cell: Cell) -> int:
    return sum(len(text) for text, _ in as_line(cell))


def wrap(cell: Cell, width: int | None) -> list[Line]:
    """Break a line between words, keeping each piece's style."""
    if width is None or length(cell) <= width:
        return [as_line(cell)]
    whole = "".join(text for text, _ in as_line(cell))
    styles = [style for text, style in as_line(cell) for _ in text]
    lines, at = [], 0
    for part in textwrap.wrap(whole, width, break_on_hyphens=False, expand_tabs=False, replace_whitespace=False):
        at = whole.index(part, at)
        runs = itertools.groupby(zip(part, styles[at:], strict=False), key=lambda pair: pair[1])
        lines.append([("".join(character for character, _ in run), style) for style, run in runs])
        at += len(part)
    return lines


def hanging(prefix: Line, cell: Cell, width: int | None) -> list[Line]:
    """Text after a prefix, with its further lines indented to match."""
    indent = length(prefix)
    first, *rest = wrap(cell, width and max(NARROWEST_WRAP, width - indent)) or [[]]
    return [prefix + first, *([(" " * indent, ""), *line] for line in rest)]


def joined(pieces: Iterable[tuple[str, str]]) -> Line:
    """With commas between them."""
    line: Line = []
    for piece in pieces:
        if line:
            line.append((", ", ""))
        line.append(piece)
    return line


def stacked(*blocks: list[Line]) -> list[Line]:
    """With an empty line between those that hold anything."""
    lines: list[Line] = []
    for block in blocks:
        if lines and block:
            lines.append([])
        lines += block
    return lines


def bar(fraction: float | None, size: int, style: str) -> Line:
    if fraction is None:
        return [(" " * size, "")]
    halves = round(min(1, fraction) * size * 2)
    filled = "━" * (halves // 2) + "╸" * (halves % 2)
    return [(filled, style), ("─" * (size - len(filled)), "bright_black")]


def sparkline(percents: Iterable[int | None]) -> Line:
    return [("".join("·" if value is None else "▁▂▃▄▅▆▇█"[min(7, value * 8 // 100)] for value in percents), "green")]
