"""Listing the controller's files that a host should have, each with its digest."""

import glob
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from fleetctl.errors import FleetError
from fleetctl.secrets.stores import default_file

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

Rules = list[tuple[Path, "GitIgnoreSpec"]]
Identity = tuple[int, int]
"""A file's device and inode, which stay the same under every name and link."""
# Bytecode changes by itself, and would make workers outdated for nothing.
_NEVER_SENT = (".git", "__pycache__")
_digests: dict[Path, tuple[object, str]] = {}


class LocalFile(Struct, frozen=True):
    name: str
    """Its path on the host, under the destination."""
    path: Path
    size: int
    mode: int
    digest: str

    @property
    def executable(self) -> bool:
        return bool(self.mode & 0o100)


def _rules_of(folder: Path) -> Rules:
    from pathspec import GitIgnoreSpec

    found = (path for path in (folder / ".git/info/exclude", folder / ".gitignore") if os.path.isfile(path))
    return [(folder, GitIgnoreSpec.from_lines(path.read_text("utf-8-sig", "replace").splitlines())) for path in found]


def _inherited_rules(folder: Path, project: Path) -> Rules:
    """The ignore rules of the parent folders, up to the top of the repository or the project, whichever is higher."""
    chain = [folder, *folder.parents]
    repository = next((above for above in chain if os.path.exists(above / ".git")), folder)
    height = max(chain.index(repository), chain.index(project) if project in chain else 0)
    return [rule for above in reversed(chain[1 : height + 1]) for rule in _rules_of(above)]


def _ignored(path: Path, rules: Rules) -> bool:
    slash = "/" if path.is_dir() else ""
    # The closest .gitignore with a matching rule wins.
    verdicts = (spec.check_file(path.relative_to(base).as_posix() + slash).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _walk(folder: Path, rules: Rules, above: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in above:
        return
    rules = rules + _rules_of(folder)
    for path in sorted(folder.iterdir()):
        if path.name in _NEVER_SENT or _ignored(path, rules):
            continue
        if path.is_dir():
            yield from _walk(path, rules, above | {folder.resolve()})
        elif path.is_file():
            yield path


def _describe(name: str, path: Path) -> LocalFile:
    from fleetctl.agent.transfer import file_digest

    info = path.stat()
    stamp = (info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
    if _digests.get(path, (None,))[0] != stamp:
        _digests[path] = stamp, file_digest(str(path))
    return LocalFile(name, path, info.st_size, info.st_mode & 0o777 | 0o600, _digests[path][1])


def _identity(path: Path) -> Identity | None:
    try:
        info = path.stat()
    except OSError:
        return None
    return info.st_dev, info.st_ino


def _unreadable(what: str) -> FleetError:
    return FleetError("files", f"cannot read {what}", "correct the path, or the file")


def files_under(top: Path, prefix: str, project: Path, private: Collection[Identity] = ()) -> list[LocalFile]:
    """One file, or the files in a folder that git would not ignore. A folder's `private` files are left out."""
    from fleetctl.agent.transfer import MAX_FILES

    found = []
    try:
        if not top.is_dir():
            if top.exists() and not top.is_file():
                raise FleetError("files", f"{top} is not a regular file", "name a file or a folder")
            return [_describe(prefix, top)]
        for path in _walk(top, _inherited_rules(top, project), frozenset()):
            if _identity(path) not in private:
                found.append(_describe(os.path.normpath(os.path.join(prefix, path.relative_to(top))), path))
            if len(found) > MAX_FILES:
                raise FleetError("files", f"{top} holds more than {MAX_FILES:,} files", "put data in .gitignore")
    except OSError as error:
        raise _unreadable(f"{error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise _unreadable(f"a .gitignore in {top}: {error}") from None
    return found


def _expand(entry: str, project: Path, private: Collection[Identity]) -> list[Path]:
    """The paths that an entry of `files` names. A glob leaves out the same files that a folder would."""
    entry = os.path.expanduser(entry)
    matches = [] if os.path.exists(project / entry) else glob.glob(entry, root_dir=project, recursive=True)
    if not matches:
        return [Path(os.path.normpath(project / entry))]
    paths = (project / match for match in matches if set(Path(match).parts).isdisjoint(_NEVER_SENT))
    return sorted(Path(os.path.normpath(path)) for path in paths if _identity(path) not in private)


def collect(entries: Iterable[str], project: Path, private: Collection[Path]) -> list[LocalFile]:
    """A program's `files`. Each keeps its path relative to the inventory; one from outside keeps only its last part."""
    # The inventory may lie in the config folder, beside the secrets.
    withheld = set(filter(None, map(_identity, [*private, default_file()])))
    found: dict[str, LocalFile] = {}
    for entry in entries:
        for top in _expand(entry, project, withheld):
            prefix = str(top.relative_to(project)) if top.is_relative_to(project) else top.name
            for file in files_under(top, prefix, project, withheld):
                if found.setdefault(file.name, file).path != file.path:
                    raise FleetError("files", f"two of the `files` would both become {file.name}", "rename one")
    return [found[name] for name in sorted(found)]
