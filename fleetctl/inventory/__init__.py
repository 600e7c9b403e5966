"""Finding and reading the inventory. Every error in it is reported with its file and line."""

import contextlib
import os
from pathlib import Path

from fleetctl import files
from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory.document import parse
from fleetctl.inventory.schema import Inventory, read_inventory

MAX_INVENTORY_BYTES = 8 << 20


def locate(given: str | os.PathLike[str] | None) -> Path | None:
    """The inventory's path: the given one, else FLEETCTL_INVENTORY, else a default place that has one, else None."""
    named = given or os.environ.get("FLEETCTL_INVENTORY")
    if named:
        return Path(os.path.expanduser(named))
    usual = (Path("inventory.yaml"), files.config_folder() / "inventory.yaml")
    return next((path for path in usual if os.path.exists(path)), None) or _in_the_repository()


def _in_the_repository() -> Path | None:
    """The nearest one above, within the git repository. Another user's could run anything, and is passed over."""
    with contextlib.suppress(OSError):
        here = Path.cwd()
        root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
        for path in (folder / "inventory.yaml" for folder in here.parents if folder.is_relative_to(root)):
            if path.exists() and path.stat().st_uid == os.getuid():
                return path
    return None


def find(given: str | os.PathLike[str] | None) -> Path:
    path = locate(given)
    if path is None:
        raise UsageError(
            "inventory",
            f"there is no inventory.yaml here or in {files.config_folder()}",
            "write one with `fleetctl init`, or name one with -i",
        )
    return path


def load(given: str | os.PathLike[str] | None = None) -> Inventory:
    path = find(given)
    try:
        text = files.read_text(path, MAX_INVENTORY_BYTES)
    except FleetError as error:
        raise UsageError("inventory", error.message, error.fix) from None
    return read_inventory(parse(text, str(path)), Path(os.path.abspath(path)))
