"""Turning what a source lists into hosts: naming each one, and applying the source's `label` filter."""

import fnmatch
import re

from msgspec.structs import replace

from fleetctl.inventory.hosts import safe_name
from fleetctl.inventory.schema import Source
from fleetctl.model import Host, Login
from fleetctl.providers.instance import Instance


def to_host(entry: Instance | Host, source: Source) -> tuple[Host, bool]:
    """Return the host, and whether it matches the source's `label`."""
    label = (entry.label if isinstance(entry, Instance) else entry.name) or ""
    match = re.search(source.name_from, label) if source.name_from else None
    name = safe_name((match[1] if match.lastindex else match[0]) or "") if match else ""
    if isinstance(entry, Host):
        host = replace(entry, name=name or entry.name)
    else:
        host = Host(
            name=name or safe_name(label) or entry.rental.instance,
            routes=() if entry.unusable else entry.routes,
            internal_address=entry.internal_address,
            login=Login(user=entry.user),
            usd_per_hour=entry.usd_per_hour,
            rental=entry.rental,
            listed_gpus=f"{entry.gpu_count:g} x {entry.gpu_model}" if entry.gpu_count and entry.gpu_model else None,
            skipped=entry.unusable or (None if entry.routes else "it has no SSH address yet"),
            billed_disk=entry.billed_disk,
        )
        if entry.billed_disk:
            host = replace(host, skipped=f"{host.skipped}, and its disk is still billed")
    if source.label is None or fnmatch.fnmatchcase(label, source.label):
        return host, True
    why = f"its label does not match {source.label}" if label else f"it has no label to match {source.label}"
    return replace(host, skipped=why), False
