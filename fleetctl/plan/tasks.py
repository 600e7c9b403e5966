"""Expand a job's parameters, `each` and `split` into its tasks."""

import bisect
import functools
import itertools
import math
import re
from collections.abc import Container, Mapping, Sequence

from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory.hosts import safe_name
from fleetctl.inventory.job import Choice, Choices, Job
from fleetctl.inventory.program import digest
from fleetctl.inventory.ranges import Span, is_range, read_span
from fleetctl.inventory.rows import Row
from fleetctl.inventory.template import Value
from fleetctl.lazy import LazySequence
from fleetctl.text import nearest

MAX_TASKS = 1_000_000
SHARD = "shard"


def check_count(job: Job, number: int) -> None:
    if number > MAX_TASKS:
        fix = "give each task a batch of the work with `split`; for millions of small tasks, use Ray"
        raise UsageError("too_many_tasks", f"the job {job.name} has more than {MAX_TASKS:,} tasks", fix)


def resolve_params(job: Job, given: Mapping[str, str]) -> dict[str, str]:
    for name in given.keys() - job.params.keys():
        near = nearest(name, job.params)
        fix = f"did you mean {near}?" if near else f"it has {', '.join(job.params) or 'no `params`'}"
        raise UsageError("usage", f"the job {job.name} has no parameter {name}", fix)
    merged = {**job.params, **given}
    if missing := [name for name, value in merged.items() if value is None]:
        fix = f"run `fleetctl run {job.name} {' '.join(name + '=...' for name in missing)}`"
        raise UsageError("usage", f"the job {job.name} needs a value for {', '.join(missing)}", fix)
    return {name: value for name, value in merged.items() if value is not None}


def label_of(job: Job, params: Mapping[str, str]) -> str:
    """Name a run of the job.

    Each set of parameters is a separate job, named after the values that differ from the defaults.
    """
    changed = [(name, value) for name, value in params.items() if value != job.params[name]]
    label = "-".join([job.name, *(word for pair in changed for word in pair)])
    readable = len(label) <= 60 and all(re.fullmatch(r"[A-Za-z0-9_.]*[A-Za-z0-9]", value) for _, value in changed)
    return label if readable or not changed else f"{safe_name(label)[:50]}-{digest(changed)[:6]}"


def _resolve(job: Job, name: str, choice: Choice, as_text: Container[tuple[str, Value]]) -> Choice:
    if not isinstance(choice, str) or not is_range(choice, job.params) or (name, choice) in as_text:
        return choice
    try:
        return read_span(choice, {name: job.constants[name] for name in job.params})
    except FleetError as error:
        raise UsageError("usage", f"in {job.name}, `{name}: {choice[:80]}`: {error.message}", error.fix) from None


class _Column:
    """The values that one name of `each` takes."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self._choices = choices
        self._edges = [0, *itertools.accumulate(c.size if isinstance(c, Span) else 1 for c in choices)]
        self.size = self._edges[-1]

    def at(self, index: int) -> Value:
        place = bisect.bisect(self._edges, index) - 1
        choice = self._choices[place]
        return choice.at(index - self._edges[place]) if isinstance(choice, Span) else choice


def product(job: Job, choices: Choices, as_text: Container[tuple[str, Value]] = ()) -> Sequence[Row]:
    """Return one row for each combination of the choices. The names and values `as_text` are not read as ranges."""
    columns = {name: _Column([_resolve(job, name, c, as_text) for c in options]) for name, options in choices.items()}
    check_count(job, total := math.prod(column.size for column in columns.values()))
    stride, layout = total, []
    for name, column in columns.items():
        stride //= column.size
        layout.append((name, functools.lru_cache(1024)(column.at), stride, column.size))
    return LazySequence(total, lambda index: {name: at(index // step % size) for name, at, step, size in layout})


def shard_range(total: int, shards: int, number: int) -> tuple[int, int]:
    """One of the half-open ranges of `total` items. If they do not divide evenly, the first ranges get one more."""
    size, extra = divmod(total, shards)
    return number * size + min(number, extra), (number + 1) * size + min(number + 1, extra)


def with_shards(job: Job, rows: Sequence[Row], shards: int | None) -> Sequence[Row]:
    """Repeat each row once for each shard, adding the shard's range or its number."""
    check_count(job, len(rows) * (shards or 1))
    if shards is None:
        return rows

    def row_at(index: int) -> Row:
        row, number = rows[index // shards], index % shards
        if not job.split:
            return {SHARD: str(number), **row}
        start, end = shard_range(job.split, shards, number)
        return {**row, "start": str(start), "end": str(end)}

    return LazySequence(len(rows) * shards, row_at)
