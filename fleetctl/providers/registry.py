"""The list of providers, and how each one's account is found."""

import asyncio
import os

from fleetctl.inventory.schema import ProviderSource
from fleetctl.providers import lambda_cloud, runpod, vast
from fleetctl.providers.account import Account
from fleetctl.providers.instance import Addresses, Instance
from fleetctl.providers.protocol import Provider
from fleetctl.secrets import Secrets

_MODULES: tuple[Provider, ...] = (vast, runpod, lambda_cloud)
PROVIDERS = {provider.NAME: provider for provider in _MODULES}


async def _api_key(provider: Provider, secrets: Secrets) -> tuple[str, str]:
    """Find the API key. Also returns what to tell the user if the provider refuses it."""
    name = provider.KEY_NAME
    if key := os.environ.get(name, "").strip():
        return key, f"correct the variable {name}"
    if saved := provider.saved_key():
        return saved, f"correct the key that the provider's own tool saved, or set {name}"
    stored = await secrets.get([name])
    return stored[name].strip(), f"store a valid one with `fleetctl secret set {name}`"


class Accounts:
    """The providers' accounts, for one listing. Each is fetched once, since a second fetch would hit its rate limit."""

    def __init__(self, secrets: Secrets, addresses: Addresses) -> None:
        self._secrets = secrets
        self._addresses = addresses
        self._fetches: dict[tuple[str, str], asyncio.Task[list[Instance]]] = {}

    async def account(self, source: ProviderSource) -> Account:
        provider = PROVIDERS[source.type]
        return Account(provider, base_url(source), *await _api_key(provider, self._secrets), self._addresses)

    async def instances(self, source: ProviderSource) -> list[Instance]:
        # A provider has one key, so its address tells the account.
        name = source.type, base_url(source)
        if name not in self._fetches:
            self._fetches[name] = asyncio.create_task(self._fetch(source))
        return await self._fetches[name]

    async def _fetch(self, source: ProviderSource) -> list[Instance]:
        return await (await self.account(source)).instances()


def base_url(source: ProviderSource) -> str:
    return (source.url or PROVIDERS[source.type].base_url()).rstrip("/").removesuffix("/v2")
