"""A made-up fleet's history, entered into the journal by the code that enters real passes."""

import random

from fleetctl.events import bookkeeping, crashes
from fleetctl.model import BilledDisk, CrashCount, Host, ObservedGpu, ObservedWorker, Rental, Snapshot, Tally
from fleetctl.session.visit import Visit
from fleetctl.store import history
from fleetctl.store.history import Event

PASS_S = 300
MODELS = [("RTX 4090", 0.36, 110_000), ("L40S", 0.8, 170_000), ("H100 80GB HBM3", 2.1, 390_000)]
"""Each with its price and its units of work for one GPU and one hour."""
CRASHES = {
    "out of memory": "loading shard 4411 of 9000",
    "SIGSEGV": "decoding batch 88",
    "status 1": "RuntimeError: CUDA error: an illegal memory access was encountered",
}


class Rented:
    """Two GPUs with two workers each. It joins, works, sometimes crashes or falls silent, runs dry and is stopped."""

    def __init__(self, number, passes, steady):
        self.random = rng = random.Random(number)
        self.model, price, rate = MODELS[number % len(MODELS)]
        self.name, self.rental = f"nc-{number:03}", Rental("vast", str(9_000_000 + number))
        self.price, self.rate = round(2 * price * rng.uniform(0.85, 1.2), 3), rate * rng.uniform(0.6, 1.1) / 2
        self.pool = "embed" if number % 5 == 4 else "encode"
        self.joins = int(passes * rng.uniform(0.05, 0.3)) if number % 3 == 1 and not steady else 0
        self.dries = int(passes * rng.uniform(0.7, 0.85)) if number % 3 == 2 and not steady else passes + 1
        self.stops = self.dries + passes // 10
        self.total, self.crashes = 0.0, {}

    def work(self, number, now):
        working = number < self.dries
        self.total += working * self.rate * self.random.uniform(0.93, 1.07) * PASS_S / 3600
        if working and self.random.random() < 0.004:
            cause = self.random.choice(list(CRASHES))
            count = self.crashes[cause].count + 1 if cause in self.crashes else 1
            self.crashes = {**self.crashes, cause: CrashCount(count, now - 60, CRASHES[cause])}

    def visit(self, number, now):
        disk, working = BilledDisk(0.02) if number >= self.stops else None, number < self.dries
        visit = Visit(Host(name=self.name, rental=self.rental, usd_per_hour=self.price, billed_disk=disk))
        if disk or self.random.random() < 0.002:
            return visit
        tally = Tally(total=self.total, counted=True, inode=1, offset=number, check=0, run="", count=self.total)
        shared = {"pool": self.pool, "state": "running" if working else "finished", "tally": tally}
        workers = tuple(
            ObservedWorker(name=self.name + letter, gpus=(n // 2,), crashes={} if n else self.crashes, **shared)
            for n, letter in enumerate("abcd")
        )
        gpus = tuple(ObservedGpu(index=n, name=self.model, used_mib=9000 * working, util=95 * working) for n in (0, 1))
        visit.counted(Snapshot(gpus=gpus, workers=workers, clock_s=now))
        return visit


def write(inventory, hosts, passes, until, skipped=(), steady=False):
    """The controller sleeps through the `skipped` passes. In a `steady` fleet, every host works all the time."""
    fleet = [Rented(number, passes, steady) for number in range(hosts)]
    for number in range(passes + 1):
        now = until - (passes - number) * PASS_S
        present = [rented for rented in fleet if number >= rented.joins]
        for rented in present:
            rented.work(number, now)
        if number in skipped:
            continue
        visits = [rented.visit(number, now) for rented in present]
        with history.opened(inventory) as journal:
            found = bookkeeping.enter(journal.ledger, visits, now)
            events, _ = crashes.announce(journal, found, now)
            for rented in fleet:
                if number and number == rented.joins:
                    events.append(Event(now, "joined", rented.name, None, f"{rented.name} has joined"))
                if number == rented.stops:
                    events.append(Event(now, "release", rented.name, None, "stopped, since it was idle"))
            journal.add(events)
