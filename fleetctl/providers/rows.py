"""Reading values from a provider's JSON, in which any field may be missing or have the wrong type."""

import re
from typing import Any

from fleetctl.errors import FleetError
from fleetctl.inventory.hosts import is_address, safe_name
from fleetctl.model import Route
from fleetctl.text import plain

Json = dict[str, Any]


def malformed(what: str) -> FleetError:
    return FleetError("source", f"the listing is not whole: {what}", "try again, and check the source's `url`")


def rows_of(value: object) -> list[Json]:
    if not isinstance(value, list) or not all(isinstance(row, dict) and instance_id(row) for row in value):
        raise malformed("its rows are missing, or lack ids")
    return value


def instance_id(row: Json) -> str:
    return safe_name(str(row["id"])) if isinstance(row.get("id"), int | str) else ""


def object_at(row: Json, key: str) -> Json:
    value = row.get(key)
    return value if isinstance(value, dict) else {}


def as_text(value: object) -> str | None:
    if not isinstance(value, str):
        return None
    return plain(value.strip())[:200] or None


def as_number(value: object) -> float | None:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e9:
        return float(value)
    return None


def as_address(value: object) -> str | None:
    text = as_text(value)
    return text if text and is_address(text) else None


def as_routes(address: object, port: object, offset: int = 0) -> tuple[Route, ...]:
    """One route, or none if the address or the port is invalid.

    They are checked because they become ssh's arguments.
    """
    name, digits = as_text(address), str(port).strip()
    if name and is_address(name) and re.fullmatch(r"[0-9]{1,5}", digits) and 0 < int(digits) <= 65535 - offset:
        return (Route(name, int(digits) + offset),)
    return ()
