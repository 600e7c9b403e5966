"""The folder that one host's files are pulled into. No file in it is ever overwritten with a different one."""

import filecmp
import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from fleetctl.errors import FleetError
from fleetctl.remote.replies import FoundFile
from fleetctl.store import pulls
from fleetctl.transport.frames import garbled


class PullFolder:
    def __init__(self, path: Path, instance: str | None) -> None:
        self.path = path
        self.kept: list[str] = []
        """The new names of the local files that were moved out of the way."""
        self._instance = instance
        self._known = pulls.read(path)
        self._learned: dict[str, pulls.Pulled] = {}

    def names_for(self, files: Sequence[FoundFile]) -> list[str]:
        """Each file gets its usual name, unless another remote file has that. Then it gets more of its remote path."""
        usual = {file.name for file in files}
        names: dict[str, None] = {}
        for file in files:
            if file.name not in names and self._may_use(file.name, file, usual=True):
                names[file.name] = None
            else:
                free = (name for name in _other_names(file) if name not in usual and name not in names)
                names[next(name for name in free if self._may_use(name, file, usual=False))] = None
        return list(names)

    def _may_use(self, name: str, file: FoundFile, usual: bool) -> bool:
        try:
            info = path_inside(self.path, name).lstat()
        except FileNotFoundError:
            return True
        except NotADirectoryError:
            if self.path.is_dir():
                return False
            raise
        if stat.S_ISDIR(info.st_mode):
            return False
        known = self._known.get(name)
        return not set(known.paths).isdisjoint(_paths_of(file)) if known else usual

    def has(self, name: str, file: FoundFile) -> bool:
        """Whether the file is here already, by its size and time."""
        try:
            info = (self.path / name).lstat()
        except OSError:
            return False
        # A file that was written within a second of the last pull may have changed since, with the same time.
        return (info.st_size, int(info.st_mtime)) == (file.size, file.mtime_s) and info.st_ctime > info.st_mtime + 2

    def confirm(self, name: str, file: FoundFile) -> None:
        """Take note of a file that is here already. If its mode has changed on the host, that change is made here."""
        known, path = self._known.get(name), self.path / name
        if (known is None or known.mode != file.mode) and not path.is_symlink():
            path.chmod(path.stat().st_mode & file.mode | file.mode & 0o700 | 0o400)
        self._learn(name, file)

    def put(self, draft: Path, name: str, file: FoundFile) -> None:
        """Rename a complete draft into place. A file there that is not an earlier copy, untouched, is kept."""
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() and not self._is_earlier_copy(name) and not filecmp.cmp(path, draft, shallow=False):
            self.kept.append(next(other for other in _numbered(name) if not os.path.lexists(self.path / other)))
            path.rename(self.path / self.kept[-1])
        draft.replace(path)
        self._learn(name, file)

    def _is_earlier_copy(self, name: str) -> bool:
        known, info = self._known.get(name), (self.path / name).lstat()
        now = (self._instance, info.st_size, int(info.st_mtime))
        return known is not None and (known.instance, known.size, known.mtime_s) == now

    def _learn(self, name: str, file: FoundFile) -> None:
        # A file that shrank while it was read is shorter than announced.
        size = (self.path / name).lstat().st_size
        pulled = pulls.Pulled(_paths_of(file), self._instance, size, file.mtime_s, file.mode)
        if pulled != self._known.get(name):
            self._learned[name] = pulled

    def save(self) -> None:
        if self._learned:
            pulls.add(self.path, self._learned)


def path_inside(folder: Path, name: str) -> Path:
    """The host chose the name, so neither the name nor a link may lead outside the folder."""
    parts = name.split("/")
    if {"", ".", ".."} & set(parts) or "\0" in name or len(name) > 4000:
        raise garbled(f"names a file outside the folder: {name[:100]}")
    path = folder.joinpath(*parts)
    if not Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(folder)):
        raise FleetError("files", f"{path.parent} is a link that leads outside {folder}", "remove the link")
    return path


def _paths_of(file: FoundFile) -> tuple[str, ...]:
    return (file.path, file.real_path) if file.real_path else (file.path,)


def _numbered(name: str) -> Iterator[str]:
    return (f"{name}.~{number}~" for number in itertools.count(1))


def _other_names(file: FoundFile) -> Iterator[str]:
    """The name with one more of its remote parent folders each time, and at last with a number."""
    name = file.name
    for parent in reversed(file.path.split("/")[1 : -len(file.name.split("/"))]):
        name = f"{parent}/{name}"
        yield name
    yield from _numbered(file.name.replace("/", "%2F"))
