"""The summary of one pool on one GPU model: workers, targets, cost and work."""

from collections.abc import Sequence

from fleetctl.plan.slots import Slot
from fleetctl.report import Summary
from fleetctl.session.visit import Visit
from fleetctl.telemetry.prices import price_of_slot


def summarise(pool: str, model: str | None, slots: Sequence[tuple[Visit, Slot]]) -> Summary:
    running = [[(visit.host.name, w.name) for w in slot.workers if w.running] for visit, slot in slots]
    started = sum(
        step.action == "start" and bool(step.ok) and (step.pool, step.gpus) == (pool, slot.gpus)
        for visit, slot in slots
        for step in visit.steps
    )
    prices = [price_of_slot(visit.host, visit.snapshot, slot) for visit, slot in slots]
    targets = [slot.wanted for _, slot in slots if slot.wanted is not None]
    slot_rates = [[worker.per_hour for worker in slot.workers if worker.running] for _, slot in slots]
    known = [rate for found in slot_rates for rate in found if rate is not None]
    # Work per dollar counts only the GPUs on which every worker's rate is known, so idle ones do not lower it.
    priced = [
        (sum(filter(None, found)), price)
        for found, price in zip(slot_rates, prices, strict=True)
        if found and None not in found and price
    ]
    return Summary(
        pool=pool,
        model=model,
        hosts=len({visit.host.name for visit, _ in slots}),
        gpus=sum(len(slot.gpus) for _, slot in slots),
        running=len({worker for workers in running for worker in workers}),
        target=sum(targets) if targets else None,
        started=started,
        # A sum over only the hosts that have a price would be mistaken for the whole cost.
        usd_per_hour=None if None in prices else round(sum(filter(None, prices)), 4),
        per_hour=round(sum(known), 2) if known else None,
        per_usd=round(sum(rate for rate, _ in priced) / sum(price for _, price in priced), 2) if priced else None,
    )
