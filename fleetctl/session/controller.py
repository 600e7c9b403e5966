"""What lasts from one command to the next: the inventory, the open connections and the last listing."""

from collections.abc import Callable
from typing import Self

from fleetctl import inventory as inventories
from fleetctl.clock import SYSTEM_CLOCK, Clock
from fleetctl.errors import FleetError
from fleetctl.inventory.schema import Inventory
from fleetctl.model import DEFAULT_WINDOW_S
from fleetctl.report import Problem
from fleetctl.secrets import Secrets
from fleetctl.sources import Addresses, Listing, list_hosts
from fleetctl.transport.connections import Connections

STALE_INVENTORY = "the last good inventory stays in use"


class Controller:
    def __init__(
        self,
        inventory: Inventory,
        on_progress: Callable[[int, int], None] | None = None,
        clock: Clock = SYSTEM_CLOCK,
        connections: Connections | None = None,
    ) -> None:
        self.inventory = inventory
        self.on_progress = on_progress or (lambda done, total: None)
        self.clock = clock
        self.connections = connections or Connections()
        self.listing_ttl_s = 0.0
        """How long a listing is reused. `ps --watch` sets this, so as not to ask a provider at every refresh."""
        self.window_s = DEFAULT_WINDOW_S
        """The time over which the hosts measure rates."""
        self.addresses: Addresses = {}
        self.bad_edit: Problem | None = None
        """Why the inventory could not be read again, if it could not."""
        self.woken_at: dict[str, dict[str, float]] = {}
        """By host and worker, when a backlog last had a finished worker started again, by the monotonic clock."""
        self._listing: tuple[float, Listing] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.connections.close()

    def reload(self) -> None:
        """Read the inventory and ssh's config again. After a bad edit, the last good inventory stays in use."""
        self.connections.resolver.forget()
        try:
            self.inventory, self.bad_edit = inventories.load(self.inventory.path), None
        except FleetError as error:
            self.bad_edit = Problem(error.code, f"{STALE_INVENTORY}: {error.message}", fix=error.fix)

    async def list_hosts(self, secrets: Secrets) -> Listing:
        if self._listing is None or self.clock.monotonic() - self._listing[0] >= self.listing_ttl_s:
            listing = await list_hosts(self.inventory, secrets, self.addresses)
            self._listing = self.clock.monotonic(), listing
        return self._listing[1]
