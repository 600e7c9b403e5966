"""What a file or a command holds, told by its content: a list of hosts, or a provider's saved listing."""

import json
import re

from fleetctl.errors import FleetError
from fleetctl.inventory.hosts import parse_hosts
from fleetctl.model import Host
from fleetctl.sources.providers import PROVIDERS
from fleetctl.sources.rentals import Rental

_JSON_START = re.compile(r"^(?:\{|\[\s*(?:[{\]\"]|\Z))", re.MULTILINE)


def read_listing(text: str, origin: str, folder: str) -> list[Host] | list[Rental]:
    # The Vast CLI may print notices ahead of its JSON.
    if start := _JSON_START.search(text.strip()):
        return _saved_listing(text.strip()[start.start() :], origin)
    hosts: list[Host] = []
    for number, line in enumerate(text.split("\n"), 1):
        entry = re.sub(r"(^|\s)#.*", "", line).strip()
        try:
            hosts += parse_hosts(entry, folder) if entry else []
        except FleetError as error:
            raise FleetError("source", f"{origin}:{number}: {error.message}", error.fix) from None
    if not hosts:
        raise FleetError("source", f"{origin} names no hosts", "list one host a line, or write [] for none")
    return hosts


def _saved_listing(text: str, origin: str) -> list[Rental]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise FleetError("source", f"{origin} is JSON that is damaged or cut short", "save it again") from None
    provider = next((provider for provider in PROVIDERS.values() if provider.recognises(document)), None)
    if provider is None:
        fix = "save the output of `vastai show instances --raw`, or list one host a line"
        raise FleetError("source", f"{origin} is JSON, but no provider's listing", fix)
    rows, cursor = provider.page(document)
    if cursor:
        raise FleetError("source", f"{origin} is one page of a longer listing", "save the whole listing")
    return list({rental.instance: rental for rental in map(provider.rental, rows)}.values())
