"""The journal, `journal.sqlite`: events, the last pass, conditions, unsent notifications and the ledger.

The hosts hold the truth about workers. Deleting the journal loses their history, and nothing else.
"""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from fleetctl import files
from fleetctl.store import ledger, sqlite

MAX_EVENTS = 20_000
MAX_MESSAGE_CHARACTERS = 500
MAX_UNSENT = 500
PASS_WAIT_S = 3.0
"""How long a pass whose work is done waits for the journal's lock."""

_VERSION_1 = """
CREATE TABLE IF NOT EXISTS events (
    id INTEGER PRIMARY KEY, inventory TEXT, at REAL, kind TEXT, host TEXT, worker TEXT, message TEXT);
CREATE TABLE IF NOT EXISTS passes (inventory TEXT PRIMARY KEY, at REAL, ok INTEGER, message TEXT);
CREATE TABLE IF NOT EXISTS conditions (inventory TEXT, host TEXT, name TEXT, PRIMARY KEY (inventory, host, name));
CREATE TABLE IF NOT EXISTS unsent (
    id INTEGER PRIMARY KEY AUTOINCREMENT, inventory TEXT, at REAL, kind TEXT, host TEXT, worker TEXT, message TEXT);
CREATE TABLE IF NOT EXISTS samples (run TEXT, at REAL, count REAL, PRIMARY KEY (run, at)) WITHOUT ROWID
"""
# Only release 0.1.0 used the table `samples`.
_VERSION_2 = f"DROP TABLE IF EXISTS samples; CREATE INDEX events_by_kind ON events (kind); {ledger.VERSION_2}"
MIGRATIONS = (_VERSION_1, _VERSION_2)


class Event(Struct, frozen=True):
    at: float
    kind: str
    host: str | None
    worker: str | None
    message: str


def _text(value: object) -> str:
    """SQLite refuses the surrogates that Python uses for the bytes of a path that are not UTF-8."""
    return str(value).encode(errors="replace").decode()


class Journal:
    def __init__(self, database: sqlite3.Connection, inventory: Path | None) -> None:
        self._database = database
        self._inventory = _text(inventory and inventory.resolve())
        self.ledger = ledger.Ledger(database, self._inventory)

    def _insert(self, table: str, events: Iterable[Event], limit: int) -> None:
        rows = [
            (self._inventory, e.at, e.kind, e.host, e.worker, _text(e.message)[:MAX_MESSAGE_CHARACTERS]) for e in events
        ]
        self._database.executemany(f"INSERT INTO {table} VALUES (NULL, ?, ?, ?, ?, ?, ?)", rows)
        if rows:
            # Crash loops must not push the other events out. The ledger keeps count of all crashes.
            self._keep_latest(table, "kind = 'crash'", limit // 4)
            self._keep_latest(table, "kind = 'digest'", limit // 4)
            self._keep_latest(table, "kind != 'digest'", limit)

    def _keep_latest(self, table: str, which: str, limit: int) -> None:
        newest_to_go = f"SELECT id FROM {table} WHERE {which} ORDER BY id DESC LIMIT 1 OFFSET ?"
        self._database.execute(f"DELETE FROM {table} WHERE {which} AND id <= ({newest_to_go})", (limit,))

    def _select(self, table: str) -> dict[int, Event]:
        query = f"SELECT id, at, kind, host, worker, message FROM {table} WHERE inventory = ? ORDER BY id"
        return {row[0]: Event(*row[1:]) for row in self._database.execute(query, (self._inventory,))}

    def add(self, events: Iterable[Event]) -> None:
        self._insert("events", events, MAX_EVENTS)

    def events(self) -> list[Event]:
        return list(self._select("events").values())

    def events_since(self, since: float, kinds: Sequence[str]) -> list[Event]:
        """`kinds` are globs."""
        query = (
            "SELECT at, kind, host, worker, message FROM events WHERE inventory = ? AND at >= ? AND ({}) ORDER BY id"
        )
        query = query.format(" OR ".join(["kind GLOB ?"] * len(kinds)))
        return [Event(*row) for row in self._database.execute(query, (self._inventory, since, *kinds))]

    def events_lost_before(self) -> float | None:
        """The time of the oldest event, if the journal is full."""
        kept, oldest = self._database.execute("SELECT count(*), min(at) FROM events").fetchone()
        return float(oldest) if kept >= MAX_EVENTS else None

    def note_pass(self, at: float, ok: bool, message: str) -> None:
        row = (self._inventory, at, ok, _text(message)[:MAX_MESSAGE_CHARACTERS])
        self._database.execute("REPLACE INTO passes VALUES (?, ?, ?, ?)", row)

    def last_pass(self) -> tuple[float, bool, str] | None:
        query = "SELECT at, ok, message FROM passes WHERE inventory = ?"
        row = self._database.execute(query, (self._inventory,)).fetchone()
        return (row[0], bool(row[1]), row[2]) if row else None

    def conditions(self) -> set[tuple[str, str]]:
        """The conditions that held in the last pass, as host and name. The host is empty for the fleet as a whole."""
        query = "SELECT host, name FROM conditions WHERE inventory = ?"
        return set(self._database.execute(query, (self._inventory,)))

    def change_conditions(self, begun: Iterable[tuple[str, str]], ended: Iterable[tuple[str, str]]) -> None:
        delete = "DELETE FROM conditions WHERE inventory = ? AND host = ? AND name = ?"
        self._database.executemany(delete, [(self._inventory, *key) for key in ended])
        self._database.executemany(
            "REPLACE INTO conditions VALUES (?, ?, ?)", [(self._inventory, *key) for key in begun]
        )

    def post(self, events: Iterable[Event]) -> None:
        """Queue notifications."""
        self._insert("unsent", events, MAX_UNSENT)

    def unsent(self) -> dict[int, Event]:
        return self._select("unsent")

    def sent(self, numbers: Iterable[int]) -> None:
        self._database.executemany("DELETE FROM unsent WHERE id = ?", [(number,) for number in numbers])


@contextlib.contextmanager
def opened(inventory: Path | None = None, wait_s: float = sqlite.WAIT_S) -> Iterator[Journal]:
    """One transaction on one inventory's part of the journal."""
    path = files.state_folder() / "journal.sqlite"
    with (
        sqlite.explained(path),
        contextlib.closing(sqlite.connect(path, MIGRATIONS, wait_s)) as database,
        sqlite.transaction(database),
    ):
        yield Journal(database, inventory)
