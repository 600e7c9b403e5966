"""A job's results, for a terminal and for a spreadsheet."""

import math
from collections.abc import Iterator

from fleetctl.cli.render import lines
from fleetctl.cli.render.lines import Line, hanging
from fleetctl.cli.render.tables import table
from fleetctl.jobs.result_table import Cell, ResultTable
from fleetctl.jobs.result_values import number_in
from fleetctl.report import JobsReport
from fleetctl.text import count, plain

_MOST_COLUMNS = 40
_LONGEST_CELL = 60
_STYLES = {"done": "green", "running": "cyan", "waiting": "dim", "cancelled": "yellow"}


def csv_rows(results: ResultTable) -> Iterator[list[Cell]]:
    yield [_for_a_spreadsheet(column) for column in results.columns]
    for row in results.rows():
        yield [_for_a_spreadsheet(cell) if isinstance(cell, str) else cell for cell in row]


def _for_a_spreadsheet(text: str) -> str:
    """Text that would be taken for a formula gets a `'` before it. A value such as -0.5 stays a number."""
    text = plain(text)
    number = number_in(text)
    is_number = isinstance(number, int) or (number is not None and math.isfinite(number))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not is_number else text


def _shown(column: str, cell: Cell) -> lines.Cell:
    if column == "state":
        return [(str(cell), _STYLES.get(str(cell), "red"))]
    if isinstance(cell, float):
        return f"{cell:.1f}" if column == "duration_s" else f"{cell:.6g}"
    text = "" if cell is None else plain(str(cell))
    return text if len(text) <= _LONGEST_CELL or column == "task" else f"{text[: _LONGEST_CELL - 3]}..."


def result_lines(results: ResultTable, width: int | None) -> list[Line]:
    columns = results.columns[:_MOST_COLUMNS]
    rows = [row[:_MOST_COLUMNS] for row in results.rows()]
    headers = []
    for index, column in enumerate(columns):
        is_numeric = any(isinstance(row[index], int | float) for row in rows)
        # The layout gives a meaning to `>` and `|` in a header.
        title = plain(column)[:_LONGEST_CELL].replace("|", "/").lstrip(">")
        headers.append(f">{title}" if is_numeric else title)
    cells = [[_shown(column, cell) for column, cell in zip(columns, row, strict=True)] for row in rows]
    shown = table(headers, cells, width, ["revision"])
    if more := len(results.columns) - len(columns):
        shown.append([(f"... and {count(more, 'more column')}; --csv has them all", "dim")])
    return shown


def note_lines(report: JobsReport, width: int | None) -> list[Line]:
    return [line for note in report.notes for line in hanging([], [(plain(note), "yellow")], width)]
