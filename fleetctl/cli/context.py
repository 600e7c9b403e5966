"""What an action needs in order to run: the inventory, an event loop and connections to the hosts."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from fleetctl import inventory
from fleetctl.cli.invocation import current
from fleetctl.cli.progress_bar import ProgressBar
from fleetctl.inventory.schema import Inventory

if TYPE_CHECKING:
    from fleetctl.session.controller import Controller

T = TypeVar("T")

# These commands use kept connections. The others stay connected for long, or are there to check the login.
_ONLY_READING = ("ps", "gpus", "logs", "metrics")
_CHANGING = ("top-up", "stop", "restart", "rollback", "drain", "undrain", "rebalance", "exec", "push", "pull", "clean")
_UNLESS_OPTION = {"ps": "watch", "logs": "follow", "metrics": "listen", "rebalance": "every"}


def inventory_path() -> Path:
    """Find the inventory without reading it."""
    return inventory.find(current().inventory)


def load_inventory() -> Inventory:
    loaded = inventory.load(current().inventory)
    current().loaded_inventory = loaded.path
    return loaded


def load_inventory_if_any() -> Inventory | None:
    return load_inventory() if inventory.locate(current().inventory) else None


def _use_kept_connections(controller: "Controller") -> None:
    context, loaded, connections = click.get_current_context(), controller.inventory, controller.connections
    name = context.command.name or ""
    if name not in _ONLY_READING + _CHANGING or context.params.get(_UNLESS_OPTION.get(name, "")):
        return
    if loaded.ssh.persist or any(
        entry.login.persist for entries in (loaded.hosts, loaded.sources) for entry in entries
    ):
        from fleetctl.transport.kept_client import KeptConnections

        may_prompt, only_reads = connections.ask_passphrase is not None, name in _ONLY_READING
        connections.kept = KeptConnections(connections.resolver, loaded.path, may_prompt, only_reads)


def with_controller(work: Callable[["Controller"], Awaitable[T]], label: str | None = None) -> T:
    """Run `work` in an event loop, and close the connections afterwards. A `label` turns on the progress bar."""
    from fleetctl.session.controller import Controller  # Slow to import, and `secret` and `events` need none.

    bar = ProgressBar(label)
    current().without_bar = bar.hidden

    async def main() -> T:
        async with Controller(load_inventory(), bar.update) as controller:
            if sys.stdin and sys.stdin.isatty():
                controller.connections.ask_passphrase = bar.ask_passphrase
            _use_kept_connections(controller)
            controller.window_s = current().window_s or controller.window_s
            current().loaded_inventory = controller.inventory.path
            with bar.shown():
                return await work(controller)

    return asyncio.run(main())
