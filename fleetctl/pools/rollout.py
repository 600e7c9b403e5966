"""Replacing workers: one first, then batches, halting at the first failure.

An old worker is stopped with the intent `vacate`. If the controller dies before the replacement starts, the worker
reads as lost, and the next `rebalance` replaces it.
"""

import asyncio
import collections
import functools
import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from fleetctl.model import ObservedWorker
from fleetctl.plan import reasons
from fleetctl.plan.names import name_order
from fleetctl.plan.pools import Move, is_outdated
from fleetctl.plan.stops import plan_restart, protected
from fleetctl.pools.apply import apply_moves, report_moves
from fleetctl.pools.reconcile import missing_secrets, prepare_pool, reconcile
from fleetctl.remote.client import AgentClient
from fleetctl.remote.prepare import WHOLE_SETUP_S
from fleetctl.report import Problem
from fleetctl.session import fanout
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.text import count

Batch = list[tuple[Visit, ObservedWorker]]


def _workers_to_replace(session: Session, visit: Visit, outdated: bool, adopted: bool) -> list[ObservedWorker]:
    snapshot, named = visit.snapshot, session.selection.selectors
    if snapshot is None:
        return []
    chosen = []
    for worker in session.selection.workers(visit.host, snapshot):
        if outdated and not is_outdated(worker, session.pool_files.revisions) and not (adopted and worker.adopted):
            continue
        hold = protected(worker, named, adopted)
        if worker.pool not in session.pools:
            hold = Move.hold(worker, reasons.UNKNOWN_POOL)
        elif worker.state == "stopped" and worker.name not in named:
            hold = Move.hold(worker, reasons.STOPPED_BY_HAND)
        if hold:
            report_moves(session, visit, [hold])
        else:
            chosen.append(worker)
    # A worker that is broken already is the cheapest one to try the new revision on.
    return sorted(chosen, key=lambda w: (w.state not in ("backoff", "failed", "lost"), name_order(w.name)))


def _batches(queues: list[Batch], size: int | None) -> Iterator[Batch]:
    """One worker first. Then one from each host's queue at a time, or `size` in all."""
    rounds = [[entry for entry in row if entry] for row in itertools.zip_longest(*queues)]
    if not rounds:
        return
    first = min(rounds[0], key=lambda entry: entry[1].running or entry[1].state == "finished")
    rounds[0].remove(first)
    yield [first]
    rest = [entry for row in rounds for entry in row]
    yield from (rest[start : start + size] for start in range(0, len(rest), size)) if size else filter(None, rounds)


async def _replace(
    session: Session, workers: list[ObservedWorker], adopted: bool, visit: Visit, agent: AgentClient
) -> None:
    names = {worker.name for worker in workers}
    pools = [session.pools[name] for name in {worker.pool for worker in workers} if name]
    goal = replace(session.goal(visit.host), only=names.__contains__, rollout=True)
    # Whatever could keep a replacement from starting is found out before anything is stopped.
    blocked = await missing_secrets(session, pools)
    drained = (await agent.observe()).drained
    for pool in pools:
        wanted = pool.needs_preparing and pool.name not in {*blocked, *goal.blocked} and not drained
        if wanted and (problem := await prepare_pool(session, visit, agent, pool, WHOLE_SETUP_S)):
            blocked[pool.name] = problem
    goal = replace(goal, blocked={**goal.blocked, **blocked})
    async with agent.lock(not session.dry_run) as lock:
        # A worker that had ended when it was chosen may be a running, adopted worker by now.
        for worker in lock.snapshot.workers:
            if worker.name in names and (hold := protected(worker, session.selection.selectors, adopted)):
                names.remove(worker.name)
                report_moves(session, visit, [hold])
        stops, starts, holds = plan_restart(session.inventory.pools, visit.host, lock.snapshot, goal, names)
        if session.dry_run:
            report_moves(session, visit, [*stops, *starts, *holds])
            return
        await apply_moves(session, visit, lock, stops)
    report_moves(session, visit, holds)
    if starts:
        replaced = {move.replaces for move in starts}
        await reconcile(session, visit, agent, replace(goal, only=replaced.__contains__))


async def roll_out(session: Session, outdated: bool, adopted: bool, batch_size: int | None) -> None:
    await fanout.on_each_host(session, fanout.observe)
    if session.selection.mismatch():
        return
    queues = [[(v, worker) for worker in _workers_to_replace(session, v, outdated, adopted)] for v in session.visits]
    batches = list(_batches([queue for queue in queues if queue], batch_size))
    total, done = sum(map(len, batches)), 0
    for batch in batches:
        session.controller.on_progress(done, total)
        by_host = collections.defaultdict[Visit, list[ObservedWorker]](list)
        for visit, worker in batch:
            by_host[visit].append(worker)
        problems_before = sum(len(visit.problems) for visit in by_host)
        work = {visit: functools.partial(_replace, session, workers, adopted) for visit, workers in by_host.items()}
        await asyncio.gather(*(fanout.on_host(session, visit, work[visit]) for visit in work))
        done += len(batch)
        if sum(len(visit.problems) for visit in by_host) > problems_before and done < total:
            message = f"the restart halted at its first failure, and left {count(total - done, 'worker')} as they were"
            fix = "mend the failure, then run `fleetctl restart --outdated`"
            session.problems.append(Problem("halted", message, fix=fix))
            return
