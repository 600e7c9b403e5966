"""What a provider's module offers, and the list of them."""

from typing import TYPE_CHECKING, Any, Protocol

from fleetctl.sources import lambda_cloud, runpod, vast
from fleetctl.sources.rentals import Json, Rental

if TYPE_CHECKING:
    from fleetctl.sources.api import Client


class Provider(Protocol):
    KEY_NAME: str

    def base_url(self) -> str: ...
    def saved_key(self) -> str | None: ...
    def recognises(self, document: object) -> bool: ...
    def page(self, document: Any) -> tuple[list[Json], object]: ...
    def rental(self, row: Json) -> Rental: ...
    async def fetch(self, client: "Client") -> list[Rental]: ...


PROVIDERS: dict[str, Provider] = {"vast": vast, "runpod": runpod, "lambda": lambda_cloud}
