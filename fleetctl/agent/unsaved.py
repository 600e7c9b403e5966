"""A keeper's last record, while the disk will not take it.

The keeper stays alive to write it later. Meanwhile it holds the record in a nameless file in memory, as its standard
input, and shows that by its process name. Agents read it from there, and regard that keeper as ended.
"""

from __future__ import annotations

import json
import os

from . import procs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json

_NAME = "fleetctl-result"


def publish(record: Json) -> None:
    try:
        file = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
        data = json.dumps(record).encode()
        if os.write(file, data) == len(data):
            os.dup2(file, 0)
            with open("/proc/self/comm", "w") as comm:
                comm.write(_NAME)
    except OSError:
        pass  # The worker then seems to be running until its record has been written.


def read(keeper: procs.Process) -> Json | None:
    """Return the record that this keeper holds, if it has one and has not just exited."""
    data = procs.read(f"/proc/{keeper.pid}/fd/0") if keeper.name == _NAME.encode() else b""
    record: Json | None = json.loads(data) if data and procs.alive(keeper.identity) else None
    return record


def at_work(identity: list[int] | None) -> bool:
    """Whether this process is alive, and is not a keeper that only waits for the disk."""
    process = procs.alive(identity)
    return process is not None and process.name != _NAME.encode()
