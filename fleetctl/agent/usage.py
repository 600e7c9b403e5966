"""One look at whether the host is in use, and the count of how long it has not been."""

from __future__ import annotations

import os

from . import RequestError, activity, claims, marks, process_readings, procs, rental, shares, tuning, uses
from .census import Census, occupant_from_record, record_and_keeper
from .records import Records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .link import Link
    from .messages import Usage, View

_COUNT = "count"
_SAMPLE_S = 0.5
_MAX_USES = 50


def has_run() -> bool:
    """These folders are made for the first worker, task or setup, and stay when its record is deleted."""
    folder = Records().folder
    return any(os.path.isdir(f"{folder}/{kind}") for kind in ("workers", "tasks", "setups"))


def _read(name: str) -> Json | None:
    try:
        return Records("release").read(name)
    except (RequestError, OSError):
        return None  # The count begins again.


def last_counted_look() -> Json | None:
    record = _read(_COUNT)
    return record if record and record["launch"] == procs.start_mark() else None


def _quiet_stretch() -> str | None:
    return (_read(activity.QUIET) or {}).get("launch")


class Look:
    """Reads the host once. `found` has the uses, and `census` is None if the host could not be counted."""

    def __init__(self, link: Link, view: View, previous: Json | None) -> None:
        self.found: list[str] = []
        self.census: Census | None = None
        self.totals: uses.Totals | None = None
        self.at = procs.uptime_s()
        self._link = link
        self._explained = {os.getpid()}
        """The processes that are reported as part of something else."""
        try:
            first, first_at = self._read_processes(), self.at
            # An agent shows its work until the record of that work is there, so the records are read second.
            self._read_records(view)
            self._judge_processes(first, previous)
            if not self.found:
                # An average since the previous look would miss work that has only just begun.
                while procs.uptime_s() < first_at + _SAMPLE_S:
                    link.pause(max(0.01, first_at + _SAMPLE_S - procs.uptime_s()))
                sampled = {"totals": self.totals, "at": first_at}
                self._judge_processes(self._read_processes(), sampled)
        except RequestError as error:
            self.found.append(f"the host cannot be read: {error}")
        except OSError as error:
            self.found.append(f"{error.filename or 'the host'} cannot be read: {error.strerror}")

    def _read_processes(self) -> dict[int, process_readings.Reading]:
        self.at = procs.uptime_s()
        return process_readings.read_all()

    def _read_records(self, view: View) -> None:
        census, setups, found = Census(self._link, Records(), view, True), Records("setups"), self.found
        occupants = [("worker", worker) for worker in census.workers.values()]
        occupants += [("task", task) for task in census.tasks.values()]
        for recorded in filter(None, (record_and_keeper(setups, name) for name in setups.names())):
            occupants.append(("setup", occupant_from_record(*recorded, census.table)))
        for kind, occupant in occupants:
            phrases = uses.of_occupant(kind, occupant.observed, has_result=kind == "task")
            found += phrases
            self._explained.update(occupant.pids if phrases else ())
        launches = {occupant.record["launch"] for _, occupant in occupants}
        for members in marks.unrecorded(census.table, self._explained, launches):
            found.append(f"a worker or task that has no record is running (pid {members[0].pid})")
        found += [f"the workers of the pool {pool} cannot be counted" for pool in census.uncounted]
        found += [f"tasks of {record['pool']} that were handed off are waiting" for record, _ in shares.read_all()]
        found += ["`tune` is trying counts"] if tuning.holder() else []
        found += [f"the job {name.rpartition('-')[0] or name} is under way" for name in claims.under_way()]
        found += [census.gpus_problem["message"]] if census.gpus_problem else []
        found += [phrase for gpu in census.gpus or () for phrase in uses.of_gpu(gpu)]
        self.census = census

    def _judge_processes(self, readings: dict[int, process_readings.Reading], before: Json | None) -> None:
        others = [process for pid, process in readings.items() if pid not in self._explained]
        self.totals = uses.totals_of(list(readings.values()))
        self.found += uses.of_fleetctl(others) + uses.of_terminals(readings)
        if before and before["totals"]:
            self.found += uses.of_work(others, before["totals"], self.at - before["at"])
        if 1 not in readings and b"hidepid=" in procs.read("/proc/self/mounts"):
            self.found.append("other users' processes cannot be seen")
        if process_readings.moved_bytes("/proc/self") is None:
            self.found.append("the amounts of data that processes move cannot be read")


def look(link: Link, view: View, count: bool, busy: bool = False) -> tuple[Usage, Census | None]:
    """With `count`, the look is stored, and the host lock must be held. `busy` is a use that the caller knows of."""
    records, previous, unstored = Records("release"), last_counted_look(), None
    try:
        # It is written before the readings, so whatever deletes it is either seen now or noticed by the next look.
        if count and _quiet_stretch() is None:
            records.write({"name": activity.QUIET, "launch": os.urandom(8).hex()})
    except OSError as error:
        unstored = error
    seen = Look(link, view, previous)
    quiet = _quiet_stretch()
    since = uses.idle_since(previous, seen.at, quiet, busy or bool(seen.found))
    try:
        if count:
            counted = {"at": seen.at, "idle_since": since, "quiet": quiet, "totals": seen.totals}
            records.write({"name": _COUNT, "launch": procs.start_mark(), **counted, "pools": view["pools"]})
    except OSError as error:
        unstored = error
    if unstored:
        activity.restart_idle_count()
        seen.found.append(f"the idle time cannot be recorded: {unstored.strerror}")
        since = None
    usage: Usage = {
        "uses": [phrase[:300] for phrase in seen.found[:_MAX_USES]],
        "idle_s": None if since is None else seen.at - since,
        "gap_s": max(0.0, seen.at - previous["at"]) if previous else None,
        "has_run": has_run(),
        "instance": rental.own_instance(),
        "started": procs.start_mark(),
    }
    return usage, seen.census
