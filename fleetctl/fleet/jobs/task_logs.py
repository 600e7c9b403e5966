"""Where the logs of tasks that have ended are. Their hosts have forgotten them, and the journal has not."""

import collections
import contextlib
import fnmatch
import re
from collections.abc import Sequence
from pathlib import Path

from fleetctl import ledger as ledgers
from fleetctl.fleet.jobs.setting import task_name

Known = dict[str, dict[str, str]]
"""By host, the path of each task's log."""


def known_logs(inventory: Path, selectors: Sequence[str]) -> tuple[Known, list[str]]:
    """The logs that these selectors name, and the selectors that named none. A job's name stands for all its tasks."""
    known: Known = collections.defaultdict(dict)
    matched = set()
    if not ledgers.exists():
        return known, list(selectors)
    with contextlib.closing(ledgers.Ledger(inventory)) as ledger:
        for entry in ledger.jobs():
            for selector in selectors:
                pattern = f"{selector}.*" if selector == entry.label else selector
                if not pattern.startswith(f"{entry.label}."):
                    continue
                one = re.fullmatch(r"[0-9]{1,9}", pattern.removeprefix(f"{entry.label}."))
                for task in ledger.tasks(entry, int(one[0]) if one else None):
                    name = task_name(entry.label, task.number)
                    if task.host and task.log_path and fnmatch.fnmatchcase(name, pattern):
                        known[task.host][name] = task.log_path
                        matched.add(selector)
    return known, [selector for selector in selectors if selector not in matched]
