"""The lease that `tune` holds on a host, so that no other command changes the counts of workers during a trial.

It lasts as long as the agent that took it. So it lapses at once when the connection closes, and within a minute when
the controller falls silent.
"""

from __future__ import annotations

import os

from . import RequestError, procs
from .records import Records, remove, write_failure

_NAME = "lease"


def holder() -> str | None:
    """The token of the `tune` that holds the lease, if one does."""
    record = Records("tuning").read(_NAME)
    return record["launch"] if record and record["boot"] == procs.boot_id() and procs.alive(record["agent"]) else None


def set_lease(token: str, held: bool) -> None:
    """The host lock must be held."""
    records, me = Records("tuning"), procs.find(os.getpid())
    if holder() not in (None, token):
        raise RequestError("tuning", "another `fleetctl tune` is using this host", "try again when it has finished")
    try:
        if held:
            records.write({"name": _NAME, "launch": token, "boot": procs.boot_id(), "agent": me and me.identity})
        else:
            remove(records.path(_NAME))
    except OSError as error:
        raise write_failure(records.path(_NAME), error) from None
