"""Conditions are things that stay wrong for a while, such as an unreachable host. Each is announced once."""

import collections
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Self

from fleetctl.agent.keeper import GOOD_RUN_S
from fleetctl.model import ObservedWorker, Snapshot
from fleetctl.plan.pools import on_model
from fleetctl.report import Problem
from fleetctl.session.controller import STALE_INVENTORY
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.sources import journal_name
from fleetctl.store.history import MAX_MESSAGE_CHARACTERS, Event, Journal
from fleetctl.telemetry.idle import host_is_idle

CRASHES_IN_A_LOOP = 3
WHOLE_FLEET = ""
"""The host of a condition that belongs to no one host."""
_NOT_CONDITIONS = ("busy", "stopping", "setup_running", "no_match", "crash_loop", "start_failed", "gpu_fault")
"""The codes of problems that end by themselves, or that are conditions of another kind."""
_BEFORE_POOLS = "?"
"""In place of a GPU, it marks a problem that release 0.1.0 stored, and that may have been another pool's."""


class Condition(NamedTuple):
    kind: str
    """Also the kind of the event that announces it."""
    subject: str = ""
    pool: str = ""
    gpu: str = ""
    """A pool's problem is stored for each GPU, so that a pass over some models ends no more than it has seen."""
    nth: str = ""
    """Which of several sources with one name has failed."""

    @property
    def suffix(self) -> str:
        """Two pools can have problems that read the same, so the announcement ends with the pool."""
        return f" (pool {self.pool})" if self.pool else ""

    @property
    def stored_name(self) -> str:
        """The journal's name for it, which is part of the stored format."""
        name = f"{self.kind} {self.subject}" if self.subject else self.kind
        return "/".join([name, self.pool, self.gpu, self.nth]) if self.pool or self.nth else name

    @classmethod
    def from_stored_name(cls, name: str) -> Self:
        # No subject holds a slash: it is made of codes, and of the names of pools and files.
        head, *parts = name.split("/")
        kind, _, subject = head.partition(" ")
        return cls(kind, subject, *parts)


UNREACHABLE = Condition("unreachable")
Conditions = dict[Condition, str | None]
"""Each with its message. A condition whose message is None neither begins nor ends."""
_OnHost = tuple[str, Condition]


def fleet_conditions(session: Session) -> Conditions:
    found: Conditions = {}
    if bad_edit := session.controller.bad_edit:
        found[Condition("problem", f"{bad_edit.code} {STALE_INVENTORY}")] = bad_edit.message
    for pool, problem in session.backlog_problems.items():
        found[Condition("problem", f"{problem.code} {pool}")] = problem.message
    names = collections.Counter(map(journal_name, session.inventory.sources))
    for (name, nth), problem in session.listing.failures.items():
        found[Condition("problem", f"{problem.code} {name}", nth=str(nth) if names[name] > 1 else "")] = problem.message
    return found


def host_conditions(visit: Visit, problems: Collection[Problem]) -> Conditions:
    host, snapshot = visit.host, visit.snapshot
    if snapshot is None:
        how = "unreachable" if visit.state == "unreachable" else "unusable"
        return {UNREACHABLE: f"{host.name} is {how}: {visit.reason}"}
    found: Conditions = {}
    for problem in (problem for problem in problems if problem.code not in _NOT_CONDITIONS):
        places = [(pool, str(gpu)) for own, pool, gpus in visit.shortfalls if own == problem for gpu in gpus or [""]]
        for pool, index in places or [("", "")]:
            found[Condition("problem", problem.code, pool, index)] = f"{host.name}: {problem.message}"
    for gpu in snapshot.gpus or ():
        if gpu.fault and (host.gpus is None or gpu.index in host.gpus):
            found[Condition("sick_card", str(gpu.index))] = f"{host.name}: GPU {gpu.index} is faulty: {gpu.fault}"
    found |= _crash_loops(snapshot, problems)
    if visit.idle_notice:
        found[Condition("idle", "policy")] = visit.idle_notice
    if host_is_idle(snapshot) and not host.idle:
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
        # `tune` takes the count so high that workers crash, and then puts that right itself.
        if snapshot.tuning:
            found[condition] = None
        elif failed_start or looping or worker.state == "failed":
            status = "" if worker.exit_code is None else f" with status {worker.exit_code}"
            last_line = f": {failed_start.log[-1]}" if failed_start and failed_start.log else ""
            message = f"{worker.name} of the pool {worker.pool} keeps exiting{status}{last_line}"
            found[condition] = found.get(condition) or message
        elif _crashed_lately(worker):
            found.setdefault(condition, None)
    return found


def _whole_pass(host: str, condition: Condition) -> bool:
    return True


def looked_for(session: Session) -> Callable[[str, Condition], bool]:
    """Whether a pass would have found a condition on a host. It says nothing about pools and GPUs that it left out."""
    visits, selection = {visit.host.name: visit for visit in session.visits if visit.snapshot}, session.selection

    def looked(host: str, condition: Condition) -> bool:
        if condition.kind != "problem" or host not in visits:
            return True
        visit = visits[host]
        assert visit.snapshot
        if not selection.whole(visit.host) or any(selection.spares(w.name) for w in visit.snapshot.workers):
            return False
        if not condition.pool:
            return True
        if selection.pools and condition.pool not in selection.pools:
            return False
        if condition.gpu == _BEFORE_POOLS:
            return selection.shows(visit.host, visit.snapshot)
        return on_model([int(condition.gpu)] if condition.gpu else [], visit.snapshot, selection.models)

    return looked


def assign_to_pools(journal: Journal, session: Session, by_host: Mapping[str, Conditions]) -> None:
    """Release 0.1.0 stored a host's problem without its pool. Store each as one that any pool there may have had."""
    hosts = {visit.host.name: visit.host for visit in session.visits if visit.snapshot}
    for host, name in journal.conditions():
        old = Condition.from_stored_name(name)
        if host in hosts and old.kind == "problem" and not old.pool and old not in by_host[host]:
            pools = session.inventory.pools_on(hosts[host]) if old.subject != "gpu_driver" else ()
            heirs = [(host, old._replace(pool=pool.name, gpu=_BEFORE_POOLS).stored_name) for pool in pools]
            journal.change_conditions(heirs, [(host, name)] if heirs else [])


def update(
    journal: Journal,
    by_host: Mapping[str, Conditions],
    now: float,
    kinds: Collection[str] | None = None,
    looked: Callable[[str, Condition], bool] = _whole_pass,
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
        (host, condition)
        for host, condition in before
        if not by_host[host].keys() & {condition, UNREACHABLE} and looked(host, condition)
    )
    journal.change_conditions(
        [(host, condition.stored_name) for host, condition in begun],
        [(host, condition.stored_name) for host, condition in ended],
    )
    events = [
        Event(now, "back", host, None, f"{host} is back") for host, condition in ended if condition == UNREACHABLE
    ]
    for (host, condition), text in _untold(journal, begun, before).items():
        events.append(Event(now, condition.kind, host or None, None, text + condition.suffix))
    return list(dict.fromkeys(events))


def _untold(journal: Journal, begun: Mapping[_OnHost, str], before: Collection[_OnHost]) -> dict[_OnHost, str]:
    """Leave out what has been announced already: a pool's problem on another GPU, and what release 0.1.0 told of."""
    known = {(host, c._replace(gpu="")) for host, c in before if c.gpu != _BEFORE_POOLS}
    untold = {(host, c._replace(gpu="")): text for (host, c), text in begun.items()}
    untold = {key: text for key, text in untold.items() if key not in known}
    # That release had one name for all pools, or all sources of a kind, and announced only one of them.
    rivals: dict[_OnHost, list[_OnHost]] = collections.defaultdict(list)
    for host, condition in untold:
        shared = condition._replace(pool="", nth="")
        if (host, condition._replace(gpu=_BEFORE_POOLS) if condition.pool else shared) in before:
            rivals[host, shared].append((host, condition))
    told = {(e.host or WHOLE_FLEET, e.message) for e in (journal.events() if rivals else ()) if e.kind == "problem"}
    for (host, shared), keys in rivals.items():
        same = [key for key in keys if (host, untold[key][:MAX_MESSAGE_CHARACTERS]) in told]
        # A message may have changed, or left the journal. Where another pool's may be the one that was told, tell.
        heirs = sum(h == host and c.subject == shared.subject for h, c in before)
        certain = (host != WHOLE_FLEET and heirs == 1) or all(h != host for h, _ in told)
        for key in same or (keys[-1:] if certain else []):
            del untold[key]
    return untold


def forget_unlisted(journal: Journal, listed: Collection[str]) -> None:
    gone = [(host, name) for host, name in journal.conditions() if host != WHOLE_FLEET and host not in listed]
    journal.change_conditions((), gone)
