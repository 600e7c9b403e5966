"""Writing the counts that `tune` has found into the inventory's file."""

import os
import stat
from collections.abc import Sequence

from fleetctl import files
from fleetctl import inventory as inventories
from fleetctl.errors import FleetError
from fleetctl.inventory.document import parse
from fleetctl.inventory.editing import Count, with_counts
from fleetctl.inventory.schema import Inventory, read_inventory
from fleetctl.plan.groups import Group, written_count


class InventoryFile:
    """The file as it was before the trials."""

    def __init__(self, inventory: Inventory) -> None:
        self._path = inventory.path
        self._original = self._read()
        if inventories.load(self._path).pools != inventory.pools:
            raise self._changed()

    def _read(self) -> bytes:
        return files.read_bytes(self._path, inventories.MAX_INVENTORY_BYTES)

    def _changed(self) -> FleetError:
        message = f"{self._path} has changed since it was read, so no counts were written into it"
        return FleetError("inventory_changed", message, "write them yourself, or run `tune` again")

    def _edited(self, changes: Sequence[tuple[Group, int]]) -> bytes:
        data = self._original
        for group, count in changes:
            hosts = tuple(member.host.name for member in group.members) if group.split else None
            data = with_counts(data, group.pool.name, [Count(model=group.model, hosts=hosts, count=count)])
        edited = read_inventory(parse(files.unfenced(files.decode(data, str(self._path))), str(self._path)), self._path)
        pools = {pool.name: pool for pool in edited.pools}
        for group, count in changes:
            if any(written_count(pools[group.pool.name], member) != count for member in group.members):
                message = f"another key of the pool {group.pool.name} would win over the count for {group.model}"
                raise FleetError("inventory", message, f"write {count} there yourself")
        return data

    def check(self, groups: Sequence[Group]) -> None:
        """Fail now, and not after the trials, if these groups' counts could not be written."""
        path = self._path.resolve()
        if not all(os.access(part, os.W_OK) for part in (path, path.parent)):
            raise FleetError("file", f"cannot write {path}", "check its mode and its folder's, or leave out --apply")
        try:
            self._edited([(group, group.before + 1) for group in groups])
        except FleetError as error:
            raise FleetError(error.code, error.message, "leave out --apply, and write the counts yourself") from None

    def write(self, changes: Sequence[tuple[Group, int]]) -> None:
        with files.editing(self._path):
            if self._read() != self._original:
                raise self._changed()
            files.write_atomically(self._path, self._edited(changes), stat.S_IMODE(self._path.stat().st_mode))
