"""Opening a SQLite file, and migrating it to the present format.

A file's format is its `user_version`. Migration number N takes a file from format N - 1 to format N, and an empty file
has format 0. A released migration is never edited: a change of format adds a new one.
"""

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fleetctl import files
from fleetctl.errors import FleetError

Migration = str | Callable[[sqlite3.Connection], None]
"""SQL statements separated by semicolons, or a function."""


WAIT_S = 30.0
"""How long a command waits for another process's lock on a database."""
BRIEF_WAIT_S = 0.5
"""The same for a running scheduler, whose hosts all wait meanwhile. It tries again later."""
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_LOCKED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


class StoreError(FleetError):
    """A database cannot be used."""


class Unavailable(StoreError):
    """It is healthy, and cannot be used for now: it is locked, or its disk is full or read-only."""


def connect(path: Path, migrations: Sequence[Migration], wait_s: float = WAIT_S) -> sqlite3.Connection:
    """Open a database that only its owner can read, creating it if need be. The caller begins transactions."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    database = sqlite3.connect(path, timeout=wait_s, isolation_level=None)
    try:
        while (version := _version(database)) < len(migrations):
            _migrate(database, version, migrations[version])
        if version > len(migrations):
            raise files.newer_format(path, version, len(migrations))
    except BaseException:
        database.close()
        raise
    return database


def _version(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def _migrate(database: sqlite3.Connection, version: int, migration: Migration) -> None:
    with transaction(database):
        if _version(database) != version:
            return  # Another process ran this migration while we waited for the lock.
        if callable(migration):
            migration(database)
        else:
            # `executescript` would commit first, and so leave the transaction.
            for statement in migration.split(";"):
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {version + 1}")


@contextlib.contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    """Take the write lock now. Commit at the end of the block, or roll back on an exception."""
    with database:
        database.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn SQLite's errors into a FleetError that names the file."""
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        message, code = f"the database {path} cannot be used: {error}", getattr(error, "sqlite_errorcode", -1)
        if code == sqlite3.SQLITE_READONLY_DBMOVED:
            raise StoreError("journal", f"the database {path} was moved or deleted", "put it back") from None
        if code & 0xFF in _DAMAGED:
            fix = "it is damaged: restore it from a backup, or move it away, which loses what it holds"
            raise StoreError("journal", message, fix) from None
        locked = "another process holds its lock: wait for that to finish, or end it"
        fix = locked if code & 0xFF in _LOCKED else "free some space on its disk, and check that it is writable"
        raise Unavailable("journal", message, fix) from None
