"""Rows from CSV, JSONL and plain text, as people and spreadsheets save them. Every value stays text."""

import array
import csv
import itertools
import json
import marshal
import math
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from fleetctl.errors import FleetError
from fleetctl.inventory.template import Value
from fleetctl.lazy import LazySequence
from fleetctl.text import encodable, lines_of

Row = dict[str, Value]
Cells = dict[str, str]
"""A row of a file, which holds no lists."""
SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".txt")
LINE = "line"
"""The one column of a plain text file."""
_TITLE_ROWS = 20
_TOTAL = ("total", "totals", "total:", "grand total")
_NO_DATA_FIX = "delete it; if it is data, use a .jsonl file"


def _error(origin: str, line: int, message: str, fix: str) -> FleetError:
    return FleetError("rows", f"{origin}:{line}: {message}", fix)


class _PackedRows:
    """Rows in one buffer, at a tenth of the size of dictionaries."""

    def __init__(self) -> None:
        self._headers: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._names: list[tuple[str, ...]] = []
        self._data = bytearray()
        self._edges = array.array("Q", [0])

    def __len__(self) -> int:
        return len(self._names)

    def append(self, row: Cells) -> None:
        self._names.append(self._headers.setdefault(tuple(row), tuple(row)))
        self._data += marshal.dumps(tuple(row.values()))
        self._edges.append(len(self._data))

    def at(self, index: int) -> Row:
        cells = marshal.loads(self._data[self._edges[index] : self._edges[index + 1]])
        return dict(zip(self._names[index], cells, strict=True))


def read_rows(text: str, origin: str, wanted: Collection[str], most: int) -> Sequence[Row]:
    """Read a file's rows, each of which must have the `wanted` columns.

    Reading stops after `most` + 1 rows, so the caller can tell that there are too many.
    """
    if origin.lower().endswith(".txt"):
        numbered = _text_rows(text)
    elif origin.lower().endswith((".csv", ".tsv")):
        numbered = table_rows(text, origin, wanted)
    else:
        numbered = _json_rows(text, origin)
    rows = _PackedRows()
    for line, row in numbered:
        for column in wanted:
            if column not in row:
                fix = f"add it, or use a column that there is: {', '.join(list(row)[:12])}"
                raise _error(origin, line, f"this row has no `{column}`", fix)
            if "\0" in row[column] or encodable(row[column]) != row[column]:
                raise _error(origin, line, f"`{column}` holds a character that no command can take", "remove it")
        rows.append(row)
        if len(rows) > most:
            break
    if not rows:
        raise FleetError("rows", f"{origin} has no rows", "check that this is the right file, and that it is whole")
    return LazySequence(len(rows), rows.at)


def has_column(text: str, origin: str, column: str, wanted: Collection[str]) -> bool:
    """Whether a file of rows has this column, beside the `wanted` ones."""
    if origin.lower().endswith((".csv", ".tsv")):
        return find_header(text, [*wanted, column]) is not None
    return column in read_rows(text, origin, wanted, 0)[0]


def _text_rows(text: str) -> Iterator[tuple[int, Cells]]:
    for number, line in enumerate(lines_of(text), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            yield number, {LINE: line.strip()}


def plain_name(heading: str) -> str:
    """Normalise a heading, so that `Case ID` becomes case_id."""
    return re.sub(r"\W+", "_", heading.strip().lower()).strip("_")


def _records(text: str, start: int, origin: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Read the records from the line with the number `start` on."""
    at = sum(map(len, itertools.islice(lines_of(text), start - 1)))
    # If the first row has a space after a delimiter, such spaces are layout. Otherwise they belong to the values.
    first = re.search(f"(?m)^.*[^{re.escape(delimiter)}\\s]{re.escape(delimiter)}.*", text[at : at + 65536])
    spaced = delimiter != "\t" and first is not None and f"{delimiter} " in first[0]
    reader = csv.reader(lines_of(text, at), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = start
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + start
    except csv.Error as error:
        raise _error(origin, line, f"this row cannot be read: {error}", "check its quotes") from None


def find_header(text: str, wanted: Collection[str], any_of: Collection[str] = ()) -> tuple[str, int] | None:
    """Find the header, which may be below a title. Returns its delimiter and its line number."""
    needed = set(map(plain_name, wanted))
    for number, line in enumerate(itertools.islice(lines_of(text), _TITLE_ROWS), 1):
        if re.fullmatch(r'"?sep=."?\s*', line):
            continue  # This line only tells Excel the delimiter.
        widths = {}
        for delimiter in ",;\t|":
            cells = [plain_name(cell) for cell in line[:65536].split(delimiter)]
            if any(cells) and needed <= set(cells) and (not any_of or set(any_of) & set(cells)):
                widths[delimiter] = len(cells)
        if widths:
            return max(widths, key=widths.__getitem__), number
    return None


def table_rows(
    text: str, origin: str, wanted: Collection[str], any_of: Collection[str] = ()
) -> Iterator[tuple[int, Cells]]:
    if not text or text.isspace():
        return
    found = find_header(text, wanted, any_of)
    if found is None:
        first = text.strip().partition("\n")[0][:100]
        fix = f"begin the file with a header that names {', '.join(wanted)}"
        raise FleetError("rows", f"{origin} has no header with the columns that are used; it begins: {first}", fix)
    delimiter, start = found
    records = _records(text, start, origin, delimiter)
    headings = next(records)[1]
    # {learning-rate} is a second name for its column, which keeps the name that stored tasks know it by.
    second_names = [column for column in wanted if "-" in column]
    wanted = [column for column in wanted if "-" not in column]
    spelling = {plain_name(column): column for column in wanted}
    names = [h.strip() if h.strip() in wanted else spelling.get(plain_name(h), plain_name(h)) for h in headings]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise _error(origin, start, f"two columns are called `{twice}`", "rename one")
    if missing := next((column for column in wanted if column not in names), None):
        fix = "give each column a heading of its own, with no quotes around the whole line"
        raise _error(origin, start, f"the header has no column `{missing}`", fix)
    aliases = {column: name for column in second_names for name in names if plain_name(name) == plain_name(column)}
    width = max(index for index, name in enumerate(names, 1) if name)
    for line, cells in records:
        if cells == headings:
            continue  # A repeated header, from two exports joined together.
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            fix = f"give it a cell for each column, and put quotes around a value that holds {delimiter!r}"
            raise _error(origin, line, f"this row has {len(cells)} cells, and the header has {width}", fix)
        _check_is_data([cell.strip() for cell in cells[:width]], origin, line, under_header=line == start + 1)
        if cells[0].strip().lower() in _TOTAL and _adds_up(
            cells[:width], line, _records(text, start, origin, delimiter)
        ):
            raise _error(origin, line, "this looks like a row of totals", _NO_DATA_FIX)
        row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        row.update((column, row[name]) for column, name in aliases.items())
        for column in (*wanted, *aliases):
            _check_cell(row[column], column, delimiter, origin, line)
        yield line, row


def _check_is_data(cells: list[str], origin: str, line: int, under_header: bool) -> None:
    filled, what = [cell for cell in cells if cell], None
    if "" in cells and re.fullmatch(r"(grand |sub)?(totals?|sum|summe|average|mean):?", filled[0], re.IGNORECASE):
        what = "totals"
    elif under_header and len(cells) > 1 and all(re.fullmatch(r"-|%|\(.{1,12}\)|\[[^\d,]{1,12}\]", c) for c in filled):
        what = "units"
    if what:
        raise _error(origin, line, f"this looks like a row of {what}", _NO_DATA_FIX)


def _adds_up(cells: list[str], line: int, records: Iterator[tuple[int, list[str]]]) -> bool:
    """Whether this is the last row, and each cell after its label is the sum of the two or more above it."""
    sums, count = [0.0] * (len(cells) - 1), 0
    try:
        totals = [float(cell) for cell in cells[1:]]
        for number, above in itertools.islice(records, 1, None):
            if number > line or (number < line and above[0].strip().lower() in _TOTAL):
                return False
            if number < line:
                sums, count = [total + float(cell) for total, cell in zip(sums, above[1:], strict=False)], count + 1
    except ValueError:
        return False
    return count > 1 and any(totals) and all(map(math.isclose, sums, totals))


def _check_cell(value: str, column: str, delimiter: str, origin: str, line: int) -> None:
    if delimiter == ";" and re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", value.strip()):
        fix = f"write {value.replace(',', '.')}; if the comma is meant, save the file with commas between its columns"
        raise _error(origin, line, f"`{column}` is {value}, which may be a number with a decimal comma", fix)
    if re.fullmatch(r"-?\d{1,3}([\xa0\u202f]\d{3})+([.,]\d+)?", value):
        message = f"`{column}` is {value}, with a space between its thousands"
        raise _error(origin, line, message, "write only the digits")
    if re.fullmatch(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!)", value.strip()):
        raise _error(origin, line, f"`{column}` is the spreadsheet error {value.strip()}", "correct that cell")


class _Number(str):
    """A JSON number, kept exactly as it was written."""


def _as_text(value: Any, inside: bool = False) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(_as_text(item, inside=True) for item in value) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {_as_text(item, inside=True)}" for key, item in value.items()) + "}"
    bare = isinstance(value, _Number) or (isinstance(value, str) and not inside)
    return str(value) if bare else json.dumps(value, ensure_ascii=False)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key stands twice")
    return found


_DECODER = json.JSONDecoder(parse_float=_Number, parse_int=_Number, parse_constant=_Number, object_pairs_hook=_object)
_BETWEEN_OBJECTS = re.compile(r"[\s,\ufeff]*")


def _json_rows(text: str, origin: str) -> Iterator[tuple[int, Cells]]:
    """Read a sequence of JSON objects. They may be one on each line, spread over lines, or inside one array."""
    text = text.rstrip()
    if text.lstrip().startswith("[") and text.endswith("]"):
        text = text.replace("[", " ", 1)[:-1]
    at, line = 0, 1
    while (gap := _BETWEEN_OBJECTS.match(text, at)) and gap.end() < len(text):
        line += gap[0].count("\n")
        try:
            value, at = _DECODER.raw_decode(text, gap.end())
            row = {key: _as_text(item) for key, item in value.items() if item is not None}
        except (ValueError, AttributeError, RecursionError) as error:
            why = "it is no object" if isinstance(error, AttributeError) else getattr(error, "msg", str(error))
            raise _error(origin, line, f"this row is not valid JSON: {why}", 'write one {"name": ...} a line') from None
        yield line, row
        line += text.count("\n", gap.end(), at)
