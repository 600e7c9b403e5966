"""Tables.

They are laid out here and not by rich: in a narrow terminal bars and minor columns should go before any name is cut,
a pipe should get whole lines with no padding at the end, and 1,000 rows should cost no more than a blink.
"""

from collections.abc import Sequence

from fleetctl.cli.draw.screen import NARROWEST_WRAP, Cell, Line, as_line, hanging, length

Row = Sequence[Cell]
Widths = dict[int, int]
"""Of the columns that are shown, by their place among the headers."""
_GAP = "  "


def table(headers: Sequence[str], rows: Sequence[Row], width: int | None, spare: Sequence[str] = ()) -> list[Line]:
    """A header that begins with `>` is aligned right, and a column with nothing in it is left out.

    If the table is too wide, `|cut` columns shrink, `spare` ones go in order, and the last one wraps.
    A short row's last cell runs on over the columns after it.
    """
    if not rows:
        return []
    widths = _measure(headers, rows)
    if not any(len(row) == len(headers) for row in rows):
        widths[max(widths, default=-1) + 1] = 0  # For the cells that run on.
    elif any(headers):
        rows = [[[(_title(header), "bold")] for header in headers], *rows]
    if width:
        _narrow(headers, widths, width, spare)
    return [line for row in rows for line in _lay_out(headers, widths, row, width)]


def _title(header: str) -> str:
    """What follows a `|` names the column for `spare`, and is not shown."""
    return header.lstrip(">").partition("|")[0]


def _measure(headers: Sequence[str], rows: Sequence[Row]) -> Widths:
    confined = [row if len(row) == len(headers) else row[:-1] for row in rows]
    widths = {}
    for place, header in enumerate(headers):
        if widest := max((length(row[place]) for row in confined if place < len(row)), default=0):
            widths[place] = max(widest, len(_title(header)))
    return widths


def _narrow(headers: Sequence[str], widths: Widths, width: int, spare: Sequence[str]) -> None:
    last = max(widths)

    def excess() -> int:
        leading = sum(size + len(_GAP) for place, size in widths.items() if place != last)
        return leading + min(widths[last], NARROWEST_WRAP) - width

    def squeeze(least: int) -> None:
        for place, size in widths.items():
            if headers[place].endswith("|cut") and excess() > 0 and size > least:
                widths[place] = max(least, size - excess())

    squeeze(20)
    for name in spare:
        for place in list(widths):
            if headers[place].lstrip(">") == name and place != last and excess() > 0:
                del widths[place]
    squeeze(8)


def _lay_out(headers: Sequence[str], widths: Widths, row: Row, width: int | None) -> list[Line]:
    end = min(max(widths), len(row) - 1)
    prefix: Line = []
    for place, size in widths.items():
        if place >= end:
            break
        cell = _cut(row[place], size)
        pad = " " * (size - length(cell))
        if headers[place].startswith(">"):
            prefix += [(pad, ""), *cell, (_GAP, "")]
        else:
            prefix += [*cell, (pad + _GAP, "")]
    if headers[end].startswith(">") and len(row) == len(headers):
        prefix.append((" " * (widths[end] - length(row[end])), ""))
    return [_trimmed(line) for line in hanging(prefix, row[end], width)]


def _cut(cell: Cell, size: int) -> Line:
    if length(cell) <= size:
        return as_line(cell)
    text, style = as_line(cell)[0]
    return [(text[: size - 1].rstrip() + "…", style)]


def _trimmed(line: Line) -> Line:
    while line and not line[-1][0].strip():
        line = line[:-1]
    return line
