"""`restart`: one worker first, then batches, halting at the first failure.

A worker is vacated, not stopped: if the controller dies before its replacement starts, it reads as lost, and the next
`rebalance` replaces it.
"""

import asyncio
import collections
import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from fleetctl.fleet import changes
from fleetctl.fleet.engine import Pass, Visit
from fleetctl.fleet.orders import SETUP_TIMEOUT_S
from fleetctl.fleet.preparing import prepare
from fleetctl.model import ObservedWorker
from fleetctl.plan import reasons
from fleetctl.plan.names import name_order
from fleetctl.plan.pools import Move, is_outdated
from fleetctl.plan.stops import plan_restart, protected
from fleetctl.report import Problem
from fleetctl.text import count
from fleetctl.transport.channel import Channel

Batch = list[tuple[Visit, ObservedWorker]]


def _chosen(run: Pass, visit: Visit, outdated: bool, adopted: bool) -> list[ObservedWorker]:
    snapshot, named = visit.snapshot, run.selection.selectors
    if snapshot is None:
        return []
    chosen = []
    for worker in run.selection.workers(visit.host, snapshot):
        if outdated and not is_outdated(worker, run.revisions) and not (adopted and worker.adopted):
            continue
        hold = protected(worker, named, adopted)
        if worker.pool not in run.pools:
            hold = Move.hold(worker, reasons.UNKNOWN_POOL)
        elif worker.state == "stopped" and worker.name not in named:
            hold = Move.hold(worker, reasons.STOPPED_BY_HAND)
        if hold:
            changes.note(run, visit, [hold])
        else:
            chosen.append(worker)
    # One that is broken already is the cheapest to try the new version on.
    return sorted(chosen, key=lambda w: (w.state not in ("backoff", "failed", "lost"), name_order(w.name)))


def _batches(queues: list[Batch], size: int | None) -> Iterator[Batch]:
    rounds = [[entry for entry in row if entry] for row in itertools.zip_longest(*queues)]
    if not rounds:
        return
    first = min(rounds[0], key=lambda entry: entry[1].running or entry[1].state == "finished")
    rounds[0].remove(first)
    yield [first]
    rest = [entry for row in rounds for entry in row]
    yield from (rest[start : start + size] for start in range(0, len(rest), size)) if size else filter(None, rounds)


async def _replace(run: Pass, visit: Visit, agent: Channel, workers: list[ObservedWorker], adopted: bool) -> None:
    names = {worker.name for worker in workers}
    pools = [run.pools[name] for name in {worker.pool for worker in workers} if name]
    goal = replace(run.goal(visit.host), only=names.__contains__, rollout=True)
    # Whatever could keep the replacement from starting is found out before anything is stopped.
    blocked = await changes.missing_secrets(run, pools)
    snapshot = await run.observe(visit, agent)
    for pool in pools:
        wanted = pool.needs_preparing and pool.name not in {*blocked, *goal.blocked} and not snapshot.drained
        if wanted and (problem := await prepare(run, visit, agent, pool, SETUP_TIMEOUT_S + 60)):
            blocked[pool.name] = problem
    goal = replace(goal, blocked={**goal.blocked, **blocked})
    snapshot = await run.observe(visit, agent, lock=not run.dry_run)
    # What had ended when it was chosen may be a running, adopted worker by now.
    for worker in snapshot.workers:
        if worker.name in names and (hold := protected(worker, run.selection.selectors, adopted)):
            names.remove(worker.name)
            changes.note(run, visit, [hold])
    stops, starts, holds = plan_restart(run.inventory.pools, visit.host, snapshot, goal, names)
    if run.dry_run:
        changes.note(run, visit, [*stops, *starts, *holds])
        return
    await changes.apply(run, visit, agent, stops)
    changes.note(run, visit, holds)
    if starts:
        replaced = {move.replaces for move in starts}
        await changes.fill(run, visit, agent, replace(goal, only=replaced.__contains__))


async def restart(run: Pass, outdated: bool, adopted: bool, size: int | None) -> None:
    await run.each(run.look)
    if run.selection.mismatch():
        return
    queues = [[(visit, worker) for worker in _chosen(run, visit, outdated, adopted)] for visit in run.visits]
    batches = list(_batches([queue for queue in queues if queue], size))
    total, done = sum(map(len, batches)), 0
    for batch in batches:
        run.progress(done, total)
        by_host = collections.defaultdict[Visit, list[ObservedWorker]](list)
        for visit, worker in batch:
            by_host[visit].append(worker)
        before = sum(len(visit.problems) for visit in by_host)

        async def work(visit: Visit, agent: Channel, workers: dict[Visit, list[ObservedWorker]] = by_host) -> None:
            await _replace(run, visit, agent, workers[visit], adopted)

        await asyncio.gather(*(run.on(visit, work) for visit in by_host))
        done += len(batch)
        if sum(len(visit.problems) for visit in by_host) > before and done < total:
            message = f"the restart halted at its first failure, and left {count(total - done, 'worker')} as they were"
            run.problems.append(
                Problem("halted", message, fix="mend the failure, then run `fleetctl restart --outdated`")
            )
            return
