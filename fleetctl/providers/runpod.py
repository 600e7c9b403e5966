"""RunPod: the pods from its v2 API. Only a pod's direct SSH is usable, because RunPod's proxy cannot run commands."""

import os
from pathlib import Path

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.inventory.hosts import is_user
from fleetctl.model import BilledDisk, Rental, Route
from fleetctl.providers.client import Client
from fleetctl.providers.instance import Call, Instance
from fleetctl.providers.rows import (
    Json,
    as_address,
    as_number,
    as_routes,
    as_text,
    instance_id,
    malformed,
    object_at,
    rows_of,
)

NAME = "runpod"
KEY_NAME = "RUNPOD_API_KEY"
_STOPPED_USD_PER_GB_HOUR = 0.20 / 720
"""The published price of a stopped pod's volume disk. The listing gives none."""


def base_url() -> str:
    return os.environ.get("RUNPOD_REST_V2_API_URL") or "https://api.runpod.io"


def saved_key() -> str | None:
    """runpodctl and RunPod's Python SDK keep the key in one file, in different places."""
    import tomllib

    path = Path("~/.runpod/config.toml").expanduser()
    try:
        config = tomllib.loads(files.read_generated(path)) if os.path.isfile(path) else {}
    except tomllib.TOMLDecodeError:
        raise FleetError("source", f"{path} is not valid TOML", f"repair it, or set {KEY_NAME}") from None
    keys = [
        *(value for name, value in config.items() if name.lower() == "apikey"),
        object_at(config, "default").get("api_key"),
    ]
    return next((key.strip() for key in keys if isinstance(key, str) and key.strip()), None)


def recognises(document: object) -> bool:
    return isinstance(document, dict) and "pods" in document


def read_page(document: Json) -> tuple[list[Json], object]:
    paging = object_at(document, "pagination")
    if paging.get("hasNextPage") and not paging.get("nextCursor"):
        raise malformed("it promises a next page, and gives no cursor")
    return rows_of(document.get("pods")), paging.get("hasNextPage") and paging["nextCursor"]


async def fetch(client: Client) -> list[Instance]:
    rows, _ = await client.pages("/v2/pods", {"limit": "1000", "includeClusterPods": "true"}, "cursor", read_page)
    instances = []
    for row in rows:
        found = to_instance(row)
        # The listing can omit a pod's address. Asking for it counts against the rate limit, so the answer is cached.
        if row.get("status") == "RUNNING" and not found.routes and _exposes_ssh(row):
            if found.rental.instance not in client.addresses:
                pod = await client.get(f"/v2/pods/{instance_id(row)}", {}, may_be_gone=True)
                if _direct_ssh(pod)[1]:
                    client.addresses[found.rental.instance] = _direct_ssh(pod)
            found = to_instance(row, client.addresses.get(found.rental.instance))
        instances.append(found)
    return instances


def release_call(instance_id: str, action: str) -> Call:
    body = {"action": "stop" if action == "stop" else "terminate"}
    return Call("POST", f"/v2/pods/{instance_id}/action", body, lambda reply: not reply or "id" in reply or None)


def _exposes_ssh(row: Json) -> bool:
    return isinstance(row.get("ports"), list) and "22/tcp" in row["ports"]


def _direct_ssh(row: Json) -> tuple[str, tuple[Route, ...]]:
    direct, ports = object_at(object_at(row, "ssh"), "direct"), object_at(row, "runtime").get("ports")
    mapped = [port for port in ports if isinstance(port, dict)] if isinstance(ports, list) else []
    ssh = next((port for port in mapped if port.get("private") == 22 and port.get("type") == "tcp"), {})
    user = as_text(direct.get("username")) or "root"
    routes = as_routes(direct.get("host"), direct.get("port")) or as_routes(ssh.get("ip"), ssh.get("public"))
    return user if is_user(user) else "root", routes


def to_instance(row: Json, address: tuple[str, tuple[Route, ...]] | None = None) -> Instance:
    user, routes = address or _direct_ssh(row)
    status, gpu = as_text(row.get("status")) or "unknown", object_at(row, "gpu")
    unusable = None if status == "RUNNING" else f"RunPod lists it as {status.lower()}"
    if not unusable and not routes and not _exposes_ssh(row):
        unusable = "no direct SSH: expose 22/tcp on the pod"
    volume_gb = as_number(object_at(object_at(row, "mounts"), "persistent").get("size"))
    return Instance(
        rental=Rental(NAME, instance_id(row)),
        label=as_text(row.get("name")),
        user=user,
        routes=routes,
        internal_address=as_address(object_at(row, "globalNetworking").get("ip")),
        unusable=unusable,
        gpu_model=as_text(gpu.get("id")),
        gpu_count=as_number(gpu.get("count", 1)),
        usd_per_hour=as_number(row.get("cost")),
        billed_disk=BilledDisk(volume_gb * _STOPPED_USD_PER_GB_HOUR) if volume_gb and status == "EXITED" else None,
        state="stopped" if status == "EXITED" else "gone" if status == "TERMINATED" else "billed",
    )
