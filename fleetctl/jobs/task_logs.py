"""Finding tasks' logs. Hosts delete a task's record when it ends, so its log path comes from the job store."""

import asyncio
import collections
import contextlib
import fnmatch
import os
import re
import sys
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path

from fleetctl.agent.follower import Follower
from fleetctl.agent.logfile import NOTE
from fleetctl.agent.tail import last_lines, size_of
from fleetctl.jobs.resolved import part_name, task_name
from fleetctl.report import LogLine
from fleetctl.store import jobs
from fleetctl.store.tasks import TaskEntry
from fleetctl.text import plain

TaskLogs = dict[str, dict[str, str]]
"""By host, the path of each task's log. It is empty if only the task's record on the host has it."""
CONTROLLER = "(controller)"
"""It stands for the host of a `then` that ran on this machine. No host can have this name."""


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
                    for host, log_name, path in _logs_of(name, task):
                        if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(log_name, pattern):
                            logs[host][log_name] = path
                            matched.add(selector)
    return logs, [selector for selector in selectors if selector not in matched]


def _logs_of(name: str, task: TaskEntry) -> list[tuple[str, str, str]]:
    """The host, the name and the path of the task's log, or of each of its parts' logs."""
    if not task.parts:
        return [(task.host or CONTROLLER, name, task.log_path)] if task.log_path else []
    started = {attempt.rank for attempt in task.open if attempt.confirmed and not attempt.given_up}
    return [
        (part.host, part_name(name, rank), part.log_path or "")
        for rank, part in enumerate(task.parts)
        if part.log_path or rank in started
    ]


async def read_here(name: str, path: str, lines: int, follow: bool, grep: str | None) -> AsyncGenerator[list[LogLine]]:
    """The log of a `then` that ran on the controller."""
    end, pattern = size_of(path), re.compile(grep or "")
    with contextlib.closing(Follower(path, end)) as follower:
        found = [line for line in last_lines(path, end, sys.maxsize if grep else lines, None) if pattern.search(line)]
        if not (follow or os.path.exists(path)):
            found = [f"{NOTE}] this log is gone; `fleetctl clean` removes old ones"]
        yield [LogLine(CONTROLLER, name, plain(line)) for line in found[max(0, len(found) - lines) :]]
        while follow:
            await asyncio.sleep(0.1)
            yield [LogLine(CONTROLLER, name, plain(line)) for line in follower.poll() if pattern.search(line)]
