"""Tasks as the rows of a table: which columns there are, and how the rows are sorted."""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from fleetctl.errors import UsageError
from fleetctl.jobs.result_values import number_in
from fleetctl.report import JobReport, Task
from fleetctl.text import nearest, some

Cell = str | int | float | None
_Key = tuple[str, ...]
"""The keys that lead to a value. `{"a.b": 1}` and `{"a": {"b": 1}}` are spelled alike, and have a column each."""
ABOUT_THE_RUN = ("state", "host", "duration_s", "revision")


def _flattened(result: dict[str, Any], prefix: _Key = ()) -> Iterator[tuple[_Key, Cell]]:
    for key, value in result.items():
        if isinstance(value, dict) and value:
            yield from _flattened(value, (*prefix, key))
        else:
            yield (
                (*prefix, key),
                json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else value,
            )


def _name_columns(keys: Collection[_Key], prefix: str, taken: set[str]) -> dict[_Key, str]:
    """A key that another column has already gets the prefix, as in `result.state`."""
    names, spellings = {}, set(map(".".join, keys))
    for key in keys:
        name = spelling = ".".join(key)
        while name in taken or (name != spelling and name in spellings):
            name = f"{prefix}.{name}"
        taken.add(name)
        names[key] = name
    return names


class ResultTable:
    def __init__(self, jobs: Sequence[JobReport]) -> None:
        """`then` has a row only if it has a result."""
        self.entries = [(job, task) for job in jobs for task in job.tasks if task.result or not _is_then(task)]
        values = dict.fromkeys((key,) for job, task in self.entries for key in (*job.params, *task.params))
        results = dict.fromkeys(key for _, task in self.entries for key, _ in _flattened(task.result or {}))
        taken = {"task", *ABOUT_THE_RUN}
        self._values, self._results = _name_columns(values, "params", taken), _name_columns(results, "result", taken)
        self.columns = ["task", *self._values.values(), *ABOUT_THE_RUN, *self._results.values()]

    def _row(self, job: JobReport, task: Task) -> dict[str, Cell]:
        return {
            "task": task.name,
            **{self._values[(key,)]: value for key, value in (job.params | task.params).items()},
            **{name: getattr(task, name) for name in ABOUT_THE_RUN},
            **{self._results[key]: value for key, value in _flattened(task.result or {})},
        }

    def rows(self) -> Iterator[list[Cell]]:
        for row in (self._row(*entry) for entry in self.entries):
            yield [row.get(column) for column in self.columns]

    def sort(self, key: str) -> None:
        """Numbers come first, then text, then empty cells and NaN. `-KEY` reverses the numbers and the text."""
        is_reversed = key.startswith("-") and key not in self.columns
        column = key[1:] if is_reversed else key
        if column not in self.columns:
            if not self._results:
                return  # It may be a result that no task has yet.
            near = nearest(column, self.columns)
            fix = f"did you mean {near}?" if near else f"use one of {some(self.columns, 20)}"
            raise UsageError("usage", f"the results have no column {column}", fix)
        if column == "task":
            self.entries = self.entries[::-1] if is_reversed else self.entries
            return
        numbers, texts, rest = [], [], []
        for entry in self.entries:
            cell = self._row(*entry).get(column)
            number = number_in(cell) if isinstance(cell, str) else cell
            if number is None and cell:
                texts.append((str(cell), entry))
            elif number is None or (isinstance(number, float) and math.isnan(number)):
                rest.append(entry)
            else:
                numbers.append((number, entry))
        numbers.sort(key=lambda pair: pair[0], reverse=is_reversed)
        texts.sort(key=lambda pair: pair[0], reverse=is_reversed)
        self.entries = [*(entry for _, entry in numbers), *(entry for _, entry in texts), *rest]


def _is_then(task: Task) -> bool:
    return task.name.endswith(".then")
