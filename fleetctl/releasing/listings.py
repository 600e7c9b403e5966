"""Fresh listings for many releases at once. Those that ask at the same time share one, to spare the rate limit."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, NamedTuple, TypeVar

from fleetctl.errors import FleetError
from fleetctl.inventory.schema import Inventory, ProviderSource
from fleetctl.model import Host, Rental
from fleetctl.providers.account import Account
from fleetctl.providers.instance import Instance
from fleetctl.providers.registry import Accounts
from fleetctl.session.session import Session
from fleetctl.sources import Listing, list_hosts

T = TypeVar("T")


class _Shared(Generic[T]):
    """Each caller gets the result of a fetch that began after it asked."""

    def __init__(self, fetch: Callable[[], Awaitable[T]]) -> None:
        self._fetch = fetch
        self._turn = asyncio.Lock()
        self._begun = 0
        self._latest: tuple[int, T | FleetError] | None = None

    async def get(self) -> T:
        asked_after = self._begun
        async with self._turn:
            if self._latest is None or self._latest[0] <= asked_after:
                self._begun += 1
                try:
                    self._latest = self._begun, await self._fetch()
                except FleetError as error:
                    self._latest = self._begun, error
            result = self._latest[1]
        if isinstance(result, FleetError):
            raise result
        return result


class Fresh(NamedTuple):
    """A rental as it is listed now."""

    account: Account
    instance: Instance | None
    host: Host | None


class Listings:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._fleet = _Shared(self._list_fleet)
        self._by_account: dict[str, _Shared[list[Instance]]] = {}

    def _accounts(self) -> Accounts:
        return Accounts(self._session.secrets, {})

    async def _list_fleet(self) -> tuple[Listing, Accounts]:
        accounts = self._accounts()
        return await list_hosts(self._session.inventory, self._session.secrets, {}, accounts), accounts

    async def fresh(self, host: Host) -> Fresh:
        """Fails if any source of the inventory does."""
        assert host.rental
        listing, accounts = await self._fleet.get()
        if listing.problems:
            raise FleetError("source", listing.problems[0].message, listing.problems[0].fix)
        source = source_of(self._session.inventory, host, host.rental)
        instance = _find(await accounts.instances(source), host.rental)
        listed = next(
            (other for other in listing.hosts if (other.name, other.rental) == (host.name, host.rental)), None
        )
        return Fresh(await accounts.account(source), instance, listed)

    async def account(self, provider: str, url: str) -> Account:
        return await self._accounts().account(ProviderSource(type=provider, url=url))

    async def instance(self, account: Account, rental: Rental) -> Instance | None:
        shared = self._by_account.setdefault(account.fingerprint, _Shared(account.instances))
        return _find(await shared.get(), rental)


def _find(instances: list[Instance], rental: Rental) -> Instance | None:
    return next((instance for instance in instances if instance.rental == rental), None)


def source_of(inventory: Inventory, host: Host, rental: Rental) -> ProviderSource:
    """A host that no provider's source has listed belongs to the inventory's first account with that provider."""
    urls = (s.url for s in inventory.sources if isinstance(s, ProviderSource) and s.type == rental.provider)
    return ProviderSource(
        type=rental.provider, url=host.api_url if host.source == rental.provider else next(urls, None)
    )
