"""Entering the money and the work of a `rebalance` into the ledger.

Each machine's account is carried on from its last look, whichever pass made that, and under the journal's lock. So
passes that overlap, or that select different hosts, count nothing twice.
"""

import collections
import contextlib

import msgspec

from fleetctl.errors import FleetError
from fleetctl.events.crashes import NewCrashes, new_crashes
from fleetctl.model import Host, Snapshot
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.store import history
from fleetctl.store.ledger import Amounts, Counted, Ledger, Machine, Series
from fleetctl.store.sqlite import BRIEF_WAIT_S
from fleetctl.telemetry.period import LONGEST_INTERVAL_S
from fleetctl.telemetry.shares import model_of, shares_of

_REMEMBERED_S = 86400.0
"""How long a worker is remembered after its host last showed it. An overlapping pass may bring an older count."""


def machine_key(host: Host) -> str:
    return host.instance or host.name


def ask_for_tallies(session: Session) -> None:
    """Have each host carry its workers' tallies forward. If the journal cannot be read now, a later pass catches up."""
    if session.dry_run or not any(pool.progress for pool in session.inventory.pools):
        return
    with contextlib.suppress(FleetError):
        with history.opened(session.inventory.path, BRIEF_WAIT_S) as journal:
            machines = journal.ledger.machines()
        for visit in session.visits:
            last = machines.get(machine_key(visit.host))
            workers = {name: counted.tally for name, counted in last.tallies.items()} if last else {}
            visit.tallies = {"clock_s": last.clock_s if last else None, "workers": msgspec.to_builtins(workers)}


def enter(ledger: Ledger, visits: list[Visit], now: float) -> list[NewCrashes]:
    """Enter what has happened on these hosts since each one's last look. Returns the crashes among it."""
    machines, crashes = ledger.machines(), []
    for visit in visits:
        if any(problem.code == "duplicate_host" for problem in visit.problems):
            continue  # It is billed under its other name.
        host, key = visit.host, machine_key(visit.host)
        machine = machines.setdefault(key, Machine(name=host.name, at=now, observed_since=now))
        machine.name, machine.tags = host.name, host.tags
        _enter_money(ledger, key, machine, visit, now)
        for found in new_crashes(key, machine, visit, now):
            ledger.add_crashes(found.series, found.crashes)
            crashes.append(found)
        if visit.snapshot:
            _enter_work(ledger, key, machine, visit.snapshot, now)
            machine.read_at, machine.clock_s = now, visit.snapshot.clock_s
            machine.tallies = {name: c for name, c in machine.tallies.items() if now - c.at < _REMEMBERED_S}
            machine.crashes = {name: c for name, c in machine.crashes.items() if now - c[0] < _REMEMBERED_S}
        ledger.save_machine(key, machine)
    ledger.prune(now)
    return crashes


def _enter_money(ledger: Ledger, key: str, machine: Machine, visit: Visit, now: float) -> None:
    """Half of the time between two looks is billed as the first found the host, and half as the second did."""
    host, last = visit.host, machine.at
    if abs(now - last) > LONGEST_INTERVAL_S:
        last = machine.at = machine.observed_since = now
    if any(step.action == "release" and step.ok for step in visit.steps):
        # It stayed as it was until this pass ended its bill. The next listing has the price of its disk, if any.
        _bill(ledger, key, machine, last, now)
        machine.at, machine.shares = max(last, now), []
        return
    price = host.billed_disk.usd_per_hour if host.billed_disk else host.usd_per_hour
    # A disk with no listed price is left out, so that a few cents do not make the whole bill unknown.
    shares = [] if host.billed_disk and price is None else shares_of(host, visit.snapshot, machine.shares)
    middle = last if (price, shares) == (machine.usd_per_hour, machine.shares) else (last + now) / 2
    _bill(ledger, key, machine, last, middle)
    machine.usd_per_hour, machine.shares = price, shares
    _bill(ledger, key, machine, middle, now)
    machine.at = max(last, now)


def _bill(ledger: Ledger, key: str, machine: Machine, began: float, ended: float) -> None:
    seconds = ended - began
    for share in machine.shares if seconds > 0 else ():
        amounts = Amounts(worker_s=None if share.workers is None else share.workers * seconds)
        if machine.usd_per_hour is None:
            amounts = amounts._replace(unpriced_s=seconds)
        else:
            usd = machine.usd_per_hour * seconds / 3600
            idle_usd = None if share.idle_part is None else usd * share.idle_part
            unread_usd = usd * share.part if idle_usd is None and not share.pool else None
            amounts = amounts._replace(usd=usd * share.part, idle_usd=idle_usd, unread_usd=unread_usd)
        ledger.add(Series(key, share.model, share.pool), began, ended, amounts)


def _enter_work(ledger: Ledger, key: str, machine: Machine, snapshot: Snapshot, now: float) -> None:
    """Work that was done during a gap is left out, as its money is."""
    work = collections.defaultdict[tuple[Series, float], float](float)
    for worker in snapshot.workers:
        tally, old = worker.tally, machine.tallies.get(worker.name)
        if tally is None or worker.pool is None:
            continue
        began, units = (old.at, tally.total - old.tally.total) if old else (machine.read_at, tally.total)
        if units < 0 or (began is not None and began >= now):
            continue  # A pass that overlaps has brought a later count.
        machine.tallies[worker.name] = Counted(now, tally)
        if tally.counted and began is not None and began >= machine.observed_since:
            work[Series(key, model_of(worker, snapshot), worker.pool), began] += units
    for (series, began), units in work.items():
        ledger.add(series, began, now, Amounts(units=units))
