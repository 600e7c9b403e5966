"""The controller's own machine: a disk that fills, databases that others lock, and the commands that it runs."""

import builtins
import collections
import contextlib
import errno
import functools
import io
import os
import sqlite3
from unittest import mock

from fleetctl import shell
from fleetctl.store.jobs import JobStore
from tests.sim.controller import CONTROLLER

NOTIFY = "tell-the-person"
JOB_STORE, JOURNAL = "jobs.sqlite", "journal.sqlite"
LOCKS = ("BEGIN IMMEDIATE", "BEGIN EXCLUSIVE", "BEGIN; SELECT * FROM sqlite_master")
"""Another program is about to write, is writing, or is reading. Only the second keeps readers out."""
_connect, _change_mark = sqlite3.connect, JobStore.change_mark


class _Database(sqlite3.Connection):
    """It stays open from one command to the next, since opening it each time would slow the simulation."""

    def close(self):
        pass

    def __enter__(self):
        self._changes_before = self.total_changes
        return self

    def __exit__(self, kind, *rest):
        if not kind and self.laptop.disk_full and self._needs_room():
            self.rollback()
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorcode = sqlite3.SQLITE_FULL
            raise error
        self.writes[CONTROLLER.get(None)] += not kind and self.total_changes != self._changes_before
        return super().__exit__(kind, *rest)

    def _needs_room(self):
        return self.total_changes != self._changes_before or not os.path.getsize(self.path)


class Laptop:
    def __init__(self, folder):
        self.folder, self.disk_full = folder, False
        """The folder is fleetctl's state folder."""

    @contextlib.contextmanager
    def locked(self, name, statements):
        """The locks are SQLite's own."""
        if not (self.folder / name).exists():
            yield
            return
        with contextlib.closing(_connect(self.folder / name, isolation_level=None)) as other:
            for statement in statements.split(";"):
                other.execute(statement).fetchall()
            yield

    @contextlib.contextmanager
    def full(self):
        """No transaction can change anything, and no file can be made or written anew. Overwriting in place works."""

        def refusing(call, needs_room):
            def guarded(path, *arguments, **options):
                if str(path).startswith(str(self.folder)) and needs_room(path, *arguments, **options):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
                return call(path, *arguments, **options)

            return guarded

        def is_new(path, *_, **__):
            return not os.path.exists(path)

        opening = refusing(open, lambda _, mode="r", *__, **___: "r" not in mode)
        with (
            mock.patch.object(self, "disk_full", True),
            mock.patch.object(os, "mkdir", refusing(os.mkdir, is_new)),
            mock.patch.object(os, "open", refusing(os.open, lambda path, how, *_: how & os.O_CREAT and is_new(path))),
            mock.patch.object(builtins, "open", opening),
            mock.patch.object(io, "open", opening),
        ):
            yield

    def damage_the_job_store(self):
        """Give each job a request that cannot be read."""
        self._edit("INSERT INTO requests SELECT NULL, owner, 'damaged' FROM jobs")

    def mend_the_job_store(self):
        self._edit("DELETE FROM requests WHERE body = 'damaged'")

    def _edit(self, statement):
        with contextlib.closing(_connect(self.folder / JOB_STORE, isolation_level=None)) as other:
            other.execute(statement)


async def _run(world, *argv, timeout_s, stdin=b"", **_):
    """In place of `shell.run`. No real program is started."""
    if argv[-1] != NOTIFY:
        return await world.outages.source.answer(argv[-1], timeout_s)
    world.observer.notified(stdin.decode())
    return shell.Outcome(0, b"", b"")


def _with_the_writes_of_others(store):
    """In place of `change_mark`. SQLite takes all controllers for one, since they share a connection."""
    writes = store._database.writes
    return _change_mark(store), writes.total() - writes[CONTROLLER.get()]


@contextlib.contextmanager
def modelled(world):
    """All controllers share one thread, so none can wait inside SQLite: a database that is locked refuses at once."""
    databases, laptops = {}, {laptop.folder: laptop for laptop in world.laptops}

    def connect_once(path, **options):
        if path not in databases:
            databases[path] = database = _connect(path, factory=_Database, **options | {"timeout": 0})
            database.path, database.laptop, database.writes = path, laptops[path.parent], collections.Counter()
        return databases[path]

    with (
        mock.patch.object(sqlite3, "connect", connect_once),
        mock.patch.object(JobStore, "wait_only_briefly", lambda *_: None),
        mock.patch.object(JobStore, "change_mark", _with_the_writes_of_others),
        mock.patch.object(shell, "run", functools.partial(_run, world)),
    ):
        yield
    for database in databases.values():
        sqlite3.Connection.close(database)
