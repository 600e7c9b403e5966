"""The records of shares: for each job, the tasks that `handoff` has left for this host to start.

A runner starts a job's task only under the host lock, and only while the job's record names that runner. So once the
record has been deleted under the lock, every task of the share either has a record of its own or will never start.
"""

from __future__ import annotations

import os
import signal

from . import RequestError, procs
from .census import record_and_keeper
from .records import Records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .messages import Withdraw

RUNNER = "fleetctl-share"


def read_all() -> list[tuple[Json, list[int] | None]]:
    """Each record, with its runner's identity if that is alive."""
    records = Records("shares")
    return list(filter(None, (record_and_keeper(records, name) for name in records.names())))


def described() -> list[Json]:
    return [
        {"owner": record["name"], "claim": record["claim"], "alive": bool(runner), "trouble": record.get("trouble")}
        for record, runner in read_all()
    ]


def withdraw(request: Withdraw) -> list[str]:
    """Delete these shares, and return the keys of their tasks."""
    keys = []
    for record, runner in read_all():
        if record["name"] not in request["owners"] and record["claim"] != request["claim"]:
            continue
        keys += record["keys"]
        try:
            os.unlink(Records("shares").path(record["name"]))
        except FileNotFoundError:
            pass
        except OSError:
            # The disk is read-only. The runner's other shares then wait for the controller.
            if runner:
                procs.send(runner, signal.SIGKILL)
    return keys


def of_runner(owner: str, identity: list[int]) -> Json | None:
    """The job's record, if it names this runner."""
    try:
        record = Records("shares").read(owner)
    except RequestError:
        return None
    return record if record and record["keeper"] == identity else None
