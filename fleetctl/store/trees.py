"""Frozen copies of programs' files, in `revisions/` in the state folder.

Each content is stored once, under its digest, in `objects/`. A *tree* in `trees/` lists the names, modes and digests
of one set of files, and is named by the hash of that list. Nothing that is stored is ever changed.
"""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.model import LocalFile

FORMAT = 1
_UNTOUCHED_NS = 10**18
"""The mtime that an object is given once its digest has been checked. Any write to it changes that."""


def folder() -> Path:
    return files.state_folder() / "revisions"


def _text(listed: Sequence[LocalFile]) -> str:
    return json.dumps({"version": FORMAT, "files": [(f.name, f.size, f.mode, f.digest) for f in listed]})


def _name(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def name_of(listed: Sequence[LocalFile]) -> str:
    """The name that `freeze` would return."""
    return _name(_text(listed).encode())


def stored_copies(listed: Sequence[LocalFile]) -> list[LocalFile]:
    """The same files, each with the path of its frozen copy."""
    objects = f"{folder()}/objects"
    return [LocalFile(f.name, f"{objects}/{f.digest[:2]}/{f.digest}", f.size, f.mode, f.digest) for f in listed]


def freeze(listed: Sequence[LocalFile]) -> str:
    """Store the contents that are not stored yet, or are damaged, and return the name of the tree."""
    for file, stored in zip(listed, stored_copies(listed), strict=True):
        if not _is_intact(stored):
            _store(file, stored.path)
    text = _text(listed)
    path = folder() / "trees" / f"{_name(text.encode())}.json"
    if _read(path) != text.encode():
        files.write_private(path, text)
    return path.stem


def load(name: str) -> list[LocalFile]:
    """A tree's files, each with the path of its frozen copy. Raises if any part is missing or damaged."""
    stored = stored_copies([LocalFile(file, "", size, mode, digest) for file, size, mode, digest in _rows(name)])
    for file in stored:
        if not _is_intact(file):
            how = "damaged" if os.path.exists(file.path) else "missing"
            raise _damaged(f"its copy of {file.name}, {file.path}, is {how}")
    return stored


def exists(name: str) -> bool:
    return (folder() / "trees" / f"{name}.json").exists()


def digests_of(name: str) -> set[str]:
    """The contents that a tree refers to. Raises if it cannot be read."""
    return {digest for *_, digest in _rows(name)}


def _rows(name: str) -> list[tuple[str, int, int, str]]:
    path = folder() / "trees" / f"{name}.json"
    text = _read(path)
    if text is None or _name(text) != name:
        raise _damaged(f"the list of its files, {path}, is {'missing' if text is None else 'damaged'}")
    tree = json.loads(text)
    if tree["version"] > FORMAT:
        raise files.newer_format(path, tree["version"], FORMAT)
    return list(tree["files"])


def _damaged(what: str) -> FleetError:
    return FleetError("revision", f"a frozen revision cannot be used: {what}", "restore that file from a backup")


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return None


def _is_intact(stored: LocalFile) -> bool:
    try:
        info = os.stat(stored.path)
        return info.st_size == stored.size and (
            info.st_mtime_ns == _UNTOUCHED_NS or _verify(stored.path, stored.digest)
        )
    except OSError:
        return False


def _verify(path: str, digest: str) -> bool:
    from fleetctl.agent.transfer import file_digest

    if file_digest(path) != digest:
        return False
    os.utime(path, ns=(_UNTOUCHED_NS, _UNTOUCHED_NS))
    return True


def _store(file: LocalFile, path: str) -> None:
    draft = f"{path}.{os.getpid()}"
    try:
        folder().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder().mkdir(mode=0o700, exist_ok=True)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        shutil.copyfile(file.path, draft)
        if not _verify(draft, file.digest):
            raise FleetError("files", f"{file.path} changed while it was being frozen", "run the command again")
        os.replace(draft, path)
    except OSError as error:
        fix = f"check that file, and the free space in {folder()}"
        raise FleetError("files", f"cannot freeze {file.path}: {error.strerror}", fix) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
