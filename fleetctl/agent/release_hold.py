"""The hold that keeps anything of ours from starting while a rental is being stopped or destroyed.

It outlives the connection. It lapses when its time is up, and when the machine or the container is started again.
"""

from __future__ import annotations

import os

from . import RequestError, procs
from .records import Records, write_failure

_NAME = "hold"


def holder() -> str | None:
    """The token that has the hold, if one does."""
    record = Records("release").read(_NAME)
    stands = record and record["started"] == procs.start_mark() and procs.uptime_s() < record["until"]
    return record["launch"] if record and stands else None


def _refusal() -> RequestError:
    return RequestError("releasing", "the host is being released", "use another host, or try again if this one stays")


def refusal() -> RequestError | None:
    """Why nothing may start now, if that is so."""
    return None if holder() is None else _refusal()


def refuse_if_held() -> None:
    if holder() is not None:
        raise _refusal()


def set_hold(token: str, lasts_s: float) -> None:
    """Take the hold or renew it, or give it up with 0. The host lock must be held."""
    records = Records("release")
    if holder() not in (None, token):
        raise RequestError("releasing", "another fleetctl is releasing this host", "try again when it has finished")
    try:
        if lasts_s > 0:
            until = procs.uptime_s() + lasts_s
            records.write({"name": _NAME, "launch": token, "started": procs.start_mark(), "until": until})
        elif os.path.exists(records.path(_NAME)):
            os.unlink(records.path(_NAME))
    except OSError as error:
        raise write_failure(records.path(_NAME), error) from None
