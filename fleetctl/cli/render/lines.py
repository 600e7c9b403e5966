"""Styled lines of text: measuring, wrapping and joining them, and drawing bars."""

import itertools
import textwrap
from collections.abc import Iterable

Line = list[tuple[str, str]]
"""Pieces of text, each with the name of a rich style."""
Cell = str | Line
SYMBOLS_TO_ASCII = str.maketrans("━╸─✓✗▁▂▃▄▅▆▇█·…", "##-+x_.:-=+*#.~")
"""Every symbol that fleetctl draws, with its ASCII substitute. Each is one column wide."""
NARROWEST_WRAP = 16


def as_line(cell: Cell) -> Line:
    return [(cell, "")] if isinstance(cell, str) else cell


def _text_width(text: str) -> int:
    if text.isascii() or text.translate(SYMBOLS_TO_ASCII).isascii():
        return len(text)
    from rich.cells import cell_len  # Importing rich is slow, and most output never needs it.

    return cell_len(text)


def display_width(cell: Cell) -> int:
    """How many terminal columns the text takes. A Chinese character takes two, and a combining accent none."""
    if isinstance(cell, str):
        return _text_width(cell)
    return sum(_text_width(text) for text, _ in cell)


def truncated(cell: Cell, width: int) -> Line:
    """The cell if it fits, or else the start of its first piece and an ellipsis."""
    if display_width(cell) <= width:
        return as_line(cell)
    text, style = as_line(cell)[0]
    text = text[: width - 1]
    while _text_width(text) >= width:
        text = text[:-1]
    return [(text.rstrip() + "…", style)]


def _split_to_fit(text: str, width: int) -> list[str]:
    # textwrap counts characters, so text with wide characters needs a lower limit than the width.
    for limit in range(width, 0, -1):
        parts = textwrap.wrap(text, limit, break_on_hyphens=False, expand_tabs=False, replace_whitespace=False)
        if all(_text_width(part) <= width for part in parts):
            break
    return parts


def wrap(cell: Cell, width: int | None) -> list[Line]:
    """Break a line between words, keeping each piece's style."""
    if width is None or display_width(cell) <= width:
        return [as_line(cell)]
    whole = "".join(text for text, _ in as_line(cell))
    styles = [style for text, style in as_line(cell) for _ in text]
    lines, at = [], 0
    for part in _split_to_fit(whole, width):
        at = whole.index(part, at)
        runs = itertools.groupby(zip(part, styles[at:], strict=False), key=lambda pair: pair[1])
        lines.append([("".join(character for character, _ in run), style) for style, run in runs])
        at += len(part)
    return lines


def hanging(prefix: Line, cell: Cell, width: int | None) -> list[Line]:
    """Wrap the text after a prefix, and indent the following lines by the prefix's width."""
    indent = display_width(prefix)
    first, *rest = wrap(cell, width and max(NARROWEST_WRAP, width - indent)) or [[]]
    return [prefix + first, *([(" " * indent, ""), *line] for line in rest)]


def joined(pieces: Iterable[tuple[str, str]]) -> Line:
    """Join the pieces with commas."""
    line: Line = []
    for piece in pieces:
        if line:
            line.append((", ", ""))
        line.append(piece)
    return line


def stacked(*blocks: list[Line]) -> list[Line]:
    """Join the blocks with an empty line between them, skipping empty blocks."""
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
