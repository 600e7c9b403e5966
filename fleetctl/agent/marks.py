"""Find the workers and keepers that fleetctl started, by their marks alone. This is for when a record is deleted."""

from __future__ import annotations

import os

from . import procs

_KEEPER = b"fleetctl-keeper"


def _is_ours(process: procs.Process) -> bool:
    """Whether it belongs to this account. One user may have several homes, each with records of its own."""
    same_place = procs.pid_namespace(process.pid) in (procs.pid_namespace(), None)
    return same_place and process.environ().get("HOME") == os.environ.get("HOME")


def unrecorded(table: procs.ProcessTable, taken: set[int], launches: set[str]) -> list[list[procs.Process]]:
    """Return the processes of each launch that is not among `launches`, oldest first.

    A command leads a session, and its parent is its keeper or else an init process. No other environment is read.
    """
    found: dict[str, list[procs.Process]] = {}
    for process in table.processes.values():
        if process.pid != process.session or process.pid in taken or process.name.startswith(b"fleetctl-"):
            continue
        parent = table.processes.get(process.parent)
        if parent and parent.pid != 1 and parent.name not in (_KEEPER, b"systemd"):
            continue
        launch = process.is_mine() and process.environ().get(procs.LAUNCH_MARK)
        if not launch or launch in launches or launch in found:
            continue
        if _is_ours(parent if parent and parent.name == _KEEPER else process):
            tree = table.tree([process.identity, *table.of_launch(launch)])
            found[launch] = sorted(tree.values(), key=lambda member: (member.ticks, member.pid))
    return list(found.values())


def keeper_of(name: str) -> list[int] | None:
    """Return the identity of the keeper that shows this name in `ps`."""
    for process in procs.ProcessTable().processes.values():
        titled = process.name == _KEEPER and process.argv()[0].split()[1:] == [name]
        if titled and process.is_mine() and _is_ours(process):
            return process.identity
    return None
