"""Listing the controller's files that a host should have, each with its digest."""

import glob
import os
import stat
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fleetctl.errors import FleetError
from fleetctl.model import LocalFile
from fleetctl.secrets.stores import default_file
from fleetctl.store.digests import cached_digests

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

Rules = list[tuple[str, "GitIgnoreSpec"]]
"""Each with the path of its folder, ending in a slash."""
Found = tuple[str, str, os.stat_result]
"""A file's name on the host, its path here, and its status."""
Identity = tuple[int, int]
"""A file's device and inode, which stay the same under every name and link."""
# Bytecode changes by itself, and would make workers outdated for nothing.
_NEVER_SENT = (".git", "__pycache__")


def _rules_of(folder: str) -> Rules:
    texts = [
        Path(path).read_text("utf-8-sig", "replace")
        for path in (f"{folder}/.git/info/exclude", f"{folder}/.gitignore")
        if os.path.isfile(path)
    ]
    if not texts:
        return []
    from pathspec import GitIgnoreSpec

    return [(os.path.join(folder, ""), GitIgnoreSpec.from_lines(text.splitlines())) for text in texts]


def _inherited_rules(folder: Path, project: Path) -> Rules:
    """The ignore rules of the parent folders, up to the top of the repository or the project, whichever is higher."""
    chain = [folder, *folder.parents]
    repository = next((above for above in chain if os.path.exists(above / ".git")), folder)
    height = max(chain.index(repository), chain.index(project) if project in chain else 0)
    return [rule for above in reversed(chain[1 : height + 1]) for rule in _rules_of(str(above))]


def _ignored(entry: os.DirEntry[str], rules: Rules) -> bool:
    path = entry.path + "/" if entry.is_dir() else entry.path
    # The closest .gitignore with a matching rule wins.
    verdicts = (spec.check_file(path.removeprefix(base)).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _walk(folder: str, prefix: str, rules: Rules, above: frozenset[Identity | None]) -> Iterator[Found]:
    identity = _identity(folder)
    if identity in above:
        return  # A link has led back to a parent folder.
    rules = rules + _rules_of(folder)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name in _NEVER_SENT or (rules and _ignored(entry, rules)):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", rules, above | {identity})
        elif entry.is_file():
            yield prefix + entry.name, entry.path, entry.stat()


def _identity(path: str | Path) -> Identity | None:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_dev, info.st_ino


def _unreadable(what: str) -> FleetError:
    return FleetError("files", f"cannot read {what}", "correct the path, or the file")


def _find(top: Path, name: str, project: Path, private: Collection[Identity]) -> list[Found]:
    """One file, or the files in a folder that git would not ignore. A folder's `private` files are left out."""
    from fleetctl.agent.transfer import MAX_FILES

    found = []
    try:
        info = top.stat()
        if stat.S_ISREG(info.st_mode):
            return [(name, str(top), info)]
        if not stat.S_ISDIR(info.st_mode):
            raise FleetError("files", f"{top} is not a regular file", "name a file or a folder")
        for file in _walk(str(top), "" if name == "." else f"{name}/", _inherited_rules(top, project), frozenset()):
            if (file[2].st_dev, file[2].st_ino) not in private:
                found.append(file)
            if len(found) > MAX_FILES:
                raise FleetError("files", f"{top} holds more than {MAX_FILES:,} files", "put data in .gitignore")
    except OSError as error:
        raise _unreadable(f"{error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise _unreadable(f"a .gitignore in {top}: {error}") from None
    return found


def _hashed(found: Sequence[Found], *cache_names: str) -> list[LocalFile]:
    try:
        with cached_digests(*cache_names) as digests:
            return [
                LocalFile(name, path, info.st_size, info.st_mode & 0o777 | 0o600, digests.of(path, info))
                for name, path, info in found
            ]
    except OSError as error:
        raise _unreadable(f"{error.filename}: {error.strerror}") from None


def files_under(top: Path, name: str, project: Path) -> list[LocalFile]:
    """A file that is to be called `name`, or the files of a folder that is."""
    return _hashed(_find(top, name, project, ()), str(top))


def _expand(entry: str, project: Path, private: Collection[Identity]) -> list[Path]:
    """The paths that an entry of `files` names. A glob leaves out the same files that a folder would."""
    entry = os.path.expanduser(entry)
    matches = [] if os.path.exists(project / entry) else glob.glob(entry, root_dir=project, recursive=True)
    if not matches:
        return [Path(os.path.normpath(project / entry))]
    paths = (project / match for match in matches if set(Path(match).parts).isdisjoint(_NEVER_SENT))
    return sorted(Path(os.path.normpath(path)) for path in paths if _identity(path) not in private)


def collect(entries: Sequence[str], project: Path, private: Collection[Path]) -> list[LocalFile]:
    """A program's `files`. Each keeps its path relative to the inventory; one from outside keeps only its last part."""
    # The inventory may lie in the config folder, beside the secrets.
    withheld = set(filter(None, map(_identity, [*private, default_file()])))
    found: dict[str, Found] = {}
    for entry in entries:
        for top in _expand(entry, project, withheld):
            name = str(top.relative_to(project)) if top.is_relative_to(project) else top.name
            for file in _find(top, name, project, withheld):
                if found.setdefault(file[0], file)[1] != file[1]:
                    raise FleetError("files", f"two of the `files` would both become {file[0]}", "rename one")
    return _hashed([found[name] for name in sorted(found)], str(project), *entries)
