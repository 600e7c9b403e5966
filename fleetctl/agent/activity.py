"""Make an agent's own work visible to the looks that decide whether a host is idle. This works on a full disk too.

An agent shows what it is doing by its process name. It also deletes the `quiet` record, without which the idle count
begins again, so that work which falls between two looks is noticed.
"""

from __future__ import annotations

import os

from . import procs, release_hold
from .records import Records, remove

EXEC, PUSH, PULL, SETUP = "fleetctl-exec", "fleetctl-push", "fleetctl-pull", "fleetctl-setup"
QUIET = "quiet"


def restart_idle_count() -> None:
    path = Records("release").path(QUIET)
    if os.path.exists(path):
        remove(path)


def _rename(name: str) -> None:
    try:
        with open("/proc/self/comm", "w") as comm:
            comm.write(name)
    except OSError:
        pass  # The idle count still begins again.


class Activity:
    """What this agent is doing without the host lock. It ends with the request, unless that sets `continues`."""

    def __init__(self) -> None:
        self.continues = False
        self.hold_token: str | None = None
        """The token with which this agent took the release hold."""
        self._shown: str | None = None
        self._plain_name = ""

    def begin(self, kind: str) -> None:
        """Begin work that the release hold forbids. Work that is under way may finish."""
        if self._shown != kind:
            release_hold.refuse_if_held()
            self._show(kind)
            # A release takes the hold and then looks. So either it sees this name, or this sees its hold.
            release_hold.refuse_if_held()
        restart_idle_count()

    def begin_reading(self, copies: bool) -> None:
        """Reading is always allowed. It is a use, unless it is the release itself that fetches the outputs."""
        if self.hold_token is None or self.hold_token != release_hold.holder():
            self._show(PULL)
            if copies:
                restart_idle_count()

    def _show(self, kind: str) -> None:
        if self._shown is None:
            me = procs.find(os.getpid())
            self._plain_name = me.name.decode(errors="replace") if me else "python3"
        self._shown = kind
        _rename(kind)

    def end_request(self) -> None:
        if self._shown and not self.continues:
            self._shown = None
            _rename(self._plain_name)
        self.continues = False
