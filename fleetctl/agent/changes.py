"""One batch of starts and stops of workers: made under the host lock, and awaited outside it."""

from __future__ import annotations

from . import RequestError, pool_history, procs, unsaved
from .census import occupant_from_record, record_and_keeper
from .launch import Launcher, StartupCheck

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .census import Census
    from .link import Link
    from .locks import Locks
    from .messages import Apply, Outcome, PoolNote, Problem

_KILL_WAIT_S = 10
_NOT_STOPPED = ("lost", "finished", "failed")
"""The states from which some command starts a worker again."""
_NOT_RECORDED: Problem = {
    "code": "stop_failed",
    "message": "a worker has ended, but its stop was not recorded, so it may be started again",
    "fix": "check that the host's disk can be written, and stop the worker again",
}


class Changes:
    def __init__(self, link: Link, locks: Locks, census: Census, request: Apply, error: RequestError | None) -> None:
        """Signal the workers to stop, and fork the keepers of the new ones. With an `error`, nothing starts."""
        self._link = link
        self._locks = locks
        self._before = census
        self._request = request
        self._outcomes: dict[str, Outcome] = {}
        self._starting: dict[str, StartupCheck] = {}
        launcher = Launcher(link, census.records, locks, {**census.tasks, **census.workers})
        self._stopping = {spec["name"]: launcher.stop(spec) for spec in request["stops"]}
        self._insist_on_stops(launcher)
        self._take_notes([{**note, "good": False} for note in request["notes"]])
        for startup in request["resumed"]:
            launched = census.workers[startup["name"]].record
            self._starting[startup["name"]] = StartupCheck(
                link, census.records, launched, startup, request["must_stay"]
            )
        for spec in request["starts"]:
            record, problem = (None, error.problem) if error else launcher.try_start(spec)
            if record:
                self._starting[spec["name"]] = StartupCheck(link, census.records, record, spec, request["must_stay"])
            else:
                self._outcomes[spec["name"]] = {"ok": False, "problem": problem}

    def wait(self) -> None:
        wait_s, records = self._request["wait_s"], self._before.records
        self._await_starts(wait_s)
        started = (*self._request["starts"], *self._request["resumed"])
        settled = {spec["pool"] for spec in started if self._outcomes[spec["name"]] == {"ok": True}}
        good = [note for note in self._request["notes"] if note["good"] and note["pool"] in settled]
        self._take_notes([{**note, "definition": None} for note in good])
        self._await_stops(wait_s)
        for _ in self._link.polls(min(wait_s, 60)):
            if not any((records.read(name) or {}).get("state") == "stopping" for name in self._request["awaited"]):
                break

    def _insist_on_stops(self, launcher: Launcher) -> None:
        """Stop a worker again if its keeper was already on its way out, and so missed a person's stop.

        It would read as lost, and be started again. A keeper whose command still runs is sure to see the signal.
        """
        workers = self._before.workers
        asked = [spec for spec in self._request["stops"] if spec["intent"] == "stop" and workers[spec["name"]].keeper]
        unsure = [spec for spec in asked if not any(map(procs.alive, workers[spec["name"]].record["roots"]))]
        for _ in self._link.polls(1):
            if not any(unsaved.at_work(self._stopping[spec["name"]]) for spec in unsure):
                break
        for spec in unsure:
            record, keeper = record_and_keeper(self._before.records, spec["name"]) or (None, None)
            if record and not keeper and record.get("intent") != "stop":
                launcher.occupants[spec["name"]] = occupant_from_record(record, None, procs.ProcessTable())
                self._stopping[spec["name"]] = launcher.stop(spec)

    def _take_notes(self, notes: list[PoolNote]) -> None:
        try:
            if notes:
                pool_history.take_notes(self._link, self._locks, notes)
        except RequestError:
            pass  # The workers matter more than their history, and the next start brings the same notes.

    def _await_starts(self, wait_s: float) -> None:
        for _ in self._link.polls(wait_s):
            for name, check in list(self._starting.items()):
                outcome = check.outcome()
                if outcome:
                    self._outcomes[name] = outcome
                    del self._starting[name]
            if not self._starting:
                break
        self._outcomes.update({name: check.give_up() for name, check in self._starting.items()})

    def _await_stops(self, wait_s: float) -> None:
        recorded = [self._before.workers[name].record.get("stop_timeout_s", 0) for name in self._stopping]
        longest_s = max([0, *recorded, *(spec["stop_timeout_s"] for spec in self._request["stops"])])
        for _ in self._link.polls(min(wait_s, longest_s + _KILL_WAIT_S)):
            if not any(map(unsaved.at_work, self._stopping.values())):
                break
        self._outcomes.update({name: {"ok": not unsaved.at_work(keeper)} for name, keeper in self._stopping.items()})

    def outcomes(self, after: Census) -> dict[str, Outcome]:
        """A keeper that was killed is gone without having stopped its worker, so the new count has the last word."""
        for spec in self._request["stops"]:
            name = spec["name"]
            now, launch = after.workers.get(name), self._before.workers[name].record["launch"]
            if not now or now.record["launch"] != launch:
                continue
            if now.pids and not now.keeper:
                self._outcomes[name] = {"ok": False}
            elif spec["intent"] == "stop" and (
                now.observed["state"] in _NOT_STOPPED or now.record.get("intent") == "vacate"
            ):
                self._outcomes[name] = {"ok": False, "problem": _NOT_RECORDED}
        return self._outcomes
