"""Calls to release a rental that no listing has confirmed yet. Each is stored before it is made."""

import contextlib
import hashlib
import os
from pathlib import Path

from msgspec import Struct

from fleetctl import files
from fleetctl.model import Rental

FORMAT = 1


class Pending(Struct, frozen=True, kw_only=True):
    version: int = FORMAT
    host: str
    rental: Rental
    action: str
    account: str
    """The fingerprint of the key whose listing showed the instance."""
    url: str
    token: str
    """It names the hold on the host."""
    at: float
    accepted: bool = False


class PendingReleases:
    def __init__(self, inventory: Path) -> None:
        name = hashlib.sha256(os.fsencode(inventory.resolve())).hexdigest()[:16]
        self._folder = files.state_folder() / "releases" / name

    def _path(self, rental: Rental) -> Path:
        return self._folder / f"{rental.instance}.json"

    def get(self, rental: Rental) -> Pending | None:
        return files.read_json(self._path(rental), Pending, FORMAT)

    def all(self) -> list[Pending]:
        return list(
            filter(None, (files.read_json(path, Pending, FORMAT) for path in sorted(self._folder.glob("[!.]*.json"))))
        )

    def put(self, pending: Pending) -> None:
        files.write_json(self._path(pending.rental), pending)

    def remove(self, rental: Rental) -> bool:
        """Returns whether it was removed. Another command may have done that first, and reported the outcome."""
        with contextlib.suppress(OSError):
            self._path(rental).unlink()
            return True
        return False
