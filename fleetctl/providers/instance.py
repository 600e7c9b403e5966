"""A rented machine as its provider lists it, reduced to the fields that fleetctl uses."""

from msgspec import Struct

from fleetctl.model import BilledDisk, Rental, Route

Addresses = dict[str, tuple[str, tuple[Route, ...]]]
"""A cache of the SSH users and routes that took an extra request to learn, keyed by `Rental.instance`."""


class Instance(Struct, frozen=True, kw_only=True):
    """A provider's raw rows can hold secrets, so only these fields leave the provider's module."""

    rental: Rental
    label: str | None
    user: str
    routes: tuple[Route, ...]
    unusable: str | None
    """Why the machine cannot be used now, such as that it is stopped."""
    gpu_model: str | None
    gpu_count: float | None
    usd_per_hour: float | None
    billed_disk: BilledDisk | None = None
