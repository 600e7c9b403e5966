"""What a pass leaves in the journal: its steps, and each condition once, when it begins."""

import contextlib
import time

from fleetctl import journal
from fleetctl.agent.keeper import GOOD_RUN_S
from fleetctl.errors import FleetError
from fleetctl.fleet import notifying
from fleetctl.fleet.engine import Pass, Visit
from fleetctl.journal import Event
from fleetctl.model import ObservedWorker
from fleetctl.report import Problem
from fleetctl.text import count

CRASHES_IN_A_LOOP = 3
_PASSING = ("busy", "stopping", "setup_running", "no_match", "crash_loop", "start_failed", "gpu_fault")
"""Problems that go by themselves, or that are conditions under another name."""
Conditions = dict[str, str | None]
"""By name, each with its message. None neither begins a condition nor ends it."""


def _unsettled(worker: ObservedWorker) -> bool:
    return worker.failures > 0 and (worker.state == "backoff" or (worker.running and (worker.age_s or 0) < GOOD_RUN_S))


def _conditions_of(visit: Visit) -> Conditions:
    host, snapshot = visit.host, visit.snapshot
    if snapshot is None:
        how = "unreachable" if visit.state == "unreachable" else "unusable"
        return {"unreachable": f"{host.name} is {how}: {visit.reason}"}
    found: Conditions = {
        f"problem {problem.code}": f"{host.name}: {problem.message}"
        for problem in visit.problems
        if problem.code not in _PASSING
    }
    for card in snapshot.gpus or ():
        if card.fault and (host.gpus is None or card.index in host.gpus):
            found[f"sick_card {card.index}"] = f"{host.name}: GPU {card.index} is faulty: {card.fault}"
    failed = {problem.worker: problem for problem in visit.problems if problem.code == "start_failed"}
    for worker in snapshot.workers:
        name = f"crash_loop {worker.pool}"
        if (
            worker.name in failed
            or worker.state == "failed"
            or (_unsettled(worker) and worker.failures >= CRASHES_IN_A_LOOP)
        ):
            status = "" if worker.exit_code is None else f" with status {worker.exit_code}"
            said = f": {failed[worker.name].log[-1]}" if worker.name in failed and failed[worker.name].log else ""
            found[name] = found.get(name) or f"{worker.name} of the pool {worker.pool} keeps exiting{status}{said}"
        elif _unsettled(worker):
            found.setdefault(name, None)
    states = {worker.state for worker in snapshot.workers}
    if "finished" in states and states <= {"finished", "stopped"} and not any(task.present for task in snapshot.tasks):
        cost = f", and it costs ${host.usd_per_hour:.2f} an hour" if host.usd_per_hour else ""
        found["idle"] = f"{host.name} is idle: its workers have all finished{cost}"
    return found


def _follow(book: journal.Journal, seen: dict[str, Conditions], now: float, kinds: tuple[str, ...]) -> list[Event]:
    """Note the conditions that have begun and ended on these hosts, among those whose names begin with `kinds`."""
    before = {(host, name) for host, name in book.conditions() if host in seen and name.startswith(kinds)}
    begun = {
        (host, name): text
        for host, found in seen.items()
        for name, text in found.items()
        if text and name.startswith(kinds) and (host, name) not in before
    }
    # Of a host that we could not see, only that is known.
    ended = sorted((host, name) for host, name in before if not seen[host].keys() & {name, "unreachable"})
    book.change_conditions(begun, ended)
    events = [Event(now, "back", host, None, f"{host} is back") for host, name in ended if name == "unreachable"]
    return events + [Event(now, name.split()[0], host or None, None, text) for (host, name), text in begun.items()]


def _changes(run: Pass, book: journal.Journal, now: float) -> list[Event]:
    lasting = [problem for problem in run.problems if problem.code not in _PASSING]
    seen: dict[str, Conditions] = {"": {f"problem {p.code} {p.message.partition(':')[0]}": p.message for p in lasting}}
    for visit in run.visits:
        if visit.state in ("up", "unreachable", "error"):
            seen[visit.host.name] = _conditions_of(visit)
    if not run.listing.problems:
        listed = {"", *(host.name for host in run.listing.hosts)}
        book.change_conditions((), [(host, name) for host, name in book.conditions() if host not in listed])
    return _follow(book, seen, now, kinds=("",))


def outcome(run: Pass) -> tuple[bool, str]:
    problems = [*run.problems, *(problem for visit in run.visits for problem in visit.problems)]
    steps = [step for visit in run.visits for step in visit.steps if step.ok]
    done = [
        f"{sum(step.action == action for step in steps)} {past}"
        for action, past in (("start", "started"), ("stop", "stopped"))
    ]
    parts = [f"{count(sum(visit.state == 'up' for visit in run.visits), 'host')} up", *done]
    parts += [f"{count(len(problems), 'problem')}, such as: {problems[0].message}"] if problems else []
    return not problems, ", ".join(parts)


async def record(run: Pass, watching: bool = False) -> None:
    """With `watching`, conditions are followed and notified too. A failure here is reported, and undoes nothing."""
    if run.dry_run:
        return
    now = time.time()
    steps = [
        Event(now, step.action if step.ok else f"{step.action}_failed", visit.host.name, step.worker, step.reason)
        for visit in run.visits
        for step in visit.steps
        if step.action != "hold"
    ]
    if not steps and not watching:
        return
    try:
        with journal.opened(run.inventory.path) as book:
            changes = _changes(run, book, now) if watching else []
            book.add(steps + changes)
            if watching:
                book.post(changes if run.inventory.notify else [])
                book.note_pass(now, *outcome(run))
        if watching and (problem := await notifying.deliver(run.inventory, run.secrets)):
            run.problems.append(problem)
            with journal.opened(run.inventory.path) as book:
                book.note_pass(now, *outcome(run))
    except FleetError as error:
        run.problems.append(Problem(error.code, error.message, fix=error.fix))


def note_health(run: Pass, visit: Visit) -> None:
    """For a job, which sees only whether a host answers and whether its cards are well."""
    with contextlib.suppress(FleetError), journal.opened(run.inventory.path) as book:
        events = _follow(book, {visit.host.name: _conditions_of(visit)}, time.time(), ("unreachable", "sick_card"))
        book.add(events)
        book.post(events if run.inventory.notify else [])


async def deliver_quietly(run: Pass) -> None:
    """What fails now is tried again, and reported, when the job ends."""
    with contextlib.suppress(FleetError):
        await notifying.deliver(run.inventory, run.secrets)


async def job_ended(run: Pass, state: str, message: str) -> None:
    events = [Event(time.time(), f"job_{state}", None, None, message)]
    try:
        with journal.opened(run.inventory.path) as book:
            book.add(events)
            book.post(events if run.inventory.notify else [])
        run.problems += filter(None, [await notifying.deliver(run.inventory, run.secrets)])
    except FleetError as error:
        run.problems.append(error.problem())
