"""Each pool's files and revision, as they are on the controller now."""

from collections.abc import Callable, Iterable

from fleetctl.errors import FleetError
from fleetctl.inventory.pool import Pool
from fleetctl.model import LocalFile
from fleetctl.report import Problem


class PoolFiles:
    def __init__(self, pools: Iterable[Pool], read_files: Callable[[Pool], list[LocalFile]]) -> None:
        self.files: dict[str, list[LocalFile]] = {}
        self.revisions: dict[str, str] = {}
        """The part of each revision's name that all hosts share."""
        self.unreadable: dict[str, Problem] = {}
        """While a pool's files cannot be read, none of its workers starts, and none counts as outdated."""
        for pool in pools:
            try:
                files = self.files[pool.name] = read_files(pool)
            except FleetError as error:
                self.unreadable[pool.name] = error.problem()
            else:
                self.revisions[pool.name] = pool.revision([(file.name, file.digest, file.executable) for file in files])
