"""Merging the files of many hosts into one folder on the controller, so that no content is lost.

A file here is replaced only if it is this job's own copy of the same file on the host, and nobody has touched it. Of
any other two that differ, the newer has the name and the older is beside it as NAME.~1~.
"""

import asyncio
import contextlib
import itertools
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from fleetctl import files
from fleetctl.agent.transfer import file_digest
from fleetctl.remote.replies import FoundOutput
from fleetctl.store.collected import Collected, Copy
from fleetctl.text import encodable


class Merge:
    """One fetch from one folder of a host."""

    def __init__(self, record: Collected, origin: str) -> None:
        self._record = record
        self._origin = origin
        self.kept: list[Path] = []
        """The new names of the files that had to give way to another."""
        self.touched: set[Path] = set()
        """The copies that may not be on the disk yet."""

    def _copies(self, path: Path) -> dict[str, Copy]:
        return self._record.copies.setdefault(encodable(str(path)), {})

    def knows(self, path: Path, output: FoundOutput) -> bool:
        """Whether this state of the file has been fetched before. Its copy may have been edited since."""
        copy = self._copies(path).get(self._origin)
        return copy is not None and copy.stamp == output.stamp and path.is_file()

    async def has(self, path: Path, output: FoundOutput, digest: str) -> bool:
        """Whether the content is here already. If it is, that is recorded."""
        versions = _versions(path)
        if versions and output.mtime_ns > path.lstat().st_mtime_ns and not self._gave_way(path, digest):
            versions = [path]  # An equal file under a number does not give it the name that is its due.
        for version in versions:
            info = version.lstat()
            # A link is no copy, since it may lead to a mount of the host itself.
            is_alike = stat.S_ISREG(info.st_mode) and info.st_size == output.file.size
            if is_alike and await asyncio.to_thread(file_digest, str(version)) == digest:
                earlier = self._copies(path).get(self._origin)
                written = earlier.written if earlier and earlier.written == _identity(info) else None
                self._copies(path)[self._origin] = Copy(output.stamp, digest, written)
                self.touched.add(version)
                return True
        return False

    def _gave_way(self, path: Path, digest: str) -> bool:
        earlier = self._copies(path).get(self._origin)
        return earlier is not None and earlier.digest == digest

    def put(self, draft: Path, path: Path, output: FoundOutput, digest: str) -> None:
        """Rename a complete draft into place."""
        path.parent.mkdir(parents=True, exist_ok=True)
        os.utime(draft, ns=(output.mtime_ns, output.mtime_ns))
        # Another job may be collecting into the same folder.
        with files.editing(path):
            versions, own = _versions(path), self._own_copy(path)
            place, spare = path, own or _numbered(path, len(versions))
            if versions and own != path:
                if path.is_dir() or path.lstat().st_mtime_ns > output.mtime_ns:
                    place = spare
                else:
                    path.replace(spare)
                self.kept += [] if own else [spare]
            draft.replace(place)
        self._copies(path)[self._origin] = Copy(output.stamp, digest, _identity(place.lstat()))
        self.touched.add(place)

    def _own_copy(self, path: Path) -> Path | None:
        """The copy that may be replaced. One that also stands for another host's equal file may not."""
        copies = self._copies(path)
        earlier = copies.get(self._origin)
        if earlier is None or sum(copy.digest == earlier.digest for copy in copies.values()) > 1:
            return None
        return next((version for version in _versions(path) if _identity(version.lstat()) == earlier.written), None)


def _identity(info: os.stat_result) -> tuple[int, int, int]:
    return info.st_ino, info.st_size, info.st_mtime_ns


def _numbered(path: Path, number: int) -> Path:
    return path.with_name(f"{path.name}.~{number}~") if number else path


def _versions(path: Path) -> list[Path]:
    """The path and its numbered neighbours, up to the first number that is free."""
    return list(itertools.takewhile(os.path.lexists, (_numbered(path, number) for number in itertools.count())))


def flush(paths: Iterable[Path]) -> None:
    """The folders are flushed too, or a power cut could lose the files' names. Some file systems cannot do that."""
    folders = set[Path]()
    for path in paths:
        _sync(path)
        folders.update(path.parents)
    for folder in folders:
        with contextlib.suppress(OSError):
            _sync(folder)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
