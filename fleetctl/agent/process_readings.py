"""Read what each process has used so far, and which terminal it has. No command line leaves this module."""

from __future__ import annotations

import os

from . import procs

SHELLS = ("ash", "bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh")
WATCHER = "fleetctl-watch"
# These collect the processes that have ended, ours among them, and Linux then adds those processes' totals to theirs.
_COLLECTORS = ("cron", "crond", "sshd", "sshd-session", "systemd")
_PF_KTHREAD = 0x200000
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Reading:
    """One process at one moment."""

    def __init__(self, pid: int, name: str, parent: int = 1, session: int = 0, terminal: int = 0) -> None:
        self.pid = pid
        self.name = name
        self.parent = parent
        self.session = session
        self.terminal = terminal
        """The device number of its controlling terminal, or 0."""
        self.key = str(pid)
        """It differs from that of an earlier process with the same pid."""
        self.age_s = 0.0
        self.cpu_s = 0.0
        self.moved_bytes: int | None = None
        """What it has read and written. Only root can read this for another user's process."""
        self.waits_for_disk = False
        self.is_prompt = False
        """It is a shell that was given no script or command."""
        self.is_ours = False
        """It is an agent or the watcher, was started by one, or carries an agent's connection."""


def moved_bytes(folder: str) -> int | None:
    rows = (line.partition(b": ") for line in procs.read(f"{folder}/io").splitlines())
    counts = {name: int(value) for name, _, value in rows if value.isdigit()}
    if b"rchar" not in counts:
        return None
    # The second pair also covers files that are mapped into memory.
    return max(counts[b"rchar"] + counts[b"wchar"], counts.get(b"read_bytes", 0) + counts.get(b"write_bytes", 0))


def _read(process: procs.Process, argv: list[str]) -> Reading | None:
    pid, name = process.pid, process.name.decode(errors="replace")
    fields = procs.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields or int(fields[6]) & _PF_KTHREAD:
        return None
    reading = Reading(pid, name, process.parent, process.session, int(fields[4]))
    reading.key, reading.age_s = f"{pid}@{process.ticks}", process.age_s
    # A loop that runs many short commands shows only in the totals of the children that have ended.
    alone = pid == 1 or name in _COLLECTORS
    reading.cpu_s = sum(map(int, fields[11 : 13 if alone else 15])) / _TICKS_PER_S
    reading.moved_bytes = moved_bytes(f"/proc/{pid}/task/{pid}" if alone else f"/proc/{pid}")
    reading.waits_for_disk = fields[0] == b"D"
    reading.is_prompt = name in SHELLS and all(word.startswith("-") for word in argv[1:])
    return reading


def read_all() -> dict[int, Reading]:
    table, readings, agents = procs.ProcessTable(), {}, []
    for pid, process in table.processes.items():
        argv = process.argv()
        reading = _read(process, argv)
        if reading:
            readings[pid] = reading
            if pid == os.getpid() or reading.name == WATCHER or procs.is_agent(argv):
                agents.append(process)
    above = {pid for agent in agents for pid in table.lineage(agent.pid)}
    carriers = {pid for pid in above if pid in readings and readings[pid].name.startswith(("sshd", "dropbear"))}
    for pid in carriers.union(table.tree(agent.identity for agent in agents)).intersection(readings):
        readings[pid].is_ours = True
    return readings
