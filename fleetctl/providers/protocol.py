"""What each provider's module must define."""

from typing import Any, Protocol

from fleetctl.providers.client import Client
from fleetctl.providers.instance import Call, Instance
from fleetctl.providers.rows import Json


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

    def release_call(self, instance_id: str, action: str) -> Call:
        """The request that carries out `stop` or `destroy`."""
