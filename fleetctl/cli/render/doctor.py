"""The checklist that `doctor` prints."""

from collections.abc import Sequence

from fleetctl.cli.render.lines import Cell, Line, hanging
from fleetctl.cli.render.tables import table
from fleetctl.commands.doctor import Check


def checklist(results: Sequence[Check], notes: Sequence[str], width: int | None) -> list[Line]:
    rows: list[list[Cell]] = []
    for check in results:
        mark = ("✓", "green") if check.ok else ("✗", "red")
        rows.append([[mark], check.name, check.detail])
    lines = table(["", "", ""], rows, width)
    for note in notes:
        lines += hanging([("! ", "yellow")], note, width)
    return lines
