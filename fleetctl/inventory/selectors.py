"""Selectors of hosts: a name, a glob or `tag:NAME`."""

import fnmatch
import functools
import re
from collections.abc import Iterable

from fleetctl.model import Host


def host_matches(host: Host, selector: str) -> bool:
    if selector.startswith("tag:"):
        return any(fnmatch.fnmatchcase(tag, selector[4:]) for tag in host.tags)
    return fnmatch.fnmatchcase(host.name, selector)


class _Patterns:
    """Selectors with the plain names set apart, so that a list of a thousand names is quick to match."""

    def __init__(self, selectors: Iterable[str]) -> None:
        given = set(selectors)
        self._others = [selector for selector in given if re.search(r"^tag:|[*?\[]", selector)]
        self._names = given.difference(self._others)

    def match(self, host: Host) -> bool:
        return host.name in self._names or any(host_matches(host, selector) for selector in self._others)


_compiled = functools.lru_cache(maxsize=4096)(_Patterns)


def selects(selectors: tuple[str, ...], host: Host) -> bool:
    """Whether a list of selectors in the inventory includes a host."""
    return _compiled(selectors).match(host)
