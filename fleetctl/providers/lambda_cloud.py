"""Lambda Cloud: the instances from its v1 API."""

import os
import re
from pathlib import Path

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.model import Rental
from fleetctl.providers.client import Client
from fleetctl.providers.instance import Call, Instance
from fleetctl.providers.rows import Json, as_address, as_number, as_routes, as_text, instance_id, object_at, rows_of

NAME = "lambda"
KEY_NAME = "LAMBDA_API_KEY"


def base_url() -> str:
    return "https://cloud.lambda.ai"


def saved_key() -> str | None:
    """Lambda has no CLI of its own, so this reads the key that SkyPilot saved."""
    path = Path("~/.lambda_cloud/lambda_keys").expanduser()
    found = re.search(r"(?m)^\s*api_key\s*=\s*(\S+)", files.read_text(path)) if os.path.isfile(path) else None
    return found[1] if found else None


def recognises(document: object) -> bool:
    return isinstance(document, dict) and "data" in document


def read_page(document: Json) -> tuple[list[Json], object]:
    return rows_of(document.get("data")), document.get("page_token")


async def fetch(client: Client) -> list[Instance]:
    rows, _ = await client.pages("/api/v1/instances", {}, "page_token", read_page)
    return [to_instance(row) for row in rows]


def release_call(instance_id: str, action: str) -> Call:
    """Lambda has no stop. A stop must never become a destroy, so it is refused here too."""
    if action != "destroy":
        raise FleetError("usage", "Lambda cannot stop an instance", "destroy it instead")

    def succeeded(reply: Json) -> bool | None:
        rows = object_at(reply, "data").get("terminated_instances")
        return (
            any(isinstance(row, dict) and row.get("id") == instance_id for row in rows)
            if isinstance(rows, list)
            else None
        )

    return Call("POST", "/api/v1/instance-operations/terminate", {"instance_ids": [instance_id]}, succeeded)


def to_instance(row: Json) -> Instance:
    status, kind = as_text(row.get("status")) or "unknown", object_at(row, "instance_type")
    cents = as_number(kind.get("price_cents_per_hour"))
    return Instance(
        rental=Rental(NAME, instance_id(row)),
        label=as_text(row.get("name")),
        user="ubuntu",
        routes=as_routes(row.get("ip"), 22),
        internal_address=as_address(row.get("private_ip")),
        unusable=None if status == "active" else f"Lambda lists it as {status}",
        gpu_model=as_text(kind.get("gpu_description")),
        gpu_count=as_number(object_at(kind, "specs").get("gpus")),
        usd_per_hour=None if cents is None else cents / 100,
        state="gone" if status in ("terminating", "terminated") else "billed",
    )
