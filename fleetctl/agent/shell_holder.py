"""The process that holds GPUs for `fleetctl shell`.

The agent forks it before the login. The login shell then writes its pid into a pipe of the holder's, and the GPUs are
held until that shell ends. If the agent ends first, its controller is gone, and the holder hangs the shell up: sshd
may take hours to notice a connection that has fallen silent.
"""

from __future__ import annotations

import os
import select
import signal
import time

from . import RequestError, procs
from .records import Records, remove, write_failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .census import Census
    from .messages import ReserveShell

PID_DESCRIPTOR = 209
"""The holder's end of the pipe for the shell's pid. It is one that another process is unlikely to have open."""
_POLL_S = 0.25


def reserve(census: Census, request: ReserveShell) -> int:
    """Record the GPUs as taken, and return the holder's pid. The host lock must be held."""
    records = Records("tasks")
    for key in census.ended_terminal_runs:
        remove(records.path(key))
    record: Json = {**request, "name": f"shell@{request['launch']}", "pool": request["title"], "keeper": None}
    record.update(state="running", boot=procs.boot_id(), since=time.time(), restarts=0, in_terminal=True, log=None)
    # The agent keeps its end of the lifeline open for as long as it lives.
    lifeline, agents_end = os.pipe()
    pids, writer = os.pipe()
    os.dup2(writer, PID_DESCRIPTOR)
    try:
        holder = procs.find(procs.fork(lambda: _hold(records, record, lifeline, pids)))
        if holder is None:
            raise RequestError("host", "the agent cannot see its own child", "check that /proc is this machine's")
        try:
            records.write({**record, "roots": [holder.identity]})
        except OSError as error:
            os.close(agents_end)
            raise write_failure(records.path(record["name"]), error) from None
    finally:
        for descriptor in (lifeline, pids, writer, PID_DESCRIPTOR):
            os.close(descriptor)
    return holder.pid


def _hold(records: Records, record: Json, lifeline: int, pids: int) -> None:
    procs.detach(f"fleetctl-shell {record['title']}", [lifeline, pids, PID_DESCRIPTOR])
    os.chdir("/")
    try:
        shell = procs.find(int(os.read(pids, 32))) if pids in select.select([lifeline, pids], [], [])[0] else None
        if shell is None:
            return
        try:
            records.update({**record, "roots": [shell.identity]})
        except OSError:
            pass  # The record still names this process, which stays for as long as the shell does.
        watched = [lifeline]
        while procs.alive(shell.identity):
            if select.select(watched, [], [], _POLL_S)[0]:
                watched = []
                for number in (signal.SIGHUP, signal.SIGCONT):
                    procs.send(shell.identity, number)
    finally:
        remove(records.path(record["name"]))
