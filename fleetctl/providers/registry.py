"""The list of providers, what each provider's module must define, and how one is asked for its instances."""

import asyncio
import os
from typing import Any, Protocol

from fleetctl.inventory.schema import ProviderSource
from fleetctl.providers import lambda_cloud, runpod, vast
from fleetctl.providers.client import Client, open_client
from fleetctl.providers.instance import Addresses, Instance
from fleetctl.providers.rows import Json
from fleetctl.secrets import Secrets


class Provider(Protocol):
    NAME: str
    """The source's `type` in the inventory. Pinned host keys and stored jobs hold it, so it must never change."""
    KEY_NAME: str
    """The environment variable, and the secret, that holds the API key."""

    def base_url(self) -> str:
        """The API's address, for a source that has no `url`."""

    def saved_key(self) -> str | None:
        """The API key that the provider's own tool saved on this machine, if there is one."""

    def recognises(self, document: object) -> bool:
        """Whether JSON from a file or a command is this provider's listing."""

    def read_page(self, document: Any) -> tuple[list[Json], object]:
        """The rows of one page of a listing, and the cursor of the next page if there is one."""

    def to_instance(self, row: Json) -> Instance:
        """Convert one row of a listing."""

    async def fetch(self, client: Client) -> list[Instance]:
        """Ask the API for all of the account's instances."""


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

    async def instances(self, source: ProviderSource) -> list[Instance]:
        provider = PROVIDERS[source.type]
        # A provider has one key, so its address tells the account.
        base_url = (source.url or provider.base_url()).rstrip("/").removesuffix("/v2")
        if (source.type, base_url) not in self._fetches:
            self._fetches[source.type, base_url] = asyncio.create_task(self._fetch(provider, base_url))
        return await self._fetches[source.type, base_url]

    async def _fetch(self, provider: Provider, base_url: str) -> list[Instance]:
        key, key_fix = await _api_key(provider, self._secrets)
        async with open_client(base_url, key, key_fix, self._addresses) as client:
            return await provider.fetch(client)
