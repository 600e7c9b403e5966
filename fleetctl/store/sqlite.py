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


def connect(path: Path, migrations: Sequence[Migration]) -> sqlite3.Connection:
    """Open a database that only its owner can read, creating it if need be. The caller begins transactions."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    database = sqlite3.connect(path, timeout=30, isolation_level=None)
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
        fix = "free some space; if the file is damaged, move it away"
        raise FleetError("journal", f"the journal {path} cannot be used: {error}", fix) from None
