"""Read the cores and the memory that this account may use. In a container, those are its cgroup's.

`root` is put before every path, so that a test can supply the files.
"""

from __future__ import annotations

import os
import time

from . import procs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .link import Link

_SHORTEST_SAMPLE_S = 0.1
"""A quota is usually enforced over this period, so a shorter sample says nothing."""


def _number(path: str) -> int | None:
    """None stands for a missing file, and for `max` and `-1`, which mean that there is no limit."""
    text = procs.read(path).strip()
    return int(text) if text.isdigit() else None


def _table(path: str) -> dict[str, int]:
    rows = (line.split() for line in procs.read(path).decode(errors="replace").splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _groups(root: str, controller: str) -> list[str]:
    """The folders of this process's cgroup and of its parents, whose limits also bind.

    Some may not exist, because a container often has its own group mounted in place of the root.
    """
    mount, path = "", ""
    for line in os.fsdecode(procs.read(f"{root}/proc/self/cgroup")).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):
            mount, path = f"/{controller}", group
        elif not controllers and not mount:  # This is version 2, which may be listed beside version 1.
            path = group
    parts = [] if "/.." in path else [part for part in path.split("/") if part]
    return ["/".join([f"{root}/sys/fs/cgroup{mount}", *parts[:depth]]) for depth in range(len(parts), -1, -1)]


def _quota(group: str) -> float | None:
    words = procs.read(f"{group}/cpu.max").split()
    words = words or [procs.read(f"{group}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
    limited = len(words) == 2 and all(word.isdigit() and int(word) for word in words)
    return int(words[0]) / int(words[1]) if limited else None


def cores(root: str = "") -> float:
    """The least of the cgroups' quotas and the number of processors that this process may run on."""
    return min([len(os.sched_getaffinity(0)), *filter(None, map(_quota, _groups(root, "cpu")))])


def cpu_seconds(root: str = "") -> float | None:
    """The processor time used so far by all who compete for `cores`: the cgroup that sets the quota, or the machine."""
    allowed = os.sched_getaffinity(0)
    quota, group = min(((_quota(group) or 1e9, group) for group in _groups(root, "cpu")), key=lambda pair: pair[0])
    if quota <= len(allowed):
        microseconds = _table(f"{group}/cpu.stat").get("usage_usec")
        if microseconds is not None:
            return microseconds / 1e6
        nanoseconds = _number(group.replace("/fs/cgroup/cpu", "/fs/cgroup/cpuacct", 1) + "/cpuacct.usage")
        return None if nanoseconds is None else nanoseconds / 1e9
    names = {b"cpu%d" % number for number in allowed}
    rows = [row for row in map(bytes.split, procs.read(f"{root}/proc/stat").splitlines()) if row and row[0] in names]
    # The columns are user, nice, system, idle, iowait, irq, softirq and steal.
    ticks = sum(int(column) for row in rows for column in (*row[1:4], *row[6:9]))
    return ticks / os.sysconf("SC_CLK_TCK") if rows else None


class CpuMeter:
    """Measures how many cores are in use, from one count of this agent to the next."""

    def __init__(self) -> None:
        self._last: tuple[float, float | None] = (0.0, None)

    def used_cores(self, link: Link, wait_s: float, window_s: float) -> float | None:
        """If there was no count within the window, this measures for `wait_s`, or returns None if that is 0."""
        then, before = self._last
        if before is None or not _SHORTEST_SAMPLE_S <= time.monotonic() - then <= window_s:
            then, before = self._last = time.monotonic(), cpu_seconds()
            if not wait_s or before is None:
                return None
            while time.monotonic() < then + wait_s:
                link.pause(then + wait_s - time.monotonic())
        now, after = self._last = time.monotonic(), cpu_seconds()
        return None if after is None or after < before else (after - before) / (now - then)


def _group_memory(group: str) -> tuple[int, int] | None:
    """A cgroup's limit and use in bytes. Inactive cache is given up on demand, so it does not count as used."""
    stat = _table(f"{group}/memory.stat")
    limit, used = _number(f"{group}/memory.max"), _number(f"{group}/memory.current")
    if used is None:
        # Version 1 also tells the limit of parents that a container cannot see.
        limits = (_number(f"{group}/memory.limit_in_bytes"), stat.get("hierarchical_memory_limit"))
        limit, used = min(filter(None, limits), default=None), _number(f"{group}/memory.usage_in_bytes")
    if limit is None or used is None:
        return None
    return limit, max(0, used - stat.get("total_inactive_file", stat.get("inactive_file", 0)))


def memory(root: str = "") -> Json:
    """The tightest limit and the use that counts against it, and the room that is left under all of the limits."""
    levels = list(filter(None, map(_group_memory, _groups(root, "memory"))))
    machine = _table(f"{root}/proc/meminfo")
    if "MemTotal" in machine and "MemAvailable" in machine:
        levels.append((machine["MemTotal"] << 10, max(0, machine["MemTotal"] - machine["MemAvailable"]) << 10))
    levels = [(limit, used) for limit, used in levels if limit < 1 << 60]  # Version 1 writes no limit as nearly 2**63.
    if not levels:
        return {}
    total, used = min(levels, key=lambda level: (level[0], -level[1]))
    free = max(0, min(limit - used for limit, used in levels))
    return {"total_memory_mib": total >> 20, "used_memory_mib": used >> 20, "free_memory_mib": free >> 20}


def oom_kills(root: str = "") -> int:
    """How many processes of this cgroup the kernel has killed for lack of memory. It stays 0 where nothing tells."""
    files = (f"{group}/memory.{name}" for group in _groups(root, "memory") for name in ("events", "oom_control"))
    return next((table["oom_kill"] for table in map(_table, files) if "oom_kill" in table), 0)


def resident_mib(processes: list[procs.Process], exact: bool, root: str = "") -> int | None:
    """The memory of a process tree, in which the pages that forks share with their parents count once.

    The kernel walks every page for an `exact` figure. Otherwise a fork counts for what it has beyond its parent.
    """
    if exact and any(process.forked for process in processes):
        shares = [_table(f"{root}/proc/{process.pid}/smaps_rollup").get("Pss") for process in processes]
        if None not in shares:
            return sum(filter(None, shares)) >> 10
    sizes = {process.pid: _table(f"{root}/proc/{process.pid}/status").get("VmRSS", 0) for process in processes}
    own = (sizes[process.pid] - (sizes.get(process.parent, 0) if process.forked else 0) for process in processes)
    return sum(max(0, kib) for kib in own) >> 10 if any(sizes.values()) else None
