"""A rented machine as its provider lists it, reduced to the fields that fleetctl uses, and calls that end it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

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
    internal_address: str | None = None
    """Its address in the provider's private network."""
    unusable: str | None
    """Why the machine cannot be used now, such as that it is stopped."""
    gpu_model: str | None
    gpu_count: float | None
    usd_per_hour: float | None
    billed_disk: BilledDisk | None = None
    state: Literal["billed", "exited", "stopped", "gone"] = "billed"
    """An instance has `exited` if its container has ended though nobody has stopped it.

    It may be billed, or start again by itself, as one does that was outbid or waits for its GPUs.
    """


class Call(NamedTuple):
    method: str
    path: str
    body: dict[str, Any] | None
    succeeded: Callable[[dict[str, Any]], bool | None]
    """What a reply with a status of 2xx says. None if it does not say."""
    intervals: int = 1
    """How many request intervals the provider wants between two such calls."""


class Answer(NamedTuple):
    outcome: Literal["accepted", "refused", "too_soon", "unclear"]
    """Only after `refused` and `too_soon` is it certain that nothing has happened."""
    detail: str
    fix: str | None = None
