"""Expand a job's parameters, `each` and `split` into its tasks."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from fleetctl.errors import UsageError
from fleetctl.inventory.hosts import safe_name
from fleetctl.inventory.job import Choices, Job, Span
from fleetctl.inventory.program import digest
from fleetctl.inventory.rows import Row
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


def product(job: Job, choices: Choices) -> list[Row]:
    """Return one row for each combination of the choices."""

    def size(choice: str | Span) -> int:
        return choice.last - choice.first + 1 if isinstance(choice, Span) else 1

    def expand(choice: str | Span) -> Iterator[str]:
        if isinstance(choice, str):
            return iter([choice])
        return (str(number).zfill(choice.width) for number in range(choice.first, choice.last + 1))

    check_count(job, math.prod(sum(map(size, options)) for options in choices.values()))
    columns = [[value for choice in options for value in expand(choice)] for options in choices.values()]
    return [dict(zip(choices, combination, strict=True)) for combination in itertools.product(*columns)]


def ranges(total: int, shards: int) -> list[tuple[int, int]]:
    """Divide `total` items into half-open ranges. If they do not divide evenly, the first ranges get one more."""
    size, extra = divmod(total, shards)
    edges = [number * size + min(number, extra) for number in range(shards + 1)]
    return list(itertools.pairwise(edges))


def with_shards(job: Job, rows: Sequence[Row], shards: int | None) -> list[Row]:
    """Repeat each row once for each shard, adding the shard's range or its number."""
    check_count(job, len(rows) * (shards or 1))
    if shards is None:
        return list(rows)
    if job.split:
        parts = [{"start": str(start), "end": str(end)} for start, end in ranges(job.split, shards)]
        return [row | part for row in rows for part in parts]
    return [{SHARD: str(number)} | row for row in rows for number in range(shards)]
