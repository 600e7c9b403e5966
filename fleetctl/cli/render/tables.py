"""Table layout.

rich's tables are not used, for three reasons. In a narrow terminal, bars and minor columns must be dropped before any
name is cut. A pipe must get whole lines with no trailing spaces. And tables of 1,000 rows must print without delay.
"""

from collections.abc import Sequence

from fleetctl.cli.render.lines import NARROWEST_WRAP, Cell, Line, display_width, hanging, truncated

Row = Sequence[Cell]
Widths = dict[int, int]
"""The width of each column that is shown, by the index of its header."""
_GAP = "  "


def table(headers: Sequence[str], rows: Sequence[Row], width: int | None, spare: Sequence[str] = ()) -> list[Line]:
    """Lay out the rows under their headers. An empty column is left out.

    A header that begins with `>` is aligned right. If the table is wider than `width`, columns whose header ends in
    `|cut` shrink, the columns named in `spare` are dropped in that order, and the last column wraps.
    If a row has fewer cells than there are headers, its last cell spans the remaining columns.
    """
    if not rows:
        return []
    widths = _measure(headers, rows)
    if not any(len(row) == len(headers) for row in rows):
        spanned = max(widths, default=-1) + 1
        if spanned > 1:
            rows = [[*([(_title(header), "bold")] for header in headers[:spanned]), []], *rows]
        widths[spanned] = 0  # An extra column for the spanning cells.
    elif any(headers):
        rows = [[[(_title(header), "bold")] for header in headers], *rows]
    if width:
        _narrow(headers, widths, width, spare)
    return [line for row in rows for line in _lay_out(headers, widths, row, width)]


def _title(header: str) -> str:
    """The visible part of a header. What follows a `|` only identifies the column."""
    return header.lstrip(">").partition("|")[0]


def _measure(headers: Sequence[str], rows: Sequence[Row]) -> Widths:
    non_spanning = [row if len(row) == len(headers) else row[:-1] for row in rows]
    widths = {}
    for column, header in enumerate(headers):
        if widest := max((display_width(row[column]) for row in non_spanning if column < len(row)), default=0):
            widths[column] = max(widest, len(_title(header)))
    return widths


def _narrow(headers: Sequence[str], widths: Widths, width: int, spare: Sequence[str]) -> None:
    last = max(widths)

    def excess() -> int:
        leading = sum(size + len(_GAP) for column, size in widths.items() if column != last)
        return leading + min(widths[last], NARROWEST_WRAP) - width

    def squeeze(least: int) -> None:
        for column, size in widths.items():
            if headers[column].endswith("|cut") and excess() > 0 and size > least:
                widths[column] = max(least, size - excess())

    squeeze(20)
    for name in spare:
        for column in list(widths):
            if headers[column].lstrip(">") == name and column != last and excess() > 0:
                del widths[column]
    squeeze(8)


def _lay_out(headers: Sequence[str], widths: Widths, row: Row, width: int | None) -> list[Line]:
    end = min(max(widths), len(row) - 1)
    prefix: Line = []
    for column, size in widths.items():
        if column >= end:
            break
        cell = truncated(row[column], size)
        pad = " " * (size - display_width(cell))
        if headers[column].startswith(">"):
            prefix += [(pad, ""), *cell, (_GAP, "")]
        else:
            prefix += [*cell, (pad + _GAP, "")]
    if headers[end].startswith(">") and len(row) == len(headers):
        prefix.append((" " * (widths[end] - display_width(row[end])), ""))
    return [_trimmed(line) for line in hanging(prefix, row[end], width)]


def _trimmed(line: Line) -> Line:
    while line and not line[-1][0].strip():
        line = line[:-1]
    return line
