"""What the controller remembers about an inventory's pools: their verdicts, good revisions and definitions.

The hosts hold the same for themselves. This copy serves a host that has nothing yet, such as a new rental.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from msgspec import Struct

from fleetctl import files
from fleetctl.model import Verdict

FORMAT = 1


class Remembered(Struct, frozen=True):
    good: tuple[str, ...] = ()
    """The newest is last."""
    verdicts: dict[str, Verdict] = {}


class _Document(Struct):
    version: int = FORMAT
    pools: dict[str, Remembered] = {}


class StoredRevision(Struct, frozen=True):
    settings: dict[str, Any]
    tree: str | None
    """The name of its frozen files, if it has any."""
    version: int = FORMAT


class PoolStore:
    def __init__(self, inventory: Path) -> None:
        key = hashlib.sha256(os.fsencode(inventory.resolve())).hexdigest()[:16]
        self.folder = files.state_folder() / "pools" / key
        self._path = self.folder / "history.json"

    def read(self) -> dict[str, Remembered]:
        return (files.read_json(self._path, _Document, FORMAT) or _Document()).pools

    def locked(self) -> AbstractContextManager[None]:
        return files.editing(self._path)

    def update(
        self, pool: str, change: Callable[[Remembered], Remembered], revisions: Mapping[str, StoredRevision]
    ) -> Remembered:
        """The `revisions` are written under the same lock, so that `clean` never finds one before it is listed."""
        with self.locked():
            for name, revision in revisions.items():
                files.write_json(self.folder / f"{pool}+{name}.json", revision)
            pools = self.read()
            pools[pool] = change(pools.get(pool, Remembered()))
            files.write_json(self._path, _Document(pools=pools))
        return pools[pool]

    def read_revision(self, pool: str, name: str) -> StoredRevision | None:
        return files.read_json(self.folder / f"{pool}+{name}.json", StoredRevision, FORMAT)


def stored_trees() -> dict[Path, str | None]:
    """The file of each stored revision of every inventory, with its tree. Raises if one cannot be read."""
    root = files.state_folder() / "pools"
    folders = (root / key for key in files.names_in(root) if not key.startswith("."))
    paths = (folder / name for folder in folders for name in files.names_in(folder))
    found = {path: files.read_json(path, StoredRevision, FORMAT) for path in paths if path.match("[!.]*+*.json")}
    return {path: revision.tree for path, revision in found.items() if revision}
