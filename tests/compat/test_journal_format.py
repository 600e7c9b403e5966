"""The journal that release 0.1.0 wrote becomes format 2, and loses nothing."""

import contextlib
import sqlite3
from pathlib import Path

from fleetctl.session.selection import Selection
from fleetctl.store import history
from fleetctl.store.ledger import Machine
from fleetctl.telemetry.period import account_for
from tests.compat import stored


def contents(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        tables = ("events", "passes", "conditions", "unsent")
        version = database.execute("PRAGMA user_version").fetchone()[0]
        return version, [database.execute(f"SELECT * FROM {table}").fetchall() for table in tables]


def test_the_releases_journal_keeps_its_rows_and_gains_a_ledger(home):
    path, inventory = home / stored.CONTROLLER_FILES["journal.sql"], Path("inventory.yaml").resolve()
    stored.write(path, stored.filled((stored.STATE / "journal.sql").read_text(), {"@INVENTORY@": str(inventory)}))
    version, rows = contents(path)
    with history.opened(inventory) as journal:
        journal.ledger.save_machine("a", Machine(name="a", at=1, observed_since=1))
    with history.opened(inventory) as journal:
        assert list(journal.ledger.machines()) == ["a"]
        period = account_for(journal, 1798218000, 1798219000, Selection(), ()).period
    assert (version, contents(path)) == (1, (2, rows))
    assert (period.usd, period.observed_s, len(period.jobs)) == (None, 0, 5)
