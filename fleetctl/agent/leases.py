"""Leases on a job's files, so that two jobs that need different contents at one path take turns.

A *file set* record lists the paths and digests of one revision in one folder. It is in use while a task or a setup
that names it runs, or while an agent or a runner holds a lease on it in order to copy the files and start tasks.

When fleetctl writes other content to one of a file set's paths, it notes that beside the record, and the job puts its
own file back. A file that something else has changed may be a task's output, so that one is reported, and is kept
under another name if it is replaced.

The newest file sets also tell where the host may have the content that a new folder needs.
"""

from __future__ import annotations

import json
import os
import time

from . import procs, reuse, shares
from .census import occupant_from_record, record_and_keeper
from .environment import host_path
from .records import Records, remove, write_failure
from .setup_edits import SetupEdits
from .transfer import differs, file_digest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .link import Link
    from .messages import FileConflict, FileDifferences, FileFacts, LeaseFiles

_UNUSED_KEPT_S = 86400
_REUSED_SETS = 20
"""This many of the newest file sets are searched for content, and are kept however old they are."""


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_ino, info.st_size, info.st_mtime_ns


def _overlap(prefix: str, other: str) -> bool:
    prefix, other = prefix.lstrip("/"), other.lstrip("/")
    return prefix.startswith(other) or other.startswith(prefix)


class _Lease:
    def __init__(self, file_set: str, digests: dict[str, str], known: bool) -> None:
        self.file_set = file_set
        self.digests = digests
        self.known = known
        """The file set was on record before, so fleetctl's own writes to its paths have been noted."""
        self.stamps: dict[str, object] = {}
        """The files that are known to have the right content, each with its inode, size and mtime."""
        self.to_keep: set[str] = set()


class LeasedFiles:
    """A job's files as they were handed off. A runner cannot put one back, so it only checks them."""

    def __init__(self, overwritten_path: str, paths: list[str], own_stamps: dict[str, object]) -> None:
        self._overwritten_path = overwritten_path
        self._paths = paths
        self._own_stamps = own_stamps

    def disturbance(self) -> str | None:
        """Why no task may start on them. A file that a task may have changed is no reason, unless it is the user's."""
        if os.path.exists(self._overwritten_path):
            return "one of its files has been overwritten"
        for path in self._paths:
            stamp = _stamp(path)
            if stamp is None or stamp != self._own_stamps.get(path, stamp):
                return f"its file {path} has been {'edited' if stamp else 'deleted'}"
        return None


class Leases:
    """The leases that this agent holds, by the job's owner."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._records = Records("leases")
        self._file_sets = Records("file_sets")
        self._held: dict[str, _Lease] = {}
        self._released: set[str] = set()
        """Leases whose records a read-only disk has kept. While this agent lives, those still hold the files."""
        self._digests: dict[str, dict[str, str]] = {}
        self._prefixes: dict[str, str] = {}
        """What all the paths of a file set begin with. A day's submitted jobs are too many to keep their digests."""

    def _overwritten_path(self, file_set: str) -> str:
        return self._file_sets.path(file_set) + ".overwritten"

    def _overwritten(self, file_set: str) -> set[str]:
        """Each path as JSON."""
        return set(procs.read(self._overwritten_path(file_set)).decode(errors="replace").splitlines())

    def _lease_name(self, owner: str) -> str:
        return f"{owner}-{os.getpid()}"

    def _read_digests(self, file_set: str) -> dict[str, str]:
        digests: dict[str, str] = (self._file_sets.read(file_set) or {}).get("digests", {})
        return digests

    def _digests_near(self, file_set: str, prefix: str) -> dict[str, str]:
        """The file set's digests, or none if it has no path that could begin with `prefix`."""
        if file_set not in self._digests:
            known = self._prefixes.get(file_set, "")
            digests = self._read_digests(file_set) if _overlap(known, prefix) else {}
            if not digests:
                return {}
            self._prefixes[file_set] = os.path.commonpath(list(digests))
            if not _overlap(self._prefixes[file_set], prefix):
                return {}
            self._digests[file_set] = digests
        return self._digests[file_set]

    def _newest_first(self) -> list[tuple[int, str]]:
        """Each file set's time of writing, in nanoseconds, and its name."""
        stamps = ((_stamp(self._file_sets.path(name)), name) for name in self._file_sets.names())
        return sorted(((stamp[2], name) for stamp, name in stamps if stamp), reverse=True)

    def _in_use(self) -> dict[str, str]:
        """The file sets that are in use, each with the name of a job that uses it."""
        users, table = {}, procs.ProcessTable()
        for records in (Records("tasks"), Records("setups")):
            for found in filter(None, (record_and_keeper(records, name) for name in records.names())):
                occupant = "file_set" in found[0] and occupant_from_record(*found, table)
                # The children of a dead task produce no result, and may stay until its job is run again.
                if occupant and occupant.pids and not occupant.observed["leftovers"]:
                    users[found[0]["file_set"]] = found[0]["pool"]
        for name in self._records.names():
            record, agent = record_and_keeper(self._records, name) or ({}, None)
            if agent:
                users[record["file_set"]] = record["pool"]
            else:
                remove(self._records.path(name))
        users.update((r["file_set"], r["pool"]) for r, runner in shares.read_all() if runner and r["file_set"])
        return users

    def take(self, request: LeaseFiles) -> FileConflict | None:
        """Take a lease, unless other content is in use at one of the paths. The host lock must be held."""
        owner, file_set, folder = request["owner"], request["file_set"], host_path(request["folder"])
        previous = self._held.get(owner)
        self.release(owner)
        digests = {f"{folder}/{file['name']}": file["digest"] for file in request["files"]}
        in_use = self._in_use()
        for other, job in in_use.items():
            for path, digest in self._digests_near(other, folder).items():
                if digests.get(path, None if other in request["replaces"] else digest) != digest:
                    return {"job": job, "path": path}
        for written_ns, name in self._newest_first()[_REUSED_SETS:]:
            if written_ns / 1e9 < time.time() - _UNUSED_KEPT_S and name != file_set and name not in in_use:
                remove(self._file_sets.path(name))
                remove(self._overwritten_path(name))
        lease = _Lease(file_set, digests, known=os.path.exists(self._file_sets.path(file_set)))
        if previous and previous.file_set == file_set:
            lease.stamps = previous.stamps
        me = procs.find(os.getpid())
        record: Json = {"name": self._lease_name(owner), "launch": owner, "pool": request["job"], "file_set": file_set}
        try:
            if not lease.known:
                self._file_sets.write({"name": file_set, "launch": file_set, "digests": digests})
            self._records.write({**record, "boot": procs.boot_id(), "keeper": me and me.identity})
        except OSError as error:
            raise write_failure(self._records.path(record["name"]), error) from None
        self._held[owner] = lease
        self._released.discard(owner)
        return None

    def compare(self, request: LeaseFiles) -> FileDifferences:
        """Find the leased files that have to be sent. This may take long, so it needs no lock."""
        lease, folder = self._held[request["owner"]], host_path(request["folder"])
        for earlier in request["replaces"]:
            self._remove_dropped(earlier, lease, folder)
        overwritten = self._overwritten(lease.file_set)
        setup_edits = SetupEdits(self._link, request["setup_name"], request["setup_revision"])
        stood = setup_edits.stand([])
        if overwritten:
            setup_edits.void()  # What it built may have been built again since, from the other files.
        remove(self._overwritten_path(lease.file_set))
        by_setup: dict[int, str] = {}
        others = {name: self._overwritten(name) for name in self._file_sets.names() if name != lease.file_set}
        found: FileDifferences = {"displaced": [], "changed": [], "kept": [], "stamps": [], "project_inode": None}
        for index, file in enumerate(request["files"]):
            path = f"{folder}/{file['name']}"
            stamp = _stamp(path)
            if stood and json.dumps(path) not in overwritten and setup_edits.include(path):
                if differs(self._link, path, file):
                    by_setup[index] = path
                lease.stamps[path] = stamp
                continue
            if stamp and (lease.stamps.get(path) == stamp or not differs(self._link, path, file)):
                lease.stamps[path] = stamp
                continue
            lease.stamps.pop(path, None)
            displaced = stamp is None or not lease.known or json.dumps(path) in overwritten
            (found["displaced"] if displaced else found["changed"]).append(index)
            if stamp:
                found["stamps"].append(stamp)
            if os.path.isfile(path) and (not displaced or self._changed_since_sent(path, others)):
                found["kept"].append(index)
                lease.to_keep.add(path)
        if found["stamps"] and not lease.known:
            setup_edits.void()
        if not setup_edits.stand([f"{folder}/{request['files'][index]['name']}" for index in found["displaced"]]):
            found["displaced"] += by_setup
            found["stamps"] += filter(None, map(_stamp, by_setup.values()))
        if os.path.exists(f"{folder}/{request['inventory_name']}"):
            found["project_inode"] = os.stat(folder).st_ino
        elif not found["stamps"]:
            # With either sign the folder may be the user's own, and the controller decides whether to write in it.
            found["displaced"] = self._fill(lease, folder, request["files"], found["displaced"])
        return found

    def _remove_dropped(self, earlier: str, lease: _Lease, folder: str) -> None:
        """Each path is then noted as overwritten, so that a file which a task later makes there stays."""
        overwritten, sent = self._overwritten(earlier), self._digests_near(earlier, folder)
        dropped = [path for path in sent if path not in lease.digests and json.dumps(path) not in overwritten]
        for path in dropped:
            if os.path.isfile(path) and file_digest(path, lambda: self._link.pause(0)) == sent[path]:
                remove(path)
        self._note_writes(dict.fromkeys(dropped, ""))

    def _fill(self, lease: _Lease, folder: str, files: list[FileFacts], lacking: list[int]) -> list[int]:
        """Copy what the host has elsewhere into place, and return the positions of the files that it still lacks."""
        if not lacking:
            return []
        paths = {index: f"{folder}/{files[index]['name']}" for index in lacking}
        missing = {path: files[index] for index, path in paths.items() if not os.path.lexists(path)}
        names = [name for _, name in self._newest_first() if name != lease.file_set][:_REUSED_SETS]
        filled = reuse.fill(self._link, missing, map(self._read_digests, names), self._note_writes)
        return [index for index in lacking if paths[index] not in filled]

    def _changed_since_sent(self, path: str, overwritten: dict[str, set[str]]) -> bool:
        """Whether one of these file sets was the last to be sent to this path, and the file is no longer its own."""
        intact = (name for name in overwritten if json.dumps(path) not in overwritten[name])
        sent = {self._digests_near(name, path).get(path) for name in intact}
        try:
            return any(sent) and file_digest(path, lambda: self._link.pause(0)) not in sent
        except OSError:
            return False

    def release(self, owner: str) -> None:
        if self._held.pop(owner, None):
            self._released.add(owner)
        self._delete_released()

    def _delete_released(self) -> None:
        for owner in sorted(self._released):
            try:
                os.unlink(self._records.path(self._lease_name(owner)))
            except FileNotFoundError:
                pass
            except OSError:
                continue
            self._released.remove(owner)

    def undisturbed(self) -> list[str]:
        """The owners whose leased files are still as they were compared or copied."""
        self._delete_released()
        return [
            owner
            for owner, lease in self._held.items()
            if not os.path.exists(self._overwritten_path(lease.file_set))
            and all(_stamp(path) == stamp for path, stamp in lease.stamps.items())
        ]

    def files_of(self, owner: str, own_files: list[list[int]]) -> LeasedFiles | None:
        """`own_files` are the stamps of the user's own files, which a host with a shared home may be running."""
        lease, own = self._held.get(owner), set(map(tuple, own_files))
        if lease is None:
            return None
        paths = [path for path, stamp in lease.stamps.items() if stamp]
        own_stamps: dict[str, object] = {path: stamp for path, stamp in lease.stamps.items() if stamp in own}
        return LeasedFiles(self._overwritten_path(lease.file_set), paths, own_stamps)

    def note_write(self, path: str, digest: str) -> None:
        """Tell the file sets that want other content at this path. Call it both before and after the write."""
        self._note_writes({path: digest})

    def _note_writes(self, digests: dict[str, str]) -> None:
        if not digests:
            return
        digests = {os.path.normpath(path): digest for path, digest in digests.items()}
        prefix = os.path.commonpath(list(digests))
        for file_set in self._file_sets.names():
            wanted = self._digests_near(file_set, prefix)
            if wanted and (lost := [path for path, digest in digests.items() if wanted.get(path, digest) != digest]):
                notes = os.open(self._overwritten_path(file_set), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                with open(notes, "wb") as file:
                    file.write("".join(f"{json.dumps(path)}\n" for path in lost).encode())
        for lease in self._held.values():
            for path, digest in digests.items():
                if path in lease.to_keep and os.path.isfile(path):
                    lease.to_keep.remove(path)
                    os.replace(path, f"{path}.kept-{time.time():.3f}")
                if lease.digests.get(path) == digest:
                    lease.stamps[path] = _stamp(path)
