"""Writing a pass into the journal, and sending the notifications that follow from it.

A failure here is reported as a problem of the pass. It undoes nothing that was done on the hosts.
"""

import contextlib
from collections.abc import Iterator

from fleetctl.errors import FleetError
from fleetctl.events import bookkeeping, conditions, crashes, digest, heartbeat, notifications, rentals
from fleetctl.report import Problem
from fleetctl.session.session import Session
from fleetctl.store import history
from fleetctl.store.history import Event, Journal
from fleetctl.store.sqlite import BRIEF_WAIT_S
from fleetctl.text import count


@contextlib.contextmanager
def _reporting_errors(session: Session) -> Iterator[None]:
    try:
        yield
    except FleetError as error:
        message = f"the work on the hosts is done, and only its record is missing: {error.message}"
        session.problems.append(Problem(error.code, message, fix=error.fix))


def _step_events(session: Session, now: float) -> list[Event]:
    return [
        Event(now, step.action if step.ok else f"{step.action}_failed", visit.host.name, step.worker, step.reason)
        for visit in session.visits
        for step in visit.steps
        if step.action != "hold" and step.ok is not None
    ]


def _release_news(session: Session, steps: list[Event]) -> list[Event]:
    """On a host that was read, a failed release is announced as a condition."""
    unread = {visit.host.name for visit in session.visits if visit.snapshot is None}
    news = [e for e in steps if e.kind == "release" or (e.kind == "release_failed" and e.host in unread)]
    return [Event(e.at, e.kind, e.host, None, f"{e.host}: {e.message}") for e in news]


def _announce(session: Session, journal: Journal, events: list[Event]) -> None:
    journal.add(events)
    journal.post(events if session.inventory.notify else [])


def _account(session: Session, journal: Journal) -> None:
    """Enter the pass into the ledger, and tell of crashes, of rentals that came or went, and of the digest."""
    now = session.clock.time()  # It is read under the journal's lock, so that passes enter their times in order.
    inventory, selectors = session.inventory, session.selection.selectors
    _announce(session, journal, rentals.changes(journal, inventory, session.listing, selectors, session.began_at, now))
    found = bookkeeping.enter(journal.ledger, session.visits, now)
    events, news = crashes.announce(journal, found, now)
    journal.add(events)
    journal.post(news if inventory.notify else [])
    _announce(session, journal, digest.due(journal, inventory.notify.digest_s if inventory.notify else None, now))


def _outcome(session: Session) -> tuple[bool, str]:
    """Whether the pass went well, and one line about it for `cron show`."""
    problems = [*session.problems, *(problem for visit in session.visits for problem in session.problems_of(visit))]
    actions = [step.action for visit in session.visits for step in visit.steps if step.ok]
    up = count(sum(visit.state == "up" for visit in session.visits), "host")
    text = f"{up} up, {actions.count('start')} started, {actions.count('stop')} stopped"
    if problems:
        text += f", {count(len(problems), 'problem')}, such as: {problems[0].message}"
    return not problems, text


def record_steps(session: Session) -> None:
    if not session.dry_run and (events := _step_events(session, session.clock.time())):
        with _reporting_errors(session), history.opened(session.inventory.path, history.PASS_WAIT_S) as journal:
            journal.add(events)


async def record_rebalance(session: Session) -> None:
    """Record the steps, follow the conditions, and notify about those that have begun."""
    if session.dry_run:
        return
    now, by_host = session.clock.time(), {conditions.WHOLE_FLEET: conditions.fleet_conditions(session)}
    for visit in session.visits:
        if visit.state in ("up", "unreachable", "error"):
            by_host[visit.host.name] = conditions.host_conditions(visit, session.problems_of(visit))
    with _reporting_errors(session):
        with history.opened(session.inventory.path, history.PASS_WAIT_S) as journal:
            journal.add(steps := _step_events(session, now))
            journal.post(_release_news(session, steps) if session.inventory.notify else [])
            if not session.listing.problems:
                conditions.forget_unlisted(journal, {host.name for host in session.listing.hosts})
            conditions.assign_to_pools(journal, session, by_host)
            _announce(session, journal, conditions.update(journal, by_host, now, looked=conditions.looked_for(session)))
            _account(session, journal)
            journal.note_pass(now, *_outcome(session))
        if problem := await notifications.deliver(session.inventory, session.secrets):
            session.problems.append(problem)
            with history.opened(session.inventory.path, history.PASS_WAIT_S) as journal:
                journal.note_pass(now, *_outcome(session))
    # The heartbeat says that the controller is alive, so it does not depend on the journal or on how the pass went.
    if problem := await heartbeat.beat(session.inventory, session.secrets):
        session.problems.append(problem)
        with contextlib.suppress(FleetError), history.opened(session.inventory.path, BRIEF_WAIT_S) as journal:
            journal.note_pass(now, *_outcome(session))
