"""What the controller remembers about an inventory's pools: their verdicts, good revisions and definitions.

The hosts hold the same for themselves. This copy serves a host that has nothing yet, such as a new rental.
"""

import hashlib
import os
from collections.abc import Callable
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
        self._folder = files.state_folder() / "pools" / key
        self._path = self._folder / "history.json"

    def read(self) -> dict[str, Remembered]:
        return (files.read_json(self._path, _Document, FORMAT) or _Document()).pools

    def update(self, pool: str, change: Callable[[Remembered], Remembered]) -> Remembered:
        with files.editing(self._path):
            pools = self.read()
            pools[pool] = change(pools.get(pool, Remembered()))
            files.write_json(self._path, _Document(pools=pools))
        return pools[pool]

    def read_revision(self, pool: str, name: str) -> StoredRevision | None:
        return files.read_json(self._folder / f"{pool}+{name}.json", StoredRevision, FORMAT)

    def write_revision(self, pool: str, name: str, revision: StoredRevision) -> None:
        files.write_json(self._folder / f"{pool}+{name}.json", revision)
