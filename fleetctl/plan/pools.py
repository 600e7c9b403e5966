"""Plan the starts and stops that bring a host's pools to their targets."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.inventory.gpu_names import covers
from fleetctl.inventory.pool import Pool
from fleetctl.model import Host, ObservedWorker, Occupant, Snapshot
from fleetctl.plan import reasons
from fleetctl.plan.names import free_names, is_lettered, name_order
from fleetctl.plan.reasons import Reason, SimpleObstacle, SimpleReason
from fleetctl.plan.room import LOADING_S, Room
from fleetctl.plan.slots import Slot, slots_of
from fleetctl.report import Problem
from fleetctl.text import some


class Move(Struct, frozen=True, kw_only=True):
    """A planned step: start a worker, stop one, or hold (do nothing, and say why)."""

    action: Literal["start", "stop", "hold"]
    pool: str | None
    reason: Reason
    worker: str | None = None
    gpus: tuple[int, ...] = ()
    shortfall: Problem | None = None
    """The problem to report, if this is a hold that leaves the target unmet."""
    replaces: str | None = None
    """For a start, the name of the worker that the new one takes over from."""
    ordinal: int | None = None
    """For a start, the worker's number within its pool on this host."""
    intent: Literal["stop", "retire", "vacate"] | None = None
    """For a stop, what happens to the record: it is kept as stopped, deleted, or left for a replacement."""

    @classmethod
    def hold(cls, occupant: Occupant, reason: Reason, shortfall: Problem | None = None) -> "Move":
        return cls(
            action="hold",
            pool=occupant.pool,
            worker=occupant.name,
            gpus=occupant.gpus,
            reason=reason,
            shortfall=shortfall,
        )


class Tuning(Struct, frozen=True):
    """Counts for `tune` to try, in place of the pool's targets."""

    token: str
    counts: Mapping[tuple[int, ...], int]
    """By the GPUs of a slot. Other slots are left as they are."""
    left_alone: frozenset[str]
    """Workers that had ended before the trial. They keep their names, and do not count."""
    kept: frozenset[str] = frozenset()
    """Workers that ran before the trial. When a count leaves one out, it keeps its record, and so reads as lost.

    That way a person's `stop` reaches it, and it comes back under its own name.
    """


class Goal(Struct, frozen=True, kw_only=True):
    """What the command wants from the planner. The defaults describe `top-up`."""

    rebalance: bool = False
    rollout: bool = False
    """This is a `restart`, so each replacement must print its pool's `ready` line."""
    trial: bool = False
    """The rollout tests its revision, so a replacement that exits with status 0 before it has settled has failed."""
    may_stop: bool = True
    """False while a source of hosts cannot be listed, because a host's tags, and so its targets, may be incomplete."""
    pools: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    only: Callable[[str], bool] | None = None
    """If set, replace only the workers whose names it accepts, and start no others."""
    spared: Callable[[str], bool] | None = None
    """If set, the workers whose names it accepts are neither replaced nor stopped."""
    tried: frozenset[str] = frozenset()
    """Workers that this pass has already started or stopped. None is tried twice."""
    blocked: Mapping[str, Problem] = {}
    """Pools that cannot start anything now, and why."""
    revisions: Mapping[str, str] = {}
    earlier: frozenset[str] = frozenset()
    """Pools that run an earlier revision here, in place of the inventory's."""
    old_secrets: frozenset[str] = frozenset()
    """Workers that were launched before one of their secrets changed."""
    revived: frozenset[str] = frozenset()
    """The stopped workers that a rollout was asked for by name. It leaves every other stopped worker alone."""
    tuning: Tuning | None = None
    budgeted: frozenset[str] = frozenset()
    """Workers whose replacements a rollout has already found room for, all together."""
    backlogs: Mapping[str, float | None] = {}
    """By pool, the units of work that are left, or None if that is unknown."""
    resting: frozenset[str] = frozenset()
    """Finished workers that a backlog does not wake yet, because it has just done so."""

    def backlog_of(self, pool: str) -> float | None:
        """Only `rebalance` obeys a backlog. A trial of `tune` sets its own counts."""
        return self.backlogs.get(pool) if self.rebalance and not self.tuning else None

    def leaves_alone(self, worker: str) -> bool:
        return worker in self.tried or (self.spared is not None and self.spared(worker))


class Plan(Struct, frozen=True):
    moves: list[Move]
    slots: dict[str, list[Slot]]
    awaited: list[str]
    """Workers that are still stopping, and must be replaced once they have ended."""


def is_outdated(worker: Occupant, goal: Goal) -> bool:
    """Whether it was started from another revision of its pool than the wanted one, or with a secret's old value."""
    wanted = goal.revisions.get(worker.pool or "", worker.revision)
    return worker.revision is not None and (wanted != worker.revision or worker.name in goal.old_secrets)


def on_model(indices: Sequence[int], snapshot: Snapshot, models: Sequence[str]) -> bool:
    """Whether any of these GPUs is one of the models. With no models, everything matches."""
    gpus = [gpu for gpu in snapshot.gpus or () if gpu.index in indices and gpu.name]
    return not models or any(covers(model, gpu.name or "", gpu.total_mib) for gpu in gpus for model in models)


def _as_loaded(snapshot: Snapshot, names: frozenset[str]) -> Snapshot:
    """Treat these workers as having taken their memory.

    Where the driver cannot tell which process holds what, a new worker's `vram` is counted as still to be taken, on
    top of what the GPU has in use. A rollout that counted its own replacements twice like that would run out of room.
    """
    workers = (replace(w, age_s=LOADING_S) if w.name in names else w for w in snapshot.workers)
    return replace(snapshot, workers=tuple(workers)) if names else snapshot


def plan(pools: Sequence[Pool], host: Host, snapshot: Snapshot, goal: Goal) -> Plan:
    result = _plan(pools, host, snapshot, goal)
    # A rollout has found room for each replacement in its predecessor's place, and on no other GPU.
    places = {worker.name: worker.gpus for worker in snapshot.workers}
    moved = any(move.action == "start" and move.gpus != places.get(move.replaces or "") for move in result.moves)
    if moved and goal.rollout and goal.budgeted:
        return _plan(pools, host, snapshot, replace(goal, budgeted=frozenset()))
    return result


def _plan(pools: Sequence[Pool], host: Host, snapshot: Snapshot, goal: Goal) -> Plan:
    pools = [pool.on(host) for pool in pools]
    room = Room(_as_loaded(snapshot, goal.budgeted), {pool.name: pool.vram_mib for pool in pools})
    taken = {worker.name for worker in snapshot.workers}
    result = Plan([], {}, [])
    for pool in pools:
        if goal.pools and pool.name not in goal.pools:
            continue
        slots = slots_of(pool, host, snapshot, room)
        chosen = result.slots[pool.name] = [slot for slot in slots if on_model(slot.gpus, snapshot, goal.models)]
        planner = _PoolPlanner(pool, host, snapshot, goal, room, taken, result)
        # A lease keeps every other command out, and `tune` itself does nothing once its lease has lapsed.
        if snapshot.tuning != (goal.tuning.token if goal.tuning else None):
            planner.hold_for_tuning(chosen)
            continue
        if snapshot.release_hold is not None and goal.rollout:
            planner.hold_for_release(chosen)
            continue
        if goal.tuning:
            slots = chosen = _for_trial(slots, goal.tuning)
        elif pool.runs_on(host) and pool.per_gpu and not goal.models and not any(slot.gpus for slot in slots):
            planner.explain_no_gpus()
        planner.run(slots, chosen, start_blocker(pool, pools, snapshot, goal))
    return result


def _for_trial(slots: list[Slot], tuning: Tuning) -> list[Slot]:
    return [
        Slot(
            gpus=slot.gpus,
            model=slot.model,
            wanted=tuning.counts[slot.gpus],
            note=reasons.SimpleNote.TRIAL,
            workers=[worker for worker in slot.workers if worker.name not in tuning.left_alone],
        )
        for slot in slots
        if slot.gpus in tuning.counts and slot.wanted is not None
    ]


def start_blocker(pool: Pool, pools: Sequence[Pool], snapshot: Snapshot, goal: Goal) -> Problem | None:
    """Return the problem that keeps this pool from starting anything on the host, if there is one."""
    if pool.name in snapshot.uncounted:
        return snapshot.uncounted[pool.name]
    named = {other.name for other in pools}
    for worker in snapshot.workers:
        if worker.adoption and pool.name in worker.adoption.fits:
            message = f"a running process fits the pools {some(worker.adoption.fits)}, so neither can be counted"
            return Problem("ambiguous", message, fix="give each pool an `adopt:` pattern that tells them apart")
        if worker.present and worker.pool not in named and worker.recipe == pool.recipe:
            message = f"the pool {worker.pool}, which the inventory does not name, runs the same command as {pool.name}"
            fix = f"call the pool {worker.pool} again, or end its workers with `fleetctl stop --pool {worker.pool}`"
            return Problem("renamed_pool", message, fix=fix)
    if pool.name in snapshot.no_workdir and not pool.needs_preparing and pool.name not in goal.earlier:
        return Problem("no_workdir", f"the folder {pool.workdir} does not exist", fix="create it, or correct `workdir`")
    return goal.blocked.get(pool.name)


class _PoolPlanner:
    """Plans one pool on one host, and appends its moves to `result`."""

    def __init__(
        self, pool: Pool, host: Host, snapshot: Snapshot, goal: Goal, room: Room, taken: set[str], result: Plan
    ) -> None:
        self.pool = pool
        self.host = host
        self.snapshot = snapshot
        self.goal = goal
        self.room = room
        self.taken = taken
        self.result = result
        self.workers = [worker for worker in snapshot.workers if worker.pool == pool.name]
        self.present = sum(worker.present for worker in self.workers)
        self.kept = goal.tuning.kept if goal.tuning else frozenset()
        self.backlog = goal.backlog_of(pool.name)
        self.handled: set[str] = set()
        self.ordinals = {worker.ordinal for worker in self.workers}
        # An adopted worker has no recorded ordinal. Reserve a low one, since it probably uses one of the first ports.
        for worker in self.workers:
            if worker.adopted and worker.present:
                self._next_ordinal()

    def run(self, slots: list[Slot], chosen: list[Slot], blocker: Problem | None) -> None:
        # If a slot has more ended workers than it needs, their names are reused in other slots.
        spares = [worker for slot in slots for worker in self._ended_replaceable(slot)[self._missing(slot) :]]
        for slot in chosen:
            if slot.report_note and slot.note and self.goal.only is None:
                self._add("hold", slot, slot.note)
            if slot.wanted is not None:
                self._fill(slot, spares, blocker)
        for slot in chosen:
            if self.goal.rebalance:
                self._trim(slot)
            elif not self.goal.rollout:
                self._explain_passed_over(slot)

    def _explain_passed_over(self, slot: Slot) -> None:
        """Add a hold for each worker that a person would expect `top-up` to replace, but that is beyond the target."""
        if slot.wanted is None or slot.present < slot.wanted:
            return
        for worker in slot.workers:
            expected = worker.state == "backoff" or self.goal.only is not None
            if expected and self._replaceable(worker) and worker.name not in self.handled:
                self._add("hold", slot, reasons.LeftForRebalance(slot.wanted), worker)

    def hold_for_tuning(self, slots: list[Slot]) -> None:
        """A rollout has failed if it cannot replace its workers. Other commands only leave the counts to `tune`."""
        problem = Problem("tuning", str(SimpleObstacle.TUNING), fix="run this again when `tune` has finished")
        for slot in slots:
            self._add("hold", slot, SimpleObstacle.TUNING, shortfall=problem if self.goal.rollout else None)

    def hold_for_release(self, slots: list[Slot]) -> None:
        """A rollout stops nothing that it could not replace."""
        problem = Problem("releasing", str(SimpleObstacle.RELEASING), fix="run this again if the host stays")
        for slot in slots:
            self._add("hold", slot, SimpleObstacle.RELEASING, shortfall=problem)

    def explain_no_gpus(self) -> None:
        if self.snapshot.gpus is not None:
            reason = SimpleReason.NO_LISTED_GPU if self.snapshot.gpus else SimpleReason.NO_GPU
            fix = "check nvidia-smi there, or leave the host out of the pool with `hosts:`"
            self._add("hold", Slot(wanted=0), reason, shortfall=Problem("no_gpu", str(reason), fix=fix))

    def _replaceable(self, worker: ObservedWorker) -> bool:
        """Whether a new worker may take over from this one.

        top-up replaces any worker that is not running. rebalance replaces lost or outdated ones, and finished ones
        while there is a backlog, but never one that a person stopped. A rollout replaces a stopped one only if it was
        named, and was stopped already then.
        """
        if worker.running or worker.state == "stopping" or self.goal.leaves_alone(worker.name):
            return False
        if self.goal.only and not self.goal.only(worker.name):
            return False
        if self.goal.rollout and worker.state == "stopped":
            return worker.name in self.goal.revived
        if not self.goal.rebalance or worker.state == "lost":
            return True
        if worker.state == "finished" and self.backlog and worker.name not in self.goal.resting:
            return True
        return worker.state != "stopped" and is_outdated(worker, self.goal)

    def _ended_replaceable(self, slot: Slot) -> list[ObservedWorker]:
        """The slot's workers that have ended completely and may be replaced."""
        ended = (w for w in slot.workers if not w.present and not w.leftovers and self._replaceable(w))
        return sorted(ended, key=lambda worker: name_order(worker.name))

    def _missing(self, slot: Slot) -> int:
        """How many workers the slot needs to start, counting replacements for those that have ended."""
        return max(0, (slot.wanted or 0) - len(slot.workers) + len(self._ended_replaceable(slot)))

    def _fill(self, slot: Slot, spares: list[ObservedWorker], blocker: Problem | None) -> None:
        running = sum(worker.running for worker in slot.workers)
        status = reasons.BelowTarget(running, slot.wanted, None if slot.report_note else slot.note)
        in_backoff = [worker for worker in slot.workers if worker.state == "backoff" and self._replaceable(worker)]
        in_backoff = in_backoff[: max(0, (slot.wanted or 0) - slot.present + len(in_backoff))]
        ended = [*self._ended_replaceable(slot), *spares]
        missing = self._missing(slot) if self.goal.only is None else min(self._missing(slot), len(ended))
        if self.snapshot.drained or self.snapshot.release_hold is not None:
            closed = SimpleObstacle.HOST_DRAINED if self.snapshot.drained else SimpleObstacle.RELEASING
            if missing or in_backoff:
                self._add("hold", slot, reasons.Held(status, closed))
            return
        self._handle_not_running(slot, in_backoff)
        if self.backlog == 0:
            if missing or in_backoff:
                self._add("hold", slot, reasons.Held(status, SimpleReason.NO_BACKLOG))
            return
        if blocker and (missing or in_backoff):
            self._add("hold", slot, reasons.Held(status, reasons.PoolBlocked(blocker)), shortfall=blocker)
            return
        for worker in in_backoff:
            self._start(slot, worker, status)
        for number in range(missing):
            # The slots' targets respect max_per_host, but another slot may have more workers than its target.
            if self.present >= self.pool.max_per_host:
                self._add("hold", slot, reasons.Held(status, reasons.AtMaxPerHost(self.pool.max_per_host)))
                return
            checks = (self.room.obstacle(index, self.pool.vram_mib, self.pool.free_below_mib) for index in slot.gpus)
            if obstacle := next(filter(None, checks), None):
                self._hold_for_room(slot, status, reasons.CannotStart(missing - number, obstacle))
                return
            for index in slot.gpus:
                self.room.take(index, self.pool.vram_mib)
            self.present += 1
            previous = ended.pop(0) if ended else None
            if previous in spares:
                spares.remove(previous)
            self._start(slot, previous, status)

    def _hold_for_room(self, slot: Slot, status: reasons.BelowTarget, cause: reasons.CannotStart) -> None:
        reason = reasons.Held(status, cause)
        if isinstance(cause.obstacle, reasons.AboveFreeBelow | reasons.TakenBy):
            # The pool asked to leave GPUs that others use alone, or a person holds this one, so it is not a shortfall.
            slot.wanted, slot.may_trim = slot.present, False
            self._add("hold", slot, reason)
            return
        message = f"the pool {self.pool.name} is short of its target: its GPUs have no room for more workers"
        fix = "see what holds them with `fleetctl gpus`, or lower `per_gpu` or `vram`"
        self._add("hold", slot, reason, shortfall=Problem("no_room", message, fix=fix))

    def _handle_not_running(self, slot: Slot, replaced: list[ObservedWorker]) -> None:
        """Stop or report the workers that count toward the target but are not running."""
        for worker in slot.workers:
            if self.goal.leaves_alone(worker.name) or (self.goal.only and not self.goal.only(worker.name)):
                continue
            if worker.leftovers:
                reason = SimpleReason.HAS_LEFTOVERS
                self._add("stop", slot, reason, worker, intent="stop" if worker.state == "stopped" else "vacate")
            elif worker.state == "stopping" and sum(other.running for other in slot.workers) < (slot.wanted or 0):
                self.result.awaited.append(worker.name)
                problem = Problem("stopping", "a worker is still stopping", fix="try again soon", worker=worker.name)
                self._add("hold", slot, SimpleReason.STILL_STOPPING, worker, shortfall=problem)
            elif worker.state in ("backoff", "failed") and worker not in replaced and not self._replaceable(worker):
                self._hold_crashing(slot, worker)
            elif worker.state == "finished" and self.backlog and not self._replaceable(worker):
                self._add("hold", slot, SimpleReason.RESTING, worker)

    def _hold_crashing(self, slot: Slot, worker: ObservedWorker) -> None:
        if len(slot.workers) > (slot.wanted or 0) and worker in self._surplus(slot):
            return
        what = "keeps exiting" if worker.state == "backoff" else "has failed, and is out of restarts"
        problem = Problem(
            "crash_loop",
            f"a worker of the pool {self.pool.name} {what} (status {worker.exit_code})",
            fix=f"read `fleetctl logs {worker.name}`; `fleetctl top-up` tries again at once",
            worker=worker.name,
        )
        reason = SimpleReason.KEEPS_EXITING if worker.state == "backoff" else SimpleReason.OUT_OF_RESTARTS
        self._add("hold", slot, reason, worker, shortfall=problem)

    def _start(self, slot: Slot, previous: ObservedWorker | None, status: reasons.BelowTarget) -> None:
        if previous and (not previous.adopted or is_lettered(previous.name, self.host.name)):
            name = previous.name
        else:
            name = next(free_names(self.host.name, self.taken))
        self.taken.add(name)
        reason: Reason = status
        if previous:
            self.handled.add(previous.name)
            reason = reasons.Restarts(status) if self.goal.rollout else reasons.Replaces(status, previous.state)
        self.result.moves.append(
            Move(
                action="start",
                pool=self.pool.name,
                worker=name,
                gpus=slot.gpus,
                reason=reason,
                replaces=previous.name if previous else None,
                ordinal=previous.ordinal if previous and previous.ordinal is not None else self._next_ordinal(),
            )
        )

    def _next_ordinal(self) -> int:
        ordinal = next(number for number in itertools.count() if number not in self.ordinals)
        self.ordinals.add(ordinal)
        return ordinal

    def _surplus(self, slot: Slot) -> list[ObservedWorker]:
        """Choose the surplus workers to stop: ended ones first, then crashing ones, then the newest."""
        if slot.wanted is None or not slot.may_trim:
            return []
        ended = self._ended_replaceable(slot)
        staying = [worker for worker in slot.workers if worker.state != "stopping" and worker not in ended]
        ours = [worker for worker in staying if not (worker.adopted and worker.present)]
        ours.sort(
            key=lambda worker: (worker.running, worker.present, worker.name in self.kept, -(worker.launched_at or 0))
        )
        return ours[: max(0, len(staying) - slot.wanted)]

    def _trim(self, slot: Slot) -> None:
        status = reasons.AboveTarget(slot.present, slot.wanted, slot.note)
        # An ended worker beyond the target will never be replaced, so it is retired too.
        for worker in [
            *self._surplus(slot),
            *(self._ended_replaceable(slot)[self._missing(slot) :] if slot.may_trim else ()),
        ]:
            if worker.name in self.handled or self.goal.leaves_alone(worker.name) or slot.wanted is None:
                continue
            if worker.name in self.kept:
                if worker.present:
                    self._add("stop", slot, status, worker, intent="vacate")
            elif self.goal.may_stop:
                reason = status if worker.present else reasons.EndedBeyondTarget(worker.state)
                self._add("stop", slot, reason, worker, intent="retire")
            else:
                self._add("hold", slot, reasons.Held(status, SimpleReason.LISTING_MISSING), worker)
        adopted = sum(worker.adopted and worker.present for worker in slot.workers)
        if slot.may_trim and slot.wanted is not None and adopted > slot.wanted:
            self._add("hold", slot, reasons.Held(status, SimpleReason.ADOPTED_SURPLUS))

    def _add(
        self,
        action: Literal["stop", "hold"],
        slot: Slot,
        reason: Reason,
        worker: ObservedWorker | None = None,
        shortfall: Problem | None = None,
        intent: Literal["stop", "retire", "vacate"] | None = None,
    ) -> None:
        name, gpus = (worker.name, worker.gpus) if worker else (None, slot.gpus)
        self.handled.update([name] if name and action == "stop" else [])
        self.result.moves.append(
            Move(
                action=action,
                pool=self.pool.name,
                worker=name,
                gpus=gpus,
                reason=reason,
                shortfall=None if self.backlog == 0 else shortfall,
                intent=intent,
            )
        )
