"""What the readers of host lists share: their errors, and a tally that keeps each host once, within bounds."""

import re

from msgspec.structs import replace

from fleetctl.errors import FleetError
from fleetctl.inventory.hosts import MAX_RANGE, parse_hosts
from fleetctl.model import Host

MAX_MENTIONS = 20 * MAX_RANGE
"""A host may be named many times: once for each of its groups, or of its cores."""


def wrong(where: str, cause: str, fix: str | None) -> FleetError:
    return FleetError("source", f"{where}: {cause}", fix)


def check_totals(hosts: int, mentions: int, where: str) -> None:
    if hosts > MAX_RANGE:
        raise wrong(where, f"this makes more than {MAX_RANGE:,} hosts", "check the ranges")
    if mentions > MAX_MENTIONS:
        raise wrong(where, f"hosts are named more than {MAX_MENTIONS:,} times", "check the ranges")


def hosts_at(entry: str, where: str, folder: str) -> list[Host]:
    try:
        return parse_hosts(entry, folder)
    except FleetError as error:
        # An entry with several parts may be `host:port:user:password`, so it is not quoted.
        several = re.search(r"[\s:,;|=]", entry)
        cause = re.sub(r"""^(['"]).*\1""", "what is written here", error.message) if several else error.message
        raise wrong(where, cause, error.fix) from None


def port_at(text: str, where: str) -> int:
    # A column with an empty cell comes out of pandas as 22.0.
    match = re.fullmatch(r"([0-9]{1,5})(\.0+)?", text)
    if not match or not 1 <= int(match[1]) <= 65535:
        raise wrong(where, "the port is not a number from 1 to 65535", "correct it, or leave it out")
    return int(match[1])


class Tally:
    """A host that is listed twice is one host, with the tags of both."""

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
