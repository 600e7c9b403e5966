"""The watcher of `self_stop`: a fork of the agent that outlives the connection, and stops its rental once it is idle.

It does everything under the host lock. So it is never ended or replaced between its last look and its request.
"""

from __future__ import annotations

import os
import signal
import time

from . import RequestError, activity, procs, release_hold, self_stop, usage, vast_stop
from .link import SILENCE_S, Link, NoLink
from .process_readings import WATCHER
from .records import Records, remove, write_atomically, write_failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .locks import Locks
    from .messages import SetSelfStop, Usage, View

_LONGEST_INTERVAL_S = 60
_LONGEST_PAUSE_S = 900
_PAUSE_AFTER_A_STOP_S = 600
_HOLD_S, _HOLD_AFTER_A_REQUEST_S = 600, 3600
_LOG_LINES = 200


def why_it_stays(seen: Usage, after_s: float, drained: bool, states: set[str]) -> str | None:
    """None if the host may stop itself. `states` are those of its workers."""
    if seen["uses"]:
        return f"it is in use: {seen['uses'][0]}"
    if not seen["has_run"]:
        return "nothing of fleetctl's has run here"
    if drained:
        return "it is drained"
    for state in ("stopped", "lost"):
        if state in states:
            return f"it has a {state} worker"
    if seen["idle_s"] is None or seen["idle_s"] < after_s:
        return f"it has not yet been idle for {after_s:g} s"
    return None


class Watcher:
    def __init__(self, locks: Locks, settings: SetSelfStop, after_s: float, timeout_s: float) -> None:
        self._locks = locks
        self._settings = settings
        self._after_s = after_s
        self._link = NoLink(timeout_s)
        self._interval_s = min(_LONGEST_INTERVAL_S, max(1, after_s / 4))
        self._token = f"self_stop of {settings['instance']}"
        """Every watcher has the same one, so that a new watcher can take over its predecessor's hold."""
        self._failures = 0
        self._next_try_at = 0.0
        self._last_logged = ""

    def run(self) -> None:
        procs.detach(WATCHER, [])
        os.chdir("/")
        self._log(f"watching, to stop {self._settings['instance']} once it has been idle for {self._after_s:g} s")
        while True:
            try:
                if not self._take_a_turn():
                    return
            except Exception as error:
                activity.restart_idle_count()
                cause = error if isinstance(error, RequestError) else getattr(error, "strerror", None)
                self._log(f"the host stays, after an error: {cause or type(error).__name__}")
            procs.reap_children()
            self._link.pause(self._interval_s)

    def _take_a_turn(self) -> bool:
        """Returns whether this process is still the host's watcher."""
        lock = next(filter(None, (self._locks.take("host") for _ in self._link.polls(self._link.timeout_s))), None)
        if lock is None:
            return True
        try:
            # A watcher that is stuck must not keep the host lock. A later `rebalance` leaves a new one.
            signal.alarm(SILENCE_S + 2 * int(self._link.timeout_s))
            record = self_stop.live()
            if record is None or record["watcher"][0] != os.getpid():
                return False
            why = self._look()
            if why:
                self._log(f"the host stays: {why}")
            elif procs.uptime_s() >= self._next_try_at:
                self._stop()
            return True
        finally:
            signal.alarm(0)
            os.close(lock)

    def _view(self) -> View:
        """A controller's later look may have named more pools, whose workers could be adopted."""
        view, counted = self._settings["view"].copy(), usage.last_counted_look() or {}
        view["pools"] = list({pool["name"]: pool for pool in (*view["pools"], *counted.get("pools", ()))}.values())
        return view

    def _look(self) -> str | None:
        seen, census = usage.look(self._link, self._view(), count=True)
        states = {worker.observed["state"] for worker in census.workers.values()} if census else set()
        why = why_it_stays(seen, self._after_s, os.path.exists(f"{Records().folder}/drained"), states)
        return why or (None if release_hold.holder() in (None, self._token) else "a controller is releasing it")

    def _stop(self) -> None:
        # A hold that is there already is for an earlier request, which may yet take effect.
        keeps_hold = held_before = release_hold.holder() is not None
        try:
            release_hold.set_hold(self._token, _HOLD_AFTER_A_REQUEST_S if keeps_hold else _HOLD_S)
            why = self._look()
            if why:
                self._log(f"the host stays: {why}")
                return
            vast_stop.check(self._settings["instance"], self._settings["url"])
            release_hold.set_hold(self._token, _HOLD_AFTER_A_REQUEST_S)
            self._log("the host is idle: asking Vast to stop it")
            keeps_hold = True
            outcome, words = vast_stop.request_stop(self._link, self._settings["instance"], self._settings["url"])
            keeps_hold = held_before or outcome != vast_stop.REFUSED
        finally:
            if not keeps_hold:
                release_hold.set_hold(self._token, 0)
        if outcome == vast_stop.ACCEPTED:
            self._failures, pause_s = 0, float(_PAUSE_AFTER_A_STOP_S)
            self._log("Vast has accepted the stop")
        else:
            self._failures += 1
            pause_s = min(_LONGEST_PAUSE_S, self._interval_s * 2 ** min(self._failures - 1, 10))
            what = "the stop failed" if outcome == vast_stop.REFUSED else "the stop may have failed"
            self._log(f"{what} ({words}); trying again in {pause_s:.0f} s")
        self._next_try_at = procs.uptime_s() + pause_s

    def _log(self, text: str) -> None:
        """A line that repeats the one before it is left out."""
        if text != self._last_logged:
            self._last_logged, path = text, Records("release").log_path(self_stop.NAME)
            line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {''.join(filter(str.isprintable, text))}"
            try:
                write_atomically(
                    path, b"\n".join([*procs.read(path).splitlines()[1 - _LOG_LINES :], line.encode(), b""])
                )
            except OSError:
                pass


def set_watcher(link: Link, locks: Locks, settings: SetSelfStop) -> None:
    """Leave, replace or remove the watcher. The host lock must be held."""
    records, old, after_s = Records("release"), self_stop.live(), settings["after_s"]
    if old and old["launch"] != settings["owner"]:
        if after_s is None:
            return
        fix = f"take `self_stop` out of one of them, or end the process {old['watcher'][0]} on the host"
        raise RequestError("self_stop_taken", "another inventory has set `self_stop` on this host", fix)
    if after_s is None:
        remove(records.path(self_stop.NAME))
    else:
        vast_stop.check(settings["instance"], settings["url"])
        wanted: Json = {"launch": settings["owner"], "after_s": after_s, "instance": settings["instance"]}
        wanted.update(url=settings["url"], pools=settings["view"]["pools"])
        if old and all(old[key] == value for key, value in wanted.items()):
            return
        # It waits for the host lock, and exits if the record does not name it by then.
        child = procs.find(procs.fork(Watcher(locks, settings, after_s, link.timeout_s).run))
        if child is None:
            raise RequestError("self_stop", "the watcher ended at once", "check the host's memory and limits")
        try:
            records.write({**wanted, "name": self_stop.NAME, "started": procs.start_mark(), "watcher": child.identity})
        except OSError as error:
            raise write_failure(records.path(self_stop.NAME), error) from None
    if old:
        procs.send(old["watcher"], signal.SIGKILL)
