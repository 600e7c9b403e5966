"""Opening and migrating SQLite files."""

import contextlib
import sqlite3

import pytest

from fleetctl import FleetError
from fleetctl.store import sqlite

FIRST = "CREATE TABLE a (x); INSERT INTO a VALUES (1)"


def double(database):
    database.execute("UPDATE a SET x = x * 2")


def read(path, migrations):
    with contextlib.closing(sqlite.connect(path, migrations)) as database:
        return database.execute("SELECT x, user_version FROM a, pragma_user_version").fetchall()


def test_each_migration_runs_once_and_in_order(tmp_path):
    assert read(tmp_path / "db", [FIRST]) == [(1, 1)]
    for _ in range(2):
        assert read(tmp_path / "db", [FIRST, double, "UPDATE a SET x = x + 1"]) == [(3, 3)]


def test_a_migration_that_fails_leaves_the_format_before_it(tmp_path):
    with pytest.raises(sqlite3.OperationalError):
        read(tmp_path / "db", [FIRST, "UPDATE a SET x = 9; CREATE TABLE b (y); SELECT missing"])
    assert read(tmp_path / "db", [FIRST, "CREATE TABLE b (y)"]) == [(1, 2)]


def test_a_migration_that_another_process_ran_meanwhile_is_not_repeated(tmp_path, monkeypatch):
    read(tmp_path / "db", [FIRST])
    transaction = sqlite.transaction

    def after_the_other_process(database):
        monkeypatch.setattr(sqlite, "transaction", transaction)
        read(tmp_path / "db", [FIRST, double])
        return transaction(database)

    monkeypatch.setattr(sqlite, "transaction", after_the_other_process)
    assert read(tmp_path / "db", [FIRST, double]) == [(2, 2)]


def test_a_newer_format_is_refused(tmp_path):
    read(tmp_path / "db", [FIRST, double])
    with pytest.raises(FleetError, match="has format 2, and this fleetctl reads up to 1"):
        read(tmp_path / "db", [FIRST])
