"""Spacing out the starts of workers that keep finishing while their pool has a backlog.

The last units of a backlog are often in other workers' hands, so a woken worker finds nothing and finishes at once.
"""

from collections.abc import Iterable

from fleetctl.plan.pools import Goal, Move
from fleetctl.plan.reasons import Replaces
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit

REST_S = 60.0


def resting(session: Session, visit: Visit) -> frozenset[str]:
    """The host's workers that this controller has woken too recently to do so again."""
    woken_at = session.controller.woken_at.get(visit.host.name, {})
    return frozenset(name for name, then in woken_at.items() if session.clock.monotonic() - then < REST_S)


def note_woken(session: Session, visit: Visit, moves: Iterable[Move], goal: Goal) -> None:
    for move in moves:
        follows_finished = isinstance(move.reason, Replaces) and move.reason.state == "finished"
        if move.worker and move.pool and follows_finished and goal.backlog_of(move.pool):
            session.controller.woken_at.setdefault(visit.host.name, {})[move.worker] = session.clock.monotonic()
