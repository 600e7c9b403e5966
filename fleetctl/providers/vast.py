"""Vast.ai: the instances from its v1 API, or the same rows from `vastai show instances --raw`."""

import os
from pathlib import Path

from fleetctl import files
from fleetctl.model import BilledDisk, Rental
from fleetctl.providers.client import Client
from fleetctl.providers.instance import Call, Instance
from fleetctl.providers.rows import Json, as_number, as_routes, as_text, instance_id, malformed, object_at, rows_of

NAME = "vast"
KEY_NAME = "VAST_API_KEY"


def base_url() -> str:
    return os.environ.get("VAST_URL") or "https://console.vast.ai"


def saved_key() -> str | None:
    """The key that `vastai set api-key` saved."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
    paths = (config / "vastai/vast_api_key", Path("~/.vast_api_key").expanduser())
    return next(filter(None, (files.read_generated(path).strip() for path in paths if os.path.isfile(path))), None)


def recognises(document: object) -> bool:
    if isinstance(document, list):
        return all(isinstance(row, dict) and "actual_status" in row for row in document)
    return isinstance(document, dict) and "instances" in document


def read_page(document: Json | list[Json]) -> tuple[list[Json], object]:
    """The rows of one page, and the cursor of the next page if there is one."""
    if isinstance(document, list):
        return rows_of(document), None
    if document.get("success") is False:
        raise malformed("Vast says that the request failed")
    empty = document.get("instances") is None and document.get("total_instances") == 0
    return [] if empty else rows_of(document.get("instances")), document.get("next_token")


async def fetch(client: Client) -> list[Instance]:
    query = {"limit": "25", "order_by": '[{"col":"id","dir":"asc"}]'}
    rows, last = await client.pages("/api/v1/instances/", query, "after_token", read_page)
    total = last.get("total_instances")
    if isinstance(total, int) and len(rows) < total:
        raise malformed(f"it has {len(rows)} of {total} instances")
    return [to_instance(row) for row in rows]


def release_call(instance_id: str, action: str) -> Call:
    def succeeded(reply: Json) -> bool | None:
        return reply["success"] if isinstance(reply.get("success"), bool) else None

    path = f"/api/v0/instances/{instance_id}/"
    return (
        Call("PUT", path, {"state": "stopped"}, succeeded)
        if action == "stop"
        else Call("DELETE", path, {}, succeeded, 3)
    )


def to_instance(row: Json) -> Instance:
    status = as_text(row.get("actual_status")) or "provisioning"
    mapped = object_at(row, "ports").get("22/tcp")
    first = mapped[0] if isinstance(mapped, list) and mapped and isinstance(mapped[0], dict) else {}
    direct = as_routes(row.get("public_ipaddr"), first.get("HostPort"))
    # In a Jupyter image the listed proxy port is Jupyter's, and sshd has the next one.
    proxy = as_routes(row.get("ssh_host"), row.get("ssh_port"), offset=int("jupyter" in str(row.get("image_runtype"))))
    ended, meant_to_run = status in ("stopped", "exited"), row.get("intended_status") == "running"
    return Instance(
        rental=Rental(NAME, instance_id(row)),
        label=as_text(row.get("label")),
        user="root",
        routes=direct + proxy,
        unusable=None if status == "running" else f"Vast lists it as {status}",
        gpu_model=as_text(row.get("gpu_name")),
        gpu_count=as_number(row.get("num_gpus")),
        usd_per_hour=as_number(row.get("dph_total")),
        billed_disk=BilledDisk(as_number(row.get("storage_total_cost"))) if ended else None,
        state="billed" if not ended else "exited" if meant_to_run else "stopped",
    )
