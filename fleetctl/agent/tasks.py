"""Carry out the requests of a job's controller. A task's record stays until the controller has saved its result."""

from __future__ import annotations

import contextlib
import os
import time

from . import RequestError, procs, unsaved
from .census import record_and_keeper
from .environment import host_path
from .launch import Launcher
from .records import Records, remove, write_atomically, write_failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .census import Census
    from .link import Link
    from .locks import Locks
    from .messages import Intent, LaunchSpec, Problem, Reserve

MAX_ROWS_BYTES = 16 << 20
_MASTER_PORTS = range(20000, 30000)
"""They lie below the ports that Linux hands out by itself, so no connection takes one before its task listens."""


def await_end(link: Link, keys: list[str], wait_s: float) -> bool:
    """Wait until one of these tasks ends or another request arrives, and return whether a task has ended."""
    records, watched = Records("tasks"), []
    for key in keys:
        record, keeper = record_and_keeper(records, key) or ({"roots": []}, None)
        watched.append([keeper] if keeper else record["roots"])
    for _ in link.polls(wait_s, longest_s=0.05):
        if not all(any(map(unsaved.at_work, identities)) for identities in watched):
            return True
        if link.interrupted:
            break
    return False


def start(link: Link, locks: Locks, census: Census, specs: list[LaunchSpec]) -> dict[str, Problem | None]:
    """Start the tasks, and return the problem of each by name, with None for those that started."""
    launcher = Launcher(link, Records("tasks"), locks, {**census.workers, **census.tasks})
    return {spec["name"]: launcher.try_start(spec)[1] for spec in specs}


def free_master_port(census: Census) -> int:
    """A task may not listen on its port yet, so those in the records are left out too."""
    import socket

    occupants = (*census.tasks.values(), *census.workers.values())
    given = {str(occupant.record.get(key)) for occupant in occupants for key in ("port", "master_port")}
    first = int.from_bytes(os.urandom(2), "big") % len(_MASTER_PORTS)
    for port in list(_MASTER_PORTS[first:]) + list(_MASTER_PORTS[:first]):
        if str(port) not in given:
            with socket.socket() as probe, contextlib.suppress(OSError):
                probe.bind(("", port))
                return port
    message = f"no port from {_MASTER_PORTS[0]} to {_MASTER_PORTS[-1]} is free for {{master_port}}"
    raise RequestError("host", message, "free one, or write a port of your own into the command")


def stop(link: Link, locks: Locks, census: Census, intents: dict[str, Intent]) -> None:
    launcher = Launcher(link, Records("tasks"), locks, census.tasks)
    for key, intent in intents.items():
        launcher.stop({"name": key, "intent": intent, "stop_timeout_s": 30})


def forget(locks: Locks, keys: list[str]) -> None:
    """Delete the records of these tasks. A key is never reused, so its lock file is deleted too."""
    records = Records("tasks")
    for key in keys:
        remove(records.result_path(key))
        remove(records.path(key))
        remove(f"{locks.folder}/{records.unique(key)}.name")


def reserve(census: Census, spec: Reserve) -> str:
    """Record that GPUs are taken by `run -- CMD`, which runs in the user's terminal and has no keeper."""
    records, process, launch = Records("tasks"), procs.find(spec["pid"]), os.urandom(8).hex()
    if process is None:
        raise RequestError("host", "the agent cannot see the command's process", "check that /proc is this machine's")
    for key in census.ended_terminal_runs:
        remove(records.path(key))
    record: Json = {**spec, "name": f"run@{launch}", "launch": launch, "roots": [process.identity], "keeper": None}
    record.update(state="running", boot=procs.boot_id(), since=time.time(), restarts=0, in_terminal=True, log=None)
    try:
        records.write(record)
    except OSError as error:
        raise write_failure(records.path(record["name"]), error) from None
    return launch


def read_rows(workdir: str | None, path: str) -> str | None:
    import binascii

    path = host_path(path, host_path(workdir))
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        data = file.read(MAX_ROWS_BYTES + 1)
    if len(data) > MAX_ROWS_BYTES:
        raise RequestError("rows", f"{path} is larger than {MAX_ROWS_BYTES >> 20} MiB", "split the job")
    return binascii.b2a_base64(data, newline=False).decode()


def mark(workdir: str | None, stem: str, ending: str | None, text: str) -> None:
    """Write the job's `complete` or `incomplete` marker file, or neither. The other is deleted first."""
    path = host_path(stem + ".", host_path(workdir))
    try:
        for other in {"complete", "incomplete"} - {ending}:
            if os.path.lexists(path + other):
                os.unlink(path + other)
        if ending:
            write_atomically(path + ending, text.encode(errors="replace"), private=False)
    except OSError as error:
        raise write_failure(path, error) from None
