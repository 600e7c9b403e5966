"""A finished pass as a Report."""

import collections

from msgspec.structs import replace

from fleetctl.fleet import throughput
from fleetctl.fleet.engine import Pass, Visit
from fleetctl.inventory.gpu_names import short_name
from fleetctl.model import ObservedGpu, ObservedTask, ObservedWorker, Occupant, Snapshot
from fleetctl.plan.names import name_order
from fleetctl.plan.pools import is_outdated, on_model, plan
from fleetctl.plan.room import Room, unusable
from fleetctl.plan.slots import Slot
from fleetctl.report import Gpu, HostReport, Problem, Report, Summary, Worker

Slots = dict[str, list[Slot]]
Rates = dict[tuple[str, str], float | None]
_IDLE_UTIL, _IDLE_MIB = 5, 1024


def note_cards(run: Pass) -> None:
    """Make a problem of each card or driver that cannot be read."""
    for visit in run.visits:
        if visit.snapshot and run.selection.shows(visit.host, visit.snapshot):
            for problem in _card_problems(visit, visit.snapshot):
                visit.complain(problem)


def build(run: Pass) -> Report:
    note_cards(run)
    rates = throughput.measure(run)
    hosts, problems = [], list(run.problems)
    tallies: dict[tuple[str, str | None], list[tuple[Visit, Slot]]] = collections.defaultdict(list)
    for visit in run.visits:
        snapshot, slots = visit.snapshot, Slots()
        if snapshot and not run.selection.shows(visit.host, snapshot) and not visit.steps:
            continue
        if snapshot:
            slots = plan(run.inventory.pools, visit.host, snapshot, run.goal(visit.host)).slots
        for pool, slot in ((pool, slot) for pool, found in slots.items() for slot in found):
            if slot.model or slot.wanted or slot.present:
                tallies[pool, slot.model].append((visit, slot))
        hosts.append(_host(run, visit, slots, rates))
        problems += visit.problems
    order = list(run.pools)
    keys = sorted(tallies, key=lambda key: (order.index(key[0]), key[1] or ""))
    return Report(
        ok=not problems,
        dry_run=run.dry_run,
        errors=tuple(problems),
        hosts=tuple(hosts),
        notes=tuple(
            f"The pool {pool.name} is for {', '.join(pool.hosts or ['no hosts'])}, which matches no host."
            for pool in run.inventory.pools
            if pool.hosts is not None and not run.listing.problems and not any(map(pool.runs_on, run.listing.hosts))
        ),
        summary=tuple(_summary(*key, tallies[key], rates) for key in keys),
    )


def _card_problems(visit: Visit, snapshot: Snapshot) -> list[Problem]:
    if snapshot.gpus is None:
        return [snapshot.gpus_problem or Problem("gpu_driver", "the GPUs cannot be read")]
    fix = "reset the card or reboot the host; `fleetctl gpus` shows which card it is"
    ours = (card for card in snapshot.gpus if visit.host.gpus is None or card.index in visit.host.gpus)
    return [Problem("gpu_fault", f"a card is faulty: {card.fault}", fix=fix) for card in ours if card.fault]


def _host(run: Pass, visit: Visit, slots: Slots, rates: Rates) -> HostReport:
    host, snapshot = visit.host, visit.snapshot
    gpus = workers = tasks = None
    reason = visit.reason
    if snapshot:
        chosen = sorted(run.selection.workers(host, snapshot), key=lambda worker: name_order(worker.name))
        workers = tuple(_worker(run, worker, rates.get((host.name, worker.name))) for worker in chosen)
        chosen_tasks = sorted(run.selection.tasks(host, snapshot), key=lambda task: name_order(task.name))
        tasks = tuple(_task(run, task) for task in chosen_tasks)
        reason = snapshot.gpus_problem.message if snapshot.gpus_problem else None
    if snapshot and snapshot.gpus is not None:
        room = Room(snapshot, {pool.name: pool.vram_mib for pool in run.inventory.pools})
        cards = (card for card in snapshot.gpus if on_model([card.index], snapshot, run.selection.models))
        gpus = tuple(_gpu(card, room, slots) for card in cards)
    address, port, user = visit.whereabouts
    return HostReport(
        name=host.name,
        address=address,
        port=port,
        user=user,
        tags=host.tags,
        usd_per_hour=host.usd_per_hour,
        state=visit.state,
        reason=reason,
        drained=snapshot.drained if snapshot else None,
        gpus=gpus,
        workers=workers,
        tasks=tasks,
        steps=tuple(visit.steps),
        gpu_count=len(snapshot.gpus) if snapshot and snapshot.gpus is not None else None,
        source=host.source,
        listed_gpus=host.listed_gpus,
    )


def _gpu(card: ObservedGpu, room: Room, slots: Slots) -> Gpu:
    wanted = [slot.wanted for found in slots.values() for slot in found if card.index in slot.gpus]
    empty = card.shared or (card.used_mib or 0) < _IDLE_MIB
    idle = empty and not room.running(card.index) and (card.util or 0) < _IDLE_UTIL
    return Gpu(
        idle=None if card.fault or card.used_mib is None else idle,
        index=card.index,
        shared_memory=card.shared,
        running=room.running(card.index),
        uuid=card.uuid,
        model=card.name and short_name(card.name),
        total_mib=card.total_mib,
        used_mib=card.used_mib,
        util=card.util,
        problem=str(obstacle) if (obstacle := unusable(card)) else None,
        others_mib=room.others_mib(card.index),
        target=None if None in wanted else sum(filter(None, wanted)),
    )


def _worker(run: Pass, worker: Occupant, rate: float | None) -> Worker:
    return Worker(
        name=worker.name,
        pool=worker.pool,
        gpus=worker.gpus,
        state=worker.state,
        pid=worker.pid,
        port=worker.port,
        adopted=isinstance(worker, ObservedWorker) and worker.adopted,
        outdated=is_outdated(worker, run.revisions),
        restarts=worker.restarts,
        exit_code=worker.exit_code,
        age_s=worker.age_s and round(worker.age_s, 1),
        used_mib=worker.used_mib,
        per_hour=rate and round(rate, 2),
    )


def _task(run: Pass, task: ObservedTask) -> Worker:
    state = "running" if task.present else {"finished": "done", "stopped": "cancelled"}.get(task.state, task.state)
    return _worker(run, replace(task, state=state), None)


def _summary(pool: str, model: str | None, slots: list[tuple[Visit, Slot]], rates: Rates) -> Summary:
    running = {(visit.host.name, w.name) for visit, slot in slots for w in slot.workers if w.running}
    started = [
        step
        for visit, slot in slots
        for step in visit.steps
        if step.action == "start" and step.ok and (step.pool, step.gpus) == (pool, slot.gpus)
    ]
    prices = [_price(visit, slot) for visit, slot in slots]
    targets = [slot.wanted for _, slot in slots if slot.wanted is not None]
    measured = [[rates.get((visit.host.name, w.name)) for w in slot.workers if w.running] for visit, slot in slots]
    known = [rate for found in measured for rate in found if rate is not None]
    # To compare cards, count those on which every worker's rate is known, and not the idle or the just started.
    priced = [
        (sum(filter(None, found)), price)
        for found, price in zip(measured, prices, strict=True)
        if found and None not in found and price
    ]
    return Summary(
        per_hour=round(sum(known), 2) if known else None,
        per_usd=round(sum(rate for rate, _ in priced) / sum(price for _, price in priced), 2) if priced else None,
        pool=pool,
        model=model,
        hosts=len({visit.host.name for visit, _ in slots}),
        gpus=sum(len(slot.gpus) for _, slot in slots),
        running=len(running),
        target=sum(targets) if targets else None,
        started=len(started),
        # A sum over only the hosts that have a price would pass for the whole cost.
        usd_per_hour=None if None in prices else round(sum(filter(None, prices)), 4),
    )


def _price(visit: Visit, slot: Slot) -> float | None:
    """A host's price is shared equally among its cards."""
    price, cards = visit.host.usd_per_hour, visit.snapshot and visit.snapshot.gpus
    if price is None:
        return None
    return price * len(slot.gpus) / len(cards) if cards and slot.model else price
