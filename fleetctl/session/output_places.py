"""Where a submitted job's outputs lie in its folder, on the hosts and here."""

import glob
import os
from collections.abc import Iterator, Sequence

from fleetctl import files
from fleetctl.inventory.expansion import fill_path
from fleetctl.inventory.job import RUN, Job
from fleetctl.inventory.rows import Row
from fleetctl.inventory.template import placeholders
from fleetctl.plan import tasks

_ANY = "\x01"


def output_places(job: Job, folder: str, hosts: Sequence[str]) -> dict[str, str]:
    """Each `from` and `to` of `collect` as the tasks fill it in, as a glob in `folder`, with the way it is written."""
    places = {}
    for rule in job.collect:
        for values in _values(job, rule.remote, hosts):
            places[fill_path(rule.remote, values, glob.escape)] = rule.remote
        if to := rule.folder:
            for values in _values(job, to, hosts):
                places[glob.escape(os.path.relpath(files.under(folder, fill_path(to, values)), folder))] = to
    return {os.path.normpath(place).replace(_ANY, "*"): os.path.normpath(written) for place, written in places.items()}


def _values(job: Job, template: str, hosts: Sequence[str]) -> Iterator[Row]:
    """A value that is not known before the job is frozen, such as the end of {run}, stands for any text."""
    used = set(placeholders(template, {*job.written_columns, "task", "task_number", "task_count"}))
    rows = tasks.product(job, job.each) if isinstance(job.each, dict) else [{}]
    shared = {**dict.fromkeys(used, _ANY), **job.constants, RUN: f"{job.name}-{_ANY}", "task_count": str(len(rows))}
    for host in hosts if "host" in used else [""]:
        for number in range(len(rows) if used - {*job.constants, "host"} else 1):
            yield {**shared, **rows[number], "task": str(number), "task_number": str(number + 1), "host": host}
