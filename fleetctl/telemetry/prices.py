"""What a part of a host costs."""

from fleetctl.model import Host, Snapshot
from fleetctl.plan.slots import Slot


def price_of_slot(host: Host, snapshot: Snapshot | None, slot: Slot) -> float | None:
    """Dollars an hour. A host's price is shared equally among its GPUs, and a `per_host` pool bears all of it."""
    price, gpus = host.usd_per_hour, snapshot.gpus if snapshot else None
    if price is None:
        return None
    return price * len(slot.gpus) / len(gpus) if gpus and slot.model else price
