"""The part of the journal from which reports are made: each machine's money, work and crashes over time.

Amounts are added into slots of five minutes, which are kept for days, and into slots of an hour, which are kept for
months. So the size depends on the fleet, and not on how often passes run. The structs are part of the stored format.
"""

import json
import sqlite3
from collections.abc import Collection, Iterator
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from fleetctl.model import Tally

T = TypeVar("T")
FINE_S, COARSE_S = 300, 3600
KEPT_S = {FINE_S: 49 * 3600, COARSE_S: 90 * 86400}

VERSION_2 = """
CREATE TABLE machines (inventory TEXT, machine TEXT, at REAL, body BLOB, PRIMARY KEY (inventory, machine));
CREATE TABLE observed (
    inventory TEXT, machine TEXT, began REAL, ended REAL, PRIMARY KEY (inventory, machine, began)) WITHOUT ROWID;
CREATE TABLE series (
    id INTEGER PRIMARY KEY AUTOINCREMENT, inventory TEXT, machine TEXT, model TEXT, pool TEXT,
    UNIQUE (inventory, machine, model, pool));
CREATE TABLE amounts (
    step INTEGER, slot INTEGER, series INTEGER, began REAL, ended REAL,
    usd REAL, unpriced_s REAL, idle_usd REAL, unread_usd REAL, worker_s REAL, units REAL,
    PRIMARY KEY (step, slot, series)) WITHOUT ROWID;
CREATE TABLE crashes (
    step INTEGER, slot INTEGER, series INTEGER, cause TEXT, count INTEGER, at REAL, worker TEXT, line TEXT,
    PRIMARY KEY (step, slot, series, cause)) WITHOUT ROWID;
CREATE TABLE memos (inventory TEXT, name TEXT, body BLOB, PRIMARY KEY (inventory, name))
"""


class Series(NamedTuple):
    machine: str
    """A rental's provider and id, or else the host's name."""
    model: str
    pool: str
    """Empty for the bill of these GPUs. Pools that share a GPU each bear its price, so their money does not add up."""


class Amounts(NamedTuple):
    """None stands for what was not known at any time."""

    usd: float | None = None
    unpriced_s: float | None = None
    idle_usd: float | None = None
    unread_usd: float | None = None
    """What was spent while nothing showed whether the GPUs were idle."""
    worker_s: float | None = None
    units: float | None = None


class Total(NamedTuple):
    amounts: Amounts
    rated_units: float | None
    rated_usd: float | None
    """The work and the money of the slots in which both are known."""


class Crashes(NamedTuple):
    """Crashes with one cause. The other fields are those of the latest."""

    cause: str
    times: int
    at: float
    worker: str
    line: str | None


class Share(Struct, frozen=True, array_like=True):
    """A series as one look found it. The parts are fractions of the host."""

    model: str
    pool: str
    part: float
    idle_part: float | None = None
    workers: int | None = None


class Counted(Struct, frozen=True, array_like=True):
    at: float
    tally: Tally


class Machine(Struct, kw_only=True):
    """What the last look at a machine leaves for the next."""

    name: str
    tags: tuple[str, ...] = ()
    at: float
    observed_since: float
    """The end of its last gap."""
    usd_per_hour: float | None = None
    shares: list[Share] = []
    read_at: float | None = None
    clock_s: float | None = None
    """The host's own time at `read_at`, when it last answered."""
    tallies: dict[str, Counted] = {}
    crashes: dict[str, tuple[float, dict[str, int]]] = {}
    """For each launch of a worker, when it was last seen, and how many of its crashes are recorded, by cause."""


class Point(NamedTuple):
    """The sums over one slot, for one pool or for the bill."""

    began: float
    pool: str
    usd: float | None
    idle_usd: float | None
    worker_s: float | None
    units: float | None


_ADD_AMOUNTS = (
    "INSERT INTO amounts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (step, slot, series) DO UPDATE SET"
    " began = min(began, excluded.began), ended = max(ended, excluded.ended), "
    + ", ".join(f"{name} = coalesce({name} + excluded.{name}, {name}, excluded.{name})" for name in Amounts._fields)
)
_ADD_CRASHES = (
    "INSERT INTO crashes VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (step, slot, series, cause) DO UPDATE SET"
    " count = count + excluded.count, at = max(at, excluded.at), worker = excluded.worker, line = excluded.line"
)
_IN_PERIOD = "step = :step AND slot >= :slot AND ended > :since"
# A slot that the period's start cuts through counts in proportion.
_INSIDE = "(CASE WHEN began < :since THEN (ended - :since) / (ended - began) ELSE 1 END)"


def step_for(length_s: float) -> int:
    """The shortest slots that reach back this far."""
    return FINE_S if length_s <= KEPT_S[FINE_S] - FINE_S else COARSE_S


def _slots(began: float, ended: float, step: int) -> Iterator[tuple[int, float, float]]:
    for slot in range(int(max(began, ended - KEPT_S[step]) // step), int(ended // step) + 1):
        low, high = max(began, slot * step), min(ended, (slot + 1) * step)
        if low < high:
            yield slot, low, high


def _period(since: float, step: int) -> dict[str, object]:
    return {"step": step, "slot": int(since // step), "since": since}


class Ledger:
    def __init__(self, database: sqlite3.Connection, inventory: str) -> None:
        self._database = database
        self._inventory = inventory
        self._ids: dict[Series, int] = {}

    def _series(self) -> dict[int, Series]:
        rows = self._database.execute(
            "SELECT id, machine, model, pool FROM series WHERE inventory = ?", (self._inventory,)
        )
        return {row[0]: Series(*row[1:]) for row in rows}

    def _id(self, series: Series) -> int:
        self._ids = self._ids or {known: number for number, known in self._series().items()}
        if series not in self._ids:
            added = self._database.execute("INSERT INTO series VALUES (NULL, ?, ?, ?, ?)", (self._inventory, *series))
            self._ids[series] = added.lastrowid or 0
        return self._ids[series]

    def memo(self, name: str, kind: type[T]) -> T | None:
        """A small document that passes hand on to each other."""
        query = "SELECT body FROM memos WHERE inventory = ? AND name = ?"
        row = self._database.execute(query, (self._inventory, name)).fetchone()
        return msgspec.json.decode(row[0], type=kind) if row else None

    def save_memo(self, name: str, memo: object) -> None:
        body = msgspec.json.encode(memo)
        self._database.execute("REPLACE INTO memos VALUES (?, ?, ?)", (self._inventory, name, body))

    def machines(self, since: float = 0) -> dict[str, Machine]:
        query = "SELECT machine, body FROM machines WHERE inventory = ? AND at >= ?"
        rows = self._database.execute(query, (self._inventory, since))
        return {key: msgspec.json.decode(body, type=Machine) for key, body in rows}

    def save_machine(self, key: str, machine: Machine) -> None:
        row = (self._inventory, key, machine.at, msgspec.json.encode(machine))
        self._database.execute("REPLACE INTO machines VALUES (?, ?, ?, ?)", row)
        if machine.observed_since < machine.at:
            span = (self._inventory, key, machine.observed_since, machine.at)
            self._database.execute("REPLACE INTO observed VALUES (?, ?, ?, ?)", span)

    def add(self, series: Series, began: float, ended: float, amounts: Amounts) -> None:
        """Spread the amounts evenly over this time."""
        number = self._id(series)
        rows = [
            (step, slot, number, low, high, *(a and a * (high - low) / (ended - began) for a in amounts))
            for step in KEPT_S
            for slot, low, high in _slots(began, ended, step)
        ]
        self._database.executemany(_ADD_AMOUNTS, rows)

    def add_crashes(self, series: Series, crashes: Crashes) -> None:
        rows = [(step, int(crashes.at // step), self._id(series), *crashes) for step in KEPT_S]
        self._database.executemany(_ADD_CRASHES, rows)

    def prune(self, now: float) -> None:
        """Drop what is too old, of every inventory, since some may never be used again."""
        execute, oldest = self._database.execute, now - KEPT_S[COARSE_S] - COARSE_S
        for step, kept_s in KEPT_S.items():
            for table in ("amounts", "crashes"):
                execute(f"DELETE FROM {table} WHERE step = ? AND slot < ?", (step, (now - kept_s) // step))
        execute("DELETE FROM observed WHERE ended < ?", (oldest,))
        if execute("DELETE FROM machines WHERE at < ?", (oldest,)).rowcount:
            execute("DELETE FROM series WHERE (inventory, machine) NOT IN (SELECT inventory, machine FROM machines)")
            self._ids = {}

    def observed(self, since: float) -> list[tuple[str, float, float]]:
        """Each machine's spans of time without a gap, from `since` on."""
        query = "SELECT machine, max(began, ?), ended FROM observed WHERE inventory = ? AND ended > ? ORDER BY began"
        return self._database.execute(query, (since, self._inventory, since)).fetchall()

    def totals(self, since: float, step: int) -> dict[Series, Total]:
        rated = "CASE WHEN units IS NOT NULL AND usd IS NOT NULL AND unpriced_s IS NULL THEN {} END"
        columns = (*Amounts._fields, rated.format("units"), rated.format("usd"))
        sums = ", ".join(f"sum({column} * {_INSIDE})" for column in columns)
        query = f"SELECT series, {sums} FROM amounts WHERE {_IN_PERIOD} GROUP BY series"
        ours, rows = self._series(), self._database.execute(query, _period(since, step))
        return {ours[row[0]]: Total(Amounts(*row[1:-2]), *row[-2:]) for row in rows if row[0] in ours}

    def crashes(self, since: float, step: int) -> list[tuple[Series, Crashes]]:
        # Beside max(), SQLite takes the bare columns from the row that has the maximum.
        query = (
            "SELECT series, cause, sum(count), max(at), worker, line FROM crashes"
            " WHERE step = :step AND slot >= :slot AND at > :since GROUP BY series, cause"
        )
        ours, rows = self._series(), self._database.execute(query, _period(since, step))
        return [(ours[row[0]], Crashes(*row[1:])) for row in rows if row[0] in ours]

    def points(self, since: float, step: int, chosen: Collection[Series]) -> list[Point]:
        sums = ", ".join(f"sum({column} * {_INSIDE})" for column in Point._fields[2:])
        query = (
            f"SELECT slot * :step, pool, {sums} FROM amounts CROSS JOIN series ON series.id = series WHERE {_IN_PERIOD}"
            " AND +series IN (SELECT value FROM json_each(:ids)) GROUP BY slot, pool ORDER BY slot"
        )
        ids = json.dumps([number for number, series in self._series().items() if series in chosen])
        return [Point(*row) for row in self._database.execute(query, {**_period(since, step), "ids": ids})]
