"""What an action needs in order to run: the inventory, an event loop and connections to the hosts."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fleetctl import inventory
from fleetctl.cli.invocation import current
from fleetctl.cli.progress_bar import ProgressBar
from fleetctl.inventory.schema import Inventory

if TYPE_CHECKING:
    from fleetctl.session.controller import Controller

T = TypeVar("T")


def inventory_path() -> Path:
    """Find the inventory without reading it."""
    return inventory.find(current().inventory)


def load_inventory() -> Inventory:
    loaded = inventory.load(current().inventory)
    current().loaded_inventory = loaded.path
    return loaded


def load_inventory_if_any() -> Inventory | None:
    return load_inventory() if inventory.locate(current().inventory) else None


def with_controller(work: Callable[["Controller"], Awaitable[T]], label: str | None = None) -> T:
    """Run `work` in an event loop, and close the connections afterwards. A `label` turns on the progress bar."""
    from fleetctl.session.controller import Controller  # Slow to import, and `secret` and `events` need none.

    bar = ProgressBar(label)
    current().without_bar = bar.hidden

    async def main() -> T:
        async with Controller(load_inventory(), bar.update) as controller:
            if sys.stdin and sys.stdin.isatty():
                controller.connections.ask_passphrase = bar.ask_passphrase
            controller.window_s = current().window_s or controller.window_s
            current().loaded_inventory = controller.inventory.path
            with bar.shown():
                return await work(controller)

    return asyncio.run(main())
