"""Decide which processes get SIGTERM later, so that a program can finish its handler undisturbed.

Nothing says which process of a tree is the main program, and a parent may not pass a signal on. So every program that
handles SIGTERM gets it at once. Those wait that such a program may need: its helpers, and the readers of its output.
"""

from __future__ import annotations

import os
import stat

from . import procs

_SHELLS = {b"bash", b"sh", b"dash", b"zsh", b"ash", b"ksh"}
# These only pass the signal on. The program would get it twice, and from `timeout` its helpers would get it too.
_RELAYS = {b"timeout", b"uv", b"tini", b"dumb-init"}


class StopOrder:
    """The order for one stop."""

    def __init__(self, processes: list[procs.Process]) -> None:
        self._seen = {(p.pid, p.ticks) for p in processes}
        self._due = {p.pid for p in processes}
        """The processes that have yet to get SIGTERM."""
        self._waited: set[int] = set()
        self._handlers: set[tuple[int, int]] = set()
        """It is remembered who had a handler, because a handler often begins by removing itself."""

    def take_turn(self, processes: list[procs.Process], patient: bool) -> list[procs.Process]:
        """Given the live processes, return those to signal now. Unless `patient`, only the likes of `tee` wait."""
        # Parents come first, or a shell would see its command end and go on to the next.
        processes = sorted(processes, key=lambda p: (p.ticks, p.pid))
        self._due &= {p.pid for p in processes}
        # What a waiting process starts is stopped with it. What a handler starts is left to finish.
        self._due.update(p.pid for p in processes if (p.pid, p.ticks) not in self._seen and p.parent in self._due)
        self._seen = {(p.pid, p.ticks) for p in processes}
        waiting = self._waiting(processes, patient) if self._due else set()
        # A process that has waited gets one more turn, in which `tee` can write the last of its input.
        chosen, self._waited = self._due - waiting - self._waited, waiting
        self._due -= chosen
        return [p for p in processes if p.pid in chosen]

    def _waiting(self, processes: list[procs.Process], patient: bool) -> set[int]:
        self._handlers.update((p.pid, p.ticks) for p in processes if p.handles_sigterm and p.name not in _RELAYS)
        handlers = {p.pid for p in processes if (p.pid, p.ticks) in self._handlers}
        if not handlers:
            return set()
        parents = {p.pid: p.parent for p in processes}
        shells = {p.pid for p in processes if p.name in _SHELLS}
        readers = _readers(handlers, shells, parents)
        if not patient:
            return readers - handlers
        programs = handlers - shells - readers
        helpers = {
            p.pid
            for p in processes
            if programs & _ancestors(p.pid, parents) and (p.pid not in handlers or _is_pool_process(p))
        }
        # Shells and other wrappers end at once, so that they do not go on to their next command.
        wrappers = shells.union(*(_ancestors(pid, parents) for pid in programs))
        others = set(parents) - handlers - wrappers if programs else set()
        return readers | helpers | others | {p.pid for p in processes if p.name in _RELAYS and programs}


def _is_pool_process(process: procs.Process) -> bool:
    """Whether it is a copy of its parent, whose handler it may only have inherited."""
    return process.forked or "--multiprocessing-fork" in process.argv()


def _ancestors(pid: int, parents: dict[int, int]) -> set[int]:
    found: set[int] = set()
    while parents[pid] in parents and parents[pid] not in found:
        pid = parents[pid]
        found.add(pid)
    return found


def _readers(handlers: set[int], shells: set[int], parents: dict[int, int]) -> set[int]:
    """Find the processes through which the handlers' output flows. Without them, a `print` would fail."""
    inputs = {pid: _pipes_read(pid, only_stdin=pid in shells or pid in handlers) for pid in parents}
    found: set[int] = set()
    writers = list(handlers)
    while writers:
        writer = writers.pop()
        outputs = {procs.readlink(f"/proc/{writer}/fd/{number}") for number in (1, 2)}
        # A program that reads from a child of its own is not there for that child's sake.
        excluded = found | {writer} | (handlers & _ancestors(writer, parents))
        new = {pid for pid, pipes in inputs.items() if pipes & outputs} - excluded
        found |= new
        writers += new
    return found


def _pipes_read(pid: int, only_stdin: bool) -> set[str]:
    pipes = set()
    try:
        for number in ["0"] if only_stdin else os.listdir(f"/proc/{pid}/fd"):
            path = f"/proc/{pid}/fd/{number}"
            target = procs.readlink(path) or ""
            if target.startswith("pipe:") and os.lstat(path).st_mode & stat.S_IRUSR:
                pipes.add(target)
    except OSError:
        pass
    return pipes
