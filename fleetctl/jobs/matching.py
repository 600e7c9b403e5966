"""Recognising a job's stored tasks among its rows, which may have been edited since."""

import collections
from collections.abc import Sequence

from msgspec import Struct

from fleetctl.inventory.rows import Row
from fleetctl.store.tasks import TaskEntry


class FileColumns(Struct, frozen=True):
    """How a job uses the columns of its file of rows."""

    used: frozenset[str] | None
    """None if it uses no column. Then its tasks keep all of them."""
    incidental: frozenset[str]
    """Those whose values do not change what a task does."""

    def used_part(self, row: Row) -> Row:
        return row if self.used is None else {name: value for name, value in row.items() if name in self.used}


def match_rows(tasks: Sequence[TaskEntry], rows: Sequence[Row], columns: FileColumns | None) -> list[TaskEntry | None]:
    """The stored task of each row, or None for a new row. Equal rows are told apart by their order.

    A task is known by its values. For a file, those are the columns that the task was stored with and the file still
    has, so that a job can come to use another column without its tasks becoming other tasks.
    """
    matched: list[TaskEntry | None] = [None] * len(rows)
    by_names: dict[tuple[str, ...], list[TaskEntry]] = collections.defaultdict(list)
    for task in sorted(tasks, key=lambda task: (task.dropped, task.number)):
        by_names[tuple(sorted(task.values))].append(task)
    for stored_names, group in by_names.items():
        names = _identifying(stored_names, rows[0], columns) if columns and rows else stored_names
        if columns and stored_names and not names:
            continue  # The file has none of these tasks' columns any more.
        waiting: dict[tuple[object, ...], list[TaskEntry]] = collections.defaultdict(list)
        for task in reversed(group):
            waiting[tuple(map(task.values.get, names))].append(task)
        for index, row in enumerate(rows):
            if matched[index] is None and (columns or len(row) == len(names)):
                candidates = waiting.get(tuple(map(row.get, names)))
                matched[index] = candidates.pop() if candidates else None
    return matched


def _identifying(stored: tuple[str, ...], row: Row, columns: FileColumns) -> tuple[str, ...]:
    common = tuple(name for name in stored if name in row or name in (columns.used or ()))
    return tuple(name for name in common if name not in columns.incidental) or common
