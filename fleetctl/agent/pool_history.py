"""What this host remembers about each pool's revisions: which were good, which are rejected, and their definitions.

Every controller reads these records, so all of them obey a rejection. The agent never looks inside a definition.
"""

from __future__ import annotations

import os

from . import RequestError, pool_writes
from .records import Records, remove, write_failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .link import Link
    from .locks import Locks
    from .messages import PoolNote

_KEPT_GOOD = 4
_KEPT_OTHERS = 4
_KEPT_VERDICTS = 50


class HistoryLock:
    """Keeps other agents from changing these records, or the list of overwritten files, between a read and a write."""

    def __init__(self, link: Link, locks: Locks) -> None:
        descriptor = next(filter(None, (locks.take("pools+history") for _ in link.polls(link.timeout_s))), None)
        if descriptor is None:
            raise RequestError("busy", "another fleetctl is changing this host", "try again when it has finished")
        self._descriptor = descriptor

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)


def read(pool: str) -> Json:
    records = Records("pools")
    return records.load(records.path(pool), "good") or {"good": [], "stored": [], "verdicts": {}, "installed": None}


def write(pool: str, history: Json) -> None:
    records = Records("pools")
    records.save(records.path(pool), history)


def read_definition(pool: str, revision: str) -> str | None:
    records = Records("definitions")
    stored = records.load(records.path(f"{pool}+{revision}"), "data")
    return str(stored["data"]) if stored else None


def take_notes(link: Link, locks: Locks, notes: list[PoolNote]) -> None:
    try:
        with HistoryLock(link, locks):
            for note in notes:
                _take_note(note)
    except OSError as error:
        raise write_failure(Records("pools").path(notes[0]["pool"]), error) from None


def _take_note(note: PoolNote) -> None:
    pool, revision, definitions = note["pool"], note["revision"], Records("definitions")
    before = read(pool)
    good, stored, verdicts = before["good"], before["stored"], dict(before["verdicts"])
    for name, verdict in note["verdicts"].items():
        verdicts[name] = max(verdicts.get(name, verdict), verdict, key=lambda v: (v["serial"], v["rejected"]))
    verdicts = dict(sorted(verdicts.items(), key=lambda item: item[1]["serial"])[-_KEPT_VERDICTS:])
    if revision and note["definition"]:
        definitions.save(definitions.path(f"{pool}+{revision}"), {"data": note["definition"]})
        stored = _with_last(stored, revision)
    doubts = {}
    if revision and note["good"]:
        if before["installed"] in note.get("while_installed", [before["installed"]]):
            good = _with_last(good, revision)[-_KEPT_GOOD:]
            if not note.get("started_earlier"):
                pool_writes.note_good(pool, good)
        else:
            doubts["doubted"] = _with_last(before.get("doubted", []), revision)[-_KEPT_OTHERS:]
    dropped = [name for name in stored if name not in good][:-_KEPT_OTHERS]
    stored = [name for name in stored if name not in dropped]
    after = {**before, **doubts, "good": good, "stored": stored, "verdicts": verdicts}
    if after != before:
        write(pool, after)
    for name in dropped:
        remove(definitions.path(f"{pool}+{name}"))


def _with_last(names: list[str], last: str) -> list[str]:
    return [*(name for name in names if name != last), last]
