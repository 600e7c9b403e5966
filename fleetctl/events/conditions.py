"""Conditions are things that stay wrong for a while, such as an unreachable host. Each is announced once."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Self

from fleetctl.agent.keeper import GOOD_RUN_S
from fleetctl.model import ObservedWorker, Snapshot
from fleetctl.report import Problem
from fleetctl.session.controller import STALE_INVENTORY
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store.history import Event, Journal
from fleetctl.telemetry.idle import host_is_idle

CRASHES_IN_A_LOOP = 3
WHOLE_FLEET = ""
"""The host of a condition that belongs to no one host."""
_NOT_CONDITIONS = ("busy", "stopping", "setup_running", "no_match", "crash_loop", "start_failed", "gpu_fault")
"""The codes of problems that end by themselves, or that are conditions of another kind."""


class Condition(NamedTuple):
    kind: str
    """Also the kind of the event that announces it."""
    subject: str = ""

    @property
    def stored_name(self) -> str:
        """The journal's name for it, which is part of the stored format."""
        return f"{self.kind} {self.subject}" if self.subject else self.kind

    @classmethod
    def from_stored_name(cls, name: str) -> Self:
        return cls(*name.split(" ", 1))


UNREACHABLE = Condition("unreachable")
Conditions = dict[Condition, str | None]
"""Each with its message. A condition whose message is None neither begins nor ends."""


def fleet_conditions(session: Session) -> Conditions:
    problems = dict(session.listing.failures)
    if session.controller.bad_edit:
        problems = {STALE_INVENTORY: session.controller.bad_edit, **problems}
    return {Condition("problem", f"{problem.code} {subject}"): problem.message for subject, problem in problems.items()}


def host_conditions(visit: Visit, problems: Collection[Problem]) -> Conditions:
    host, snapshot = visit.host, visit.snapshot
    if snapshot is None:
        how = "unreachable" if visit.state == "unreachable" else "unusable"
        return {UNREACHABLE: f"{host.name} is {how}: {visit.reason}"}
    found: Conditions = {
        Condition("problem", problem.code): f"{host.name}: {problem.message}"
        for problem in problems
        if problem.code not in _NOT_CONDITIONS
    }
    for gpu in snapshot.gpus or ():
        if gpu.fault and (host.gpus is None or gpu.index in host.gpus):
            found[Condition("sick_card", str(gpu.index))] = f"{host.name}: GPU {gpu.index} is faulty: {gpu.fault}"
    found |= _crash_loops(snapshot, problems)
    if host_is_idle(snapshot):
        cost = f", and it costs ${host.usd_per_hour:.2f} an hour" if host.usd_per_hour else ""
        found[Condition("idle")] = f"{host.name} is idle: its workers have all finished{cost}"
    return found


def _crashed_lately(worker: ObservedWorker) -> bool:
    return worker.failures > 0 and (worker.state == "backoff" or (worker.running and (worker.age_s or 0) < GOOD_RUN_S))


def _crash_loops(snapshot: Snapshot, problems: Collection[Problem]) -> Conditions:
    found: Conditions = {}
    failed_starts = {problem.worker: problem for problem in problems if problem.code == "start_failed"}
    for worker in snapshot.workers:
        condition, failed_start = Condition("crash_loop", str(worker.pool)), failed_starts.get(worker.name)
        looping = _crashed_lately(worker) and worker.failures >= CRASHES_IN_A_LOOP
        if failed_start or looping or worker.state == "failed":
            status = "" if worker.exit_code is None else f" with status {worker.exit_code}"
            last_line = f": {failed_start.log[-1]}" if failed_start and failed_start.log else ""
            message = f"{worker.name} of the pool {worker.pool} keeps exiting{status}{last_line}"
            found[condition] = found.get(condition) or message
        elif _crashed_lately(worker):
            found.setdefault(condition, None)
    return found


def update(
    journal: Journal, by_host: Mapping[str, Conditions], now: float, kinds: Collection[str] | None = None
) -> list[Event]:
    """Store which conditions have begun and ended on these hosts, and return the events. `kinds` limits the update."""
    stored = ((host, Condition.from_stored_name(name)) for host, name in journal.conditions() if host in by_host)
    before = {(host, condition) for host, condition in stored if kinds is None or condition.kind in kinds}
    begun = {
        (host, condition): message
        for host, found in by_host.items()
        for condition, message in found.items()
        if message and (kinds is None or condition.kind in kinds) and (host, condition) not in before
    }
    # While a host is unreachable, nothing is known about its other conditions, so they do not end.
    ended = sorted(
        (host, condition) for host, condition in before if not by_host[host].keys() & {condition, UNREACHABLE}
    )
    journal.change_conditions(
        [(host, condition.stored_name) for host, condition in begun],
        [(host, condition.stored_name) for host, condition in ended],
    )
    events = [
        Event(now, "back", host, None, f"{host} is back") for host, condition in ended if condition == UNREACHABLE
    ]
    return events + [Event(now, condition.kind, host or None, None, text) for (host, condition), text in begun.items()]


def forget_unlisted(journal: Journal, listed: Collection[str]) -> None:
    gone = [(host, name) for host, name in journal.conditions() if host != WHOLE_FLEET and host not in listed]
    journal.change_conditions((), gone)
