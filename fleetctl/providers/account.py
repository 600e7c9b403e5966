"""One account with a provider: its listing, and the calls that stop and destroy its instances."""

import asyncio
import functools
import hashlib
from collections.abc import Callable

from fleetctl.providers import client
from fleetctl.providers.client import open_client
from fleetctl.providers.instance import Addresses, Answer, Instance
from fleetctl.providers.protocol import Provider

_ATTEMPTS = 4


class Account:
    def __init__(self, provider: Provider, base_url: str, key: str, key_fix: str, addresses: Addresses) -> None:
        self.base_url = base_url
        self.fingerprint = hashlib.sha256(f"{base_url} {key}".encode(errors="replace")).hexdigest()[:8]
        """It tells a later listing by the same key from one by another."""
        self._key = key
        self._provider = provider
        self._open = functools.partial(open_client, base_url, key, key_fix, addresses)

    async def instances(self) -> list[Instance]:
        async with self._open() as opened:
            return await self._provider.fetch(opened)

    def redact(self, text: str) -> str:
        return client.redact(text, self._key)

    def pause_s(self, action: str) -> float:
        """The least time between two calls."""
        return client.REQUEST_INTERVAL_S * self._provider.release_call("", action).intervals

    async def release(self, instance_id: str, action: str, in_time: Callable[[], bool]) -> Answer:
        """Stop or destroy an instance. The call is sent again only if the provider has said that it came too soon.

        `in_time` is asked just before each attempt, because this machine may have slept since the decision.
        """
        call = self._provider.release_call(instance_id, action)
        async with self._open() as opened:
            for attempt in range(_ATTEMPTS):
                await asyncio.sleep(attempt * self.pause_s(action))
                if not in_time():
                    return Answer("refused", "too much time has passed since the host was checked")
                answer = await opened.change(call)
                if answer.outcome != "too_soon":
                    return answer
        return answer._replace(outcome="refused")
