"""Finding tasks' logs. Hosts delete a task's record when it ends, so its log path comes from the job store."""

import collections
import contextlib
import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path

from fleetctl.jobs.resolved import task_name
from fleetctl.store import jobs

TaskLogs = dict[str, dict[str, str]]
"""By host, the path of each task's log."""


def find_logs(inventory: Path, selectors: Sequence[str]) -> tuple[TaskLogs, list[str]]:
    """The logs that these selectors name, and the selectors that named none. A job's name stands for all its tasks."""
    logs: TaskLogs = collections.defaultdict(dict)
    matched = set()
    if not jobs.exists():
        return logs, list(selectors)
    with contextlib.closing(jobs.JobStore(inventory)) as store:
        for entry in store.jobs():
            for selector in selectors:
                pattern = f"{selector}.*" if selector == entry.label else selector
                if not pattern.startswith(f"{entry.label}."):
                    continue
                one = re.fullmatch(r"[0-9]{1,9}", pattern.removeprefix(f"{entry.label}."))
                for task in store.tasks(entry, int(one[0]) if one else None):
                    name = task_name(entry.label, task.number)
                    if task.host and task.log_path and fnmatch.fnmatchcase(name, pattern):
                        logs[task.host][name] = task.log_path
                        matched.add(selector)
    return logs, [selector for selector in selectors if selector not in matched]
