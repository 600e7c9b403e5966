"""The record of `self_stop`: who asked for the watcher, with which settings, and which process it is."""

from __future__ import annotations

from . import RequestError, procs
from .records import Records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json

NAME = "self_stop"


def live() -> Json | None:
    """The record, if its watcher is alive. A watcher exits when this no longer names it."""
    try:
        record = Records("release").read(NAME)
    except RequestError:
        return None
    return record if record and record["started"] == procs.start_mark() and procs.alive(record["watcher"]) else None


def described() -> Json | None:
    record = live()
    return record and {"owner": record["launch"], "after_s": record["after_s"]}
