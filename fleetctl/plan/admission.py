"""Which of the queued jobs the background scheduler has in memory.

Jobs with equal needs cannot overtake one another, so only the first few of each kind matter. That keeps the cost of a
free GPU the same, however long the queue is.
"""

import collections
from collections.abc import Iterable

from fleetctl.inventory.job import Needs

MAX_WAITING = 256
"""Of all kinds together. A job further back waits, even if it could use a GPU that none of these can."""


def admit(waiting: Iterable[tuple[str, Needs]], host_count: int) -> tuple[set[str], set[str]]:
    """From the jobs with waiting tasks, in order: those to take up, and those so far back that they can be put away."""
    # If more GPUs come free at once than the window has tasks, a later job of another kind gets the rest.
    window, seen = min(32, 1 + 8 * max(1, host_count)), collections.Counter[Needs]()
    front, far_back = set[str](), set[str]()
    for owner, needs in waiting:
        seen[needs] += 1
        if seen[needs] <= window and len(front) < MAX_WAITING:
            front.add(owner)
        elif not window < seen[needs] <= 2 * window:
            far_back.add(owner)
    return front, far_back
