"""Whether a rental may be released. Whatever is not known counts against it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from fleetctl.agent.uses import LONGEST_GAP_S
from fleetctl.inventory.pool import Pool
from fleetctl.inventory.rentals import why_unsuitable
from fleetctl.model import Host, Rental, Route, Snapshot, Usage
from fleetctl.plan.pools import Goal, plan
from fleetctl.text import duration, some

MISSES_IN_DOUBT = 3
"""A listing can be empty or partial, so an absence that nothing explains must be seen this often in a row."""


class Look(NamedTuple):
    """A host at one moment."""

    snapshot: Snapshot
    usage: Usage
    needs: tuple[str, ...] = ()
    """What only the controller knows to have a use for the host."""

    @property
    def uses(self) -> list[str]:
        return [*self.usage.uses, *self.needs]


class Verdict(NamedTuple):
    action: Literal["wait", "notify", "release"]
    reason: str


def needs_of_pools(pools: Sequence[Pool], host: Host, snapshot: Snapshot, goal: Goal) -> list[str]:
    """The pools that are short of their target here, or may have work, whatever the command has selected."""
    goal = replace(goal, rebalance=True, pools=(), models=(), only=None, tried=frozenset())
    moves = plan(pools, host, replace(snapshot, release_hold=None), goal).moves
    short = dict.fromkeys(move.pool for move in moves if move.action == "start" or move.shortfall)
    return [f"the pool {name} is short of its target" for name in short] + [
        f"the backlog of the pool {pool.name} is unknown"
        for pool in pools
        if pool.backlog and pool.runs_on(host) and goal.backlogs.get(pool.name) is None
    ]


def why_in_use(look: Look) -> str | None:
    return f"it is in use: {some(look.uses, 3)}" if look.uses else None


def why_policy_spares(host: Host, look: Look) -> str | None:
    """Why a policy only tells about an idle host."""
    assert host.idle
    if host.idle.action == "notify":
        return "its policy only notifies"
    if host.rental is None:
        return "no provider lists it"
    if unsuitable := why_unsuitable(host.idle, host.rental.provider):
        return "; ".join(unsuitable)
    if not look.usage.has_run:
        return "nothing of ours has run there"
    if look.snapshot.drained:
        return "it is drained"
    if any(worker.state == "stopped" for worker in look.snapshot.workers):
        return "someone has stopped a worker there"
    return None


def policy_verdict(host: Host, look: Look | None, doubt: str | None) -> Verdict:
    """`doubt` says why the fleet as a whole is not well known, such as that a listing has failed."""
    assert host.idle
    if look is None:
        return Verdict("wait", "it cannot be read")
    if in_use := why_in_use(look):
        return Verdict("wait", in_use)
    if look.snapshot.release_hold:
        return Verdict("wait", "it is being released")
    idle_s, after_s = look.usage.idle_s, host.idle.after_s
    if idle_s is None or idle_s < after_s:
        return Verdict("wait", f"it has been idle for {duration(idle_s or 0)} of {duration(after_s)}")
    if host.kept:
        return Verdict("wait", "it is idle, and `keep` protects it")
    if spared := why_policy_spares(host, look):
        return Verdict("notify", f"it has been idle for {duration(after_s)}, and stays because {spared}")
    if doubt:
        return Verdict("wait", f"it is idle, and stays because {doubt}")
    return Verdict("release", f"idle for {duration(idle_s)}")


def why_bill_goes_on(host: Host, look: Look, has_finished: bool) -> str | None:
    """What a person must hear about a host that waits, because it may wait for ever."""
    if host.kept or look.snapshot.release_hold:
        return None
    if look.uses:
        return f"its workers have all finished, but {why_in_use(look)}" if has_finished else None
    if (look.usage.gap_s or 0) > LONGEST_GAP_S:
        return f"it is unused, but `rebalance` must run at least every {duration(LONGEST_GAP_S)} to count it as idle"
    return None


def why_not_same(rental: Rental, listed: Sequence[Route], used: Sequence[Route], own_id: str | None) -> str | None:
    """Why the machine that was checked may not be the instance that would be released.

    `listed` are its addresses in a fresh listing, `used` those that reached it, and `own_id` the id that it gives.
    """
    if own_id is not None:
        return None if own_id == rental.instance else f"the machine says that it is {own_id}, not {rental.instance}"
    same = {(route.address, route.port or 22) for route in listed} & {(r.address, r.port or 22) for r in used}
    return None if same else f"the provider does not list {rental.instance} at the address that was used"


def shows_released(action: str, state: str | None, accepted: bool, misses: int) -> bool:
    """Whether a listing shows that an action has happened.

    `state` is the instance's, or None if it has been missing from the last `misses` listings by the same key.
    """
    if state is None:
        return misses >= (1 if accepted and action == "destroy" else MISSES_IN_DOUBT)
    return state == "gone" or (action != "destroy" and state == "stopped")
