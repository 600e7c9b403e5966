"""What the readers of host lists share: errors that name a line, size limits, and removing duplicates."""

import re

from msgspec.structs import replace

from fleetctl.errors import FleetError
from fleetctl.inventory.hosts import MAX_RANGE, parse_hosts
from fleetctl.model import Host

MAX_MENTIONS = 20 * MAX_RANGE
"""A file may name one host many times, such as once for each of its groups or CPU cores."""


def error_at(where: str, cause: str, fix: str | None) -> FleetError:
    return FleetError("source", f"{where}: {cause}", fix)


def check_totals(hosts: int, mentions: int, where: str) -> None:
    if hosts > MAX_RANGE:
        raise error_at(where, f"this makes more than {MAX_RANGE:,} hosts", "check the ranges")
    if mentions > MAX_MENTIONS:
        raise error_at(where, f"hosts are named more than {MAX_MENTIONS:,} times", "check the ranges")


def hosts_at(entry: str, where: str, folder: str) -> list[Host]:
    try:
        return parse_hosts(entry, folder)
    except FleetError as error:
        # An entry with several parts may be `host:port:user:password`, so it is not quoted.
        several = re.search(r"[\s:,;|=]", entry)
        cause = re.sub(r"""^(['"]).*\1""", "what is written here", error.message) if several else error.message
        raise error_at(where, cause, error.fix) from None


def port_at(text: str, where: str) -> int:
    # pandas writes 22 as 22.0 if the column has an empty cell.
    match = re.fullmatch(r"([0-9]{1,5})(\.0+)?", text)
    if not match or not 1 <= int(match[1]) <= 65535:
        raise error_at(where, "the port is not a number from 1 to 65535", "correct it, or leave it out")
    return int(match[1])


class UniqueHosts:
    """Collects hosts. A host that is added twice is kept once, with the tags of both entries."""

    def __init__(self) -> None:
        self._hosts: dict[Host, Host] = {}
        self._mentions = 0

    def add(self, host: Host, where: str) -> None:
        key = replace(host, tags=())
        self._hosts[key] = replace(host, tags=tuple(dict.fromkeys(self._hosts.get(key, key).tags + host.tags)))
        self._mentions += 1
        check_totals(len(self._hosts), self._mentions, where)

    def hosts(self) -> list[Host]:
        return list(self._hosts.values())
