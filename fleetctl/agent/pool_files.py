"""Keep the files that a pool's revision is about to overwrite, and put them back.

One record lists every path that a pool has written, with the contents that fleetctl wrote there. Putting back changes
a file only while it holds one of those or what the setup made of it, so it never overwrites a person's edit.
"""

from __future__ import annotations

import os
import stat

from . import RequestError, pool_history, pool_writes
from .environment import host_path
from .records import Records, remove, write_failure
from .setup_edits import SetupEdits
from .transfer import CHUNK_BYTES, Receiver, differs, file_digest, read_chunks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from . import Json
    from .link import Link
    from .locks import Locks
    from .messages import FoundVersion, PoolFiles, Restore, Restored

_KEPT_CONTENTS = 4
"""How many overwritten contents are kept for one path."""
_KEPT_DIGESTS = 12
_REMOVED = ""
"""Stands for a removal among the digests that were written."""


def found_at(link: Link, path: str) -> FoundVersion | None:
    """Describe the regular file at a path, or return None if there is none."""
    if not os.path.isfile(path):
        return None
    info = os.stat(path)
    digest = file_digest(path, lambda: link.pause(0))
    return {"digest": digest, "size": info.st_size, "mode": stat.S_IMODE(info.st_mode) & 0o777}


class Workdir:
    """A pool's folder, and the revision whose files it should hold."""

    def __init__(self, link: Link, locks: Locks, request: PoolFiles, note_write: Callable[[str, str], None]) -> None:
        """`note_write` is told of each file that is written or removed, as a `Receiver` would tell it."""
        self._note_write = note_write
        self._link = link
        self._locks = locks
        self._request = request
        self._folder = host_path(request["folder"])
        self._records = Records("overwritten")
        self._setup_edits = SetupEdits(link, request["pool"], request["setup_revision"])
        project = request["project"]
        # Over NFS the device number differs from one machine to the next, but the inode does not.
        self._is_project = (
            os.path.isfile(f"{self._folder}/{project['inventory']}")
            and os.stat(self._folder).st_ino == project["inode"]
        )

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def _kept_path(self, digest: str) -> str:
        return f"{self._records.folder}/overwritten/contents/{digest}"

    def _is_source(self, name: str) -> bool:
        """Whether this is the very file that the controller reads, as on a `local` host that works in the project."""
        return self._is_project and name not in self._request["project"]["outside"]

    def _differing(self) -> list[int]:
        """The positions of the files to replace. Those that the setup edited stay, unless it is to run again."""
        files = self._request["files"]
        paths = {index: self._path(file["name"]) for index, file in enumerate(files)}
        differing = [index for index, file in enumerate(files) if differs(self._link, paths[index], file)]
        edited = [index for index in differing if self._setup_edits.include(paths[index])]
        entries = pool_writes.read() if edited or (differing and self._setup_edits.has_succeeded) else {}
        # Another pass may have sent its own files while the setup ran.
        by_setup = {index for index in edited if not self._was_written(paths[index], entries)}
        others = [index for index in differing if index not in by_setup]
        if self._setup_edits.has_succeeded and any(self._was_written(paths[index], entries) for index in others):
            # The setup may have run on that pass's files.
            if not self._request["dry_run"]:
                self._setup_edits.void()
            return differing
        return others if self._setup_edits.stand([paths[index] for index in others]) else differing

    def _was_written(self, path: str, entries: Json) -> bool:
        present = found_at(self._link, path)
        return present is not None and present["digest"] in entries.get(path, {}).get("written", ())

    def _is_overwritten(self, position: int) -> bool:
        """Whether fleetctl has removed this file or written other content there, even if that was edited since."""
        file = self._request["files"][position]
        path = self._path(file["name"])
        present = found_at(self._link, path)
        written = pool_writes.read().get(path, {}).get("written", ())
        if written and written[-1] != file["digest"]:
            return True
        return present is not None and present["digest"] != file["digest"] and present["digest"] in written

    def stage(self) -> list[int]:
        """Keep the files that differ from the revision's, and return their positions, so that they can be sent."""
        positions = self._differing()
        if self._request["dry_run"]:
            return list(filter(self._is_overwritten, positions)) if self._request.get("only_overwritten") else positions
        wanted = {self._request["files"][i]["name"]: self._request["files"][i]["digest"] for i in positions}
        for name in filter(self._is_source, wanted):
            raise RequestError("files", f"{name} has changed since the command began", "run the command again")
        if wanted:
            self._announce({self._path(name): digest for name, digest in wanted.items()})
        return positions

    def _announce(self, digests: dict[str, str]) -> None:
        """Keep what these paths hold now, and record the contents that are about to be written there."""
        pool, revision = self._request["pool"], self._request["revision"]
        try:
            found = {path: self._keep(path) for path in digests}
            with pool_history.HistoryLock(self._link, self._locks):
                entries, history, dropped = pool_writes.read(), pool_history.read(pool), set()
                for path, present in found.items():
                    if present and not os.path.isfile(self._kept_path(present["digest"])):
                        present = self._keep(path)  # `clean` has removed the copy, which no entry listed yet.
                    entry = entries.get(path, {"written": [], "kept": [], "revision": None})
                    write: Json = {"before": present, "earlier": []}
                    if entry["revision"] is not None and self._is_as_left(path, present, entry, history["good"]):
                        write = pool_writes.followed_by(entry, revision, present, history["good"])
                    kept = [*entry["kept"], *(version["digest"] for version in (present, write["before"]) if version)]
                    kept = list(dict.fromkeys(reversed(kept)))[::-1]
                    dropped.update(kept[:-_KEPT_CONTENTS])
                    needed = {earlier["before"]["digest"] for earlier in write["earlier"] if earlier["before"]}
                    entries[path] = {
                        "pool": pool,
                        "revision": revision,
                        **write,
                        "kept": [*sorted(needed.difference(kept[-_KEPT_CONTENTS:])), *kept[-_KEPT_CONTENTS:]],
                        "written": [*entry["written"], digests[path]][-_KEPT_DIGESTS:],
                    }
                pool_writes.save(entries)
                pool_history.write(pool, {**history, "installed": revision})
                for digest in dropped.difference(*(entry["kept"] for entry in entries.values())):
                    remove(self._kept_path(digest))
        except OSError as error:
            raise write_failure(self._records.path("files"), error) from None

    def _is_as_left(self, path: str, present: FoundVersion | None, entry: Json, good: list[str]) -> bool:
        """Whether a path holds nothing of a person's: only what fleetctl wrote, or what a setup made of that."""
        if present is None or present["digest"] in entry["written"] or self._setup_edits.shipped(path):
            return True
        # A setup that failed has no note of its edits, but then its revision is not a good one.
        return self._setup_edits.include(path) and not pool_writes.stands(entry, good)

    def _keep(self, path: str) -> FoundVersion | None:
        found = found_at(self._link, path)
        if found and not os.path.isfile(self._kept_path(found["digest"])):
            os.makedirs(os.path.dirname(self._kept_path(found["digest"])), 0o700, exist_ok=True)
            self._copy(path, self._kept_path(found["digest"]), {**found, "mode": 0o600})
        return found

    def _copy(self, source: str, target: str, version: FoundVersion) -> None:
        receiver, count = Receiver(self._link, self._note_write), max(1, -(-version["size"] // CHUNK_BYTES))
        for number, data in enumerate(read_chunks(source, version["size"]) if version["size"] else [""]):
            digest = version["digest"] if number == count - 1 else None
            receiver.put(
                target, {"name": source, "mode": version["mode"], "data": data, "first": not number, "digest": digest}
            )
            self._link.pause(0)

    def _has_kept(self, digest: str) -> bool:
        found = found_at(self._link, self._kept_path(digest))
        return found is not None and found["digest"] == digest

    def restore(self, request: Restore) -> Restored:
        """Bring back an earlier revision's files from the kept contents, and undo what later revisions added.

        With no revision, only undo the later ones.
        """
        entries, files = pool_writes.read(), request["files"]
        result: Restored = {"restored": [], "missing": [], "edited": []}
        writes: dict[str, FoundVersion | None] = {}
        announced = {}
        for index in self._differing():
            file, path = files[index], self._path(files[index]["name"])
            present = found_at(self._link, path)
            ours = present is None or present["digest"] in [file["digest"], *entries.get(path, {}).get("written", ())]
            if self._is_source(file["name"]) or not (ours or self._setup_edits.include(path)):
                result["edited"].append(index)
                continue
            announced[path] = file["digest"]
            if self._has_kept(file["digest"]):
                writes[path] = {"digest": file["digest"], "size": file["size"], "mode": request["modes"][index]}
            else:
                result["missing"].append(index)
        listed = {self._path(file["name"]) for file in files}
        good = {request["revision"], *pool_history.read(request["pool"])["good"]}.difference(request["undone"])
        shared = {f"{host_path(other['folder'])}/{name}" for other in request["others"] for name in other["names"]}
        for path, entry in entries.items():
            if entry["pool"] == request["pool"] and path not in listed and not pool_writes.stands(entry, good):
                present, before = found_at(self._link, path), pool_writes.undo(entry, good)[0]
                ours = present is not None and present["digest"] in entry["written"]
                ours = present != before and (ours or self._setup_edits.include(path))
                if ours and (self._has_kept(before["digest"]) if before else path not in shared):
                    writes[path] = before
                    announced[path] = before["digest"] if before else _REMOVED
        result["restored"] = sorted(path.replace(f"{self._folder}/", "", 1) for path in writes)
        if not request["dry_run"]:
            self._write(writes, announced, good)
        return result

    def _write(self, writes: dict[str, FoundVersion | None], announced: dict[str, str], good: set[str | None]) -> None:
        pool, revision = self._request["pool"], self._request["revision"]
        for path, version in writes.items():
            if version is None:
                remove(path)
                self._note_write(path, "")
            else:
                self._copy(self._kept_path(version["digest"]), path, version)
        with pool_history.HistoryLock(self._link, self._locks):
            entries, history = pool_writes.read(), pool_history.read(pool)
            for path, digest in announced.items():
                entry = entries.get(path, {"pool": pool, "revision": None, "before": None, "kept": [], "written": []})
                written = [*entry["written"], digest][-_KEPT_DIGESTS:]
                entries[path] = {**pool_writes.put_back(entry, revision, good), "written": written}
            if announced:
                pool_writes.save(entries)
            if history["installed"] not in (None, revision):
                pool_history.write(pool, {**history, "installed": revision})
