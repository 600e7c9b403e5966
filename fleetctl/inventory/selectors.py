"""Selectors of hosts: a name, a glob or `tag:NAME`. One that begins with `!` excludes what the rest of it matches."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Sequence

from fleetctl.model import Host


def split(selectors: Iterable[str]) -> tuple[list[str], list[str]]:
    """The selectors that include, and those that exclude, without their `!`."""
    given = list(selectors)
    return [s for s in given if not s.startswith("!")], [s[1:] for s in given if s.startswith("!")]


def names_of(hosts: Iterable[Host]) -> set[str]:
    """The plain selectors that match some of these hosts."""
    return {name for host in hosts for name in (host.name, *(f"tag:{tag}" for tag in host.tags))}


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


@functools.lru_cache(maxsize=4096)
def _compiled(selectors: tuple[str, ...]) -> tuple[_Patterns, _Patterns]:
    included, excluded = split(selectors)
    return _Patterns(["*"] if excluded and not included else included), _Patterns(excluded)


def selects(selectors: tuple[str, ...], host: Host) -> bool:
    """Whether a list in the inventory includes a host. Exclusions win, and alone they mean all other hosts."""
    included, excluded = _compiled(selectors)
    return included.match(host) and not excluded.match(host)


def idle_exclusions(selectors: Iterable[str], hosts: Sequence[Host]) -> list[str]:
    """The exclusions that match none of the hosts, without their `!`."""
    return [s for s in split(selectors)[1] if not any(host_matches(host, s) for host in hosts)]
