"""The record of every path that a pool has written on this host, from which its writes can be undone.

A path's entry describes its last write: the `revision` that made it, what the path held `before`, and in `good_with`
the revisions that have since proved good with it in place. Its `earlier` list describes the writes before that one in
the same way. A write *stands* while one of its revisions is good, even if the one that made it is long forgotten.
"""

from __future__ import annotations

from .records import Records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from . import Json
    from .messages import FoundVersion


def read() -> Json:
    records = Records("overwritten")
    record = records.load(records.path("files"), "paths")
    return dict(record["paths"]) if record else {}


def save(entries: Json) -> None:
    records = Records("overwritten")
    records.save(records.path("files"), {"paths": entries})


def note_good(pool: str, good: list[str]) -> None:
    """Note that the last of these good revisions has run well with the pool's files as they are now."""
    entries = read()
    own = [entry for entry in entries.values() if entry["pool"] == pool]
    for entry in own:
        entry["good_with"] = [name for name in good if name == good[-1] or name in entry.get("good_with", ())]
    if own:
        save(entries)


def stands(write: Json, good: Collection[str | None]) -> bool:
    return any(name in good for name in (write["revision"], *write.get("good_with", ())))


def followed_by(entry: Json, revision: str | None, present: FoundVersion | None, good: Collection[str]) -> Json:
    """The `before` and `earlier` of a write that replaces what this entry's write left at the path.

    An earlier write is kept only if it is the last one of some good revision. Any other is merged with the next, so
    after two bad revisions in a row, what is put back is what the first of them found.
    """
    last = {"revision": entry["revision"], "before": entry["before"], "good_with": entry.get("good_with", [])}
    writes: list[Json] = [{"before": present}]
    unserved = set(good) - {revision}
    for write in [last, *reversed(entry.get("earlier", ()))]:
        if stands(write, unserved):
            writes.append(write)
            unserved -= {write["revision"], *write["good_with"]}
        else:
            writes[-1] = {**writes[-1], "before": write["before"]}
    return {**writes[0], "earlier": writes[:0:-1]}


def undo(entry: Json, good: Collection[str | None]) -> tuple[FoundVersion | None, list[Json]]:
    """What the path held before the writes that do not stand, and the writes that are left without them."""
    before, earlier = entry["before"], list(entry.get("earlier", ()))
    while earlier and not stands(earlier[-1], good):
        before = earlier.pop()["before"]
    return before, earlier


def put_back(entry: Json, revision: str | None, good: Collection[str | None]) -> Json:
    """The entry once the path has been put back for this revision."""
    if not stands(entry, good):
        before, left = undo(entry, good)
        last = left.pop() if left else {"revision": None, "before": before, "good_with": []}
        entry = {**entry, **last, "earlier": left}
    good_with = {entry["revision"], *entry.get("good_with", ())}.intersection(filter(None, good))
    return {**entry, "revision": revision, "good_with": sorted(good_with)}
