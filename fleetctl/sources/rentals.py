"""A provider's machine, reduced to the few fields that we use. Raw rows hold secrets, and go no further."""

import fnmatch
import re
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.errors import FleetError
from fleetctl.inventory.hosts import is_address, safe_name
from fleetctl.inventory.schema import Source
from fleetctl.model import Host, Login, Route
from fleetctl.text import plain

Json = dict[str, Any]
Addresses = dict[str, tuple[str, tuple[Route, ...]]]
"""Users and routes that took a request of their own to learn, by instance."""


class Rental(Struct, frozen=True, kw_only=True):
    instance: str
    label: str | None
    user: str
    routes: tuple[Route, ...]
    unusable: str | None
    gpu_model: str | None
    gpu_count: float | None
    usd_per_hour: float | None


def malformed(what: str) -> FleetError:
    return FleetError("source", f"the listing is not whole: {what}", "try again, and check the source's `url`")


def rows_of(value: object) -> list[Json]:
    if not isinstance(value, list) or not all(isinstance(row, dict) and instance_id(row) for row in value):
        raise malformed("its rows are missing, or lack ids")
    return value


def instance_id(row: Json) -> str:
    return safe_name(str(row["id"])) if isinstance(row.get("id"), int | str) else ""


def inner(row: Json, key: str) -> Json:
    value = row.get(key)
    return value if isinstance(value, dict) else {}


def text(value: object) -> str | None:
    if not isinstance(value, str):
        return None
    return plain(value.strip())[:200] or None


def number(value: object) -> float | None:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e9:
        return float(value)
    return None


def route(address: object, port: object, offset: int = 0) -> tuple[Route, ...]:
    """A route if both halves are sound, since they end up as arguments of ssh."""
    name, digits = text(address), str(port).strip()
    if name and is_address(name) and re.fullmatch(r"[0-9]{1,5}", digits) and 0 < int(digits) <= 65535 - offset:
        return (Route(name, int(digits) + offset),)
    return ()


def to_host(entry: Rental | Host, source: Source) -> tuple[Host, bool]:
    """The host, and whether the source's `label` lets it in."""
    label = (entry.label if isinstance(entry, Rental) else entry.name) or ""
    match = re.search(source.name_from, label) if source.name_from else None
    name = safe_name((match[1] if match.lastindex else match[0]) or "") if match else ""
    if isinstance(entry, Host):
        host = replace(entry, name=name or entry.name)
    else:
        host = Host(
            name=name or safe_name(label) or entry.instance,
            routes=() if entry.unusable else entry.routes,
            login=Login(user=entry.user),
            usd_per_hour=entry.usd_per_hour,
            instance=entry.instance,
            listed_gpus=f"{entry.gpu_count:g} x {entry.gpu_model}" if entry.gpu_count and entry.gpu_model else None,
            skipped=entry.unusable or (None if entry.routes else "it has no SSH address yet"),
        )
    if source.label is None or fnmatch.fnmatchcase(label, source.label):
        return host, True
    why = f"its label does not match {source.label}" if label else f"it has no label to match {source.label}"
    return replace(host, skipped=why), False
