"""Lines, tables and bars, and the stream that they go to.

Tables are laid out here and not by rich: in a narrow terminal bars and minor columns should go before any name is
cut, a pipe should get whole lines with no padding at the end, and 1,000 rows should cost no more than a blink.
"""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

Line = list[tuple[str, str]]
Cell = str | Line
_ASCII = str.maketrans("━╸─✓✗▁▂▃▄▅▆▇█·…", "##-+x_.:-=+*#.~")
_NARROWEST_LAST_COLUMN = 16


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
        self._file.write(text.encode(errors="replace").decode() + "\n")

    def flush(self) -> None:
        try:
            self._file.flush()
        except BrokenPipeError:
            raise SystemExit(1) from None

    def show(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self.write(line)
        self._file.flush()


def _line(cell: Cell) -> Line:
    return [(cell, "")] if isinstance(cell, str) else cell


def length(cell: Cell) -> int:
    return sum(len(text) for text, _ in _line(cell))


def wrap(cell: Cell, width: int | None) -> list[Line]:
    """Break a line between words, keeping each piece's style."""
    if width is None or length(cell) <= width:
        return [_line(cell)]
    whole = "".join(text for text, _ in _line(cell))
    styles = [style for text, style in _line(cell) for _ in text]
    lines, at = [], 0
    for part in textwrap.wrap(whole, width, break_on_hyphens=False, expand_tabs=False, replace_whitespace=False):
        at = whole.index(part, at)
        line: Line = []
        for character, style in zip(part, styles[at:], strict=False):
            line[-1:] = (
                [(line[-1][0] + character, style)]
                if line and line[-1][1] == style
                else [*line[-1:], (character, style)]
            )
        lines.append(line)
        at += len(part)
    return lines


def hanging(prefix: Line, cell: Cell, width: int | None) -> list[Line]:
    """Text after a prefix, with its further lines indented to match."""
    indent = length(prefix)
    first, *rest = wrap(cell, width and max(_NARROWEST_LAST_COLUMN, width - indent)) or [[]]
    return [prefix + first, *([(" " * indent, ""), *line] for line in rest)]


def table(
    headers: Sequence[str], rows: Sequence[Sequence[Cell]], width: int | None, spare: Sequence[str] = ()
) -> list[Line]:
    """A header that begins with `>` is aligned right, and a column with nothing in it is left out.

    If the table is too wide, `|cut` columns shrink, `spare` ones go in order, and the last one wraps.
    A short row's last cell runs on over the columns after it.
    """
    full = [row for row in rows if len(row) == len(headers)]
    widths = {
        place: max(len(_title(header)), *used)
        for place, header in enumerate(headers)
        if any(used := [length(row[place]) for row in rows if place < len(row) - (len(row) < len(headers))] or [0])
    }
    if not full:
        widths[max(widths, default=-1) + 1] = 0
    last = max(widths)

    def needed() -> int:
        return sum(size + 2 for place, size in widths.items() if place != last) + min(
            widths[last], _NARROWEST_LAST_COLUMN
        )

    def squeeze(least: int) -> None:
        for place in widths:
            if width and headers[place].endswith("|cut") and needed() > width and widths[place] > least:
                widths[place] = max(least, widths[place] - (needed() - width))

    squeeze(20)
    for name in spare:
        for place in [place for place in widths if headers[place].lstrip(">") == name and place != last]:
            if width and needed() > width:
                del widths[place]
    squeeze(8)
    lines: list[Line] = []
    heading: list[Cell] = [[(_title(header), "bold")] for header in headers]
    for row in [heading, *rows] if full and any(headers) else rows:
        end = min(last, len(row) - 1)
        prefix: Line = []
        for place, size in widths.items():
            if place < end:
                cell = _cut(row[place], size)
                pad = " " * (size - length(cell))
                right = headers[place].startswith(">")
                prefix += [(pad if right else "", ""), *cell, (("" if right else pad) + "  ", "")]
        if headers[end].startswith(">") and len(row) == len(headers):
            prefix.append((" " * (widths[end] - length(row[end])), ""))
        lines += map(_trimmed, hanging(prefix, row[end], width))
    return lines


def _cut(cell: Cell, size: int) -> Line:
    if length(cell) <= size:
        return _line(cell)
    text, style = _line(cell)[0]
    return [(text[: size - 1].rstrip() + "…", style)]


def _title(header: str) -> str:
    """What follows a `|` names the column for `spare`, and is not shown."""
    return header.lstrip(">").partition("|")[0]


def _trimmed(line: Line) -> Line:
    while line and not line[-1][0].strip():
        line = line[:-1]
    return line


def bar(fraction: float | None, size: int, style: str) -> Line:
    if fraction is None:
        return [(" " * size, "")]
    halves = round(min(1, fraction) * size * 2)
    filled = "━" * (halves // 2) + "╸" * (halves % 2)
    return [(filled, style), ("─" * (size - len(filled)), "bright_black")]


def sparkline(percents: Iterable[int | None]) -> Line:
    return [("".join("·" if value is None else "▁▂▃▄▅▆▇█"[min(7, value * 8 // 100)] for value in percents), "green")]
