"""Lists with a host on each line: plain ones, and the host files of Open MPI, DeepSpeed and pssh."""

import collections
import re
from collections.abc import Iterator

from msgspec.structs import replace

from fleetctl.inventory.hosts import default_name, is_user
from fleetctl.model import Host, Route
from fleetctl.sources.entries import UniqueHosts, check_totals, error_at, hosts_at, port_at
from fleetctl.text import lines_of

_COUNT_KEY = re.compile(r"(max[-_])?(slots?|cpus?|count)([-_]max)?|boards|sockets(-per-board)?|cores(-per-socket)?")
_USER_KEYS = ("user", "username", "user-name", "user_name")
_HEADINGS = ("host", "hostname", "name", "ip", "address", "match", "include")
_MOST_PROCESSES = 512
_FORMS = "list one host a line, as `host`, `user@host:port` or `host slots=4`, or give the columns a header"


def _lines(text: str, origin: str) -> Iterator[tuple[str, list[str]]]:
    for number, line in enumerate(lines_of(text), 1):
        if entry := re.sub(r"(^|\s)#.*", "", line).strip():
            yield f"{origin}:{number}", _words(entry)


def read(text: str, origin: str, folder: str) -> list[Host]:
    first_words, second_words, total = set(), collections.Counter[str](), 0
    for total, (where, words) in enumerate(_lines(text, origin), 1):
        check_totals(0, total, where)
        first_words.add(words[0])
        if len(words) == 2:
            second_words[words[1]] += 1
    unique = UniqueHosts()
    for index, (where, (entry, *rest)) in enumerate(_lines(text, origin)):
        user, port = None, None
        if len(rest) == 1 and "=" not in rest[0]:
            user = rest[0]
            _check_user(entry, user, where, shared=second_words[user] > 1, listed=user in first_words)
            if index in (0, total - 1) and second_words.total() == 1 < total and entry.isalpha():
                raise error_at(
                    where, "this may be a title, or a host and its user", "begin it with #, or write user@host"
                )
        else:
            user, port = _options(rest, where)
            _check_not_count(entry, where)
        for host in hosts_at(entry, where, folder):
            unique.add(with_login(host, user, port, where), where)
    return unique.hosts()


def _words(entry: str) -> list[str]:
    if re.match(r"(\$ )?ssh\s", entry):
        return [entry]
    # A range may hold spaces: gpu[1, 3].
    entry = re.sub(r"\[[0-9,: -]*\]", lambda span: span[0].replace(" ", ""), entry.removeprefix("$ "))
    return "=".join(part.strip() for part in entry.split("=")).split()


def _options(words: list[str], where: str) -> tuple[str | None, int | None]:
    """Read Open MPI's `key=value` options, and return the user and the port. Process counts are ignored."""
    user, port = None, None
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise error_at(where, "this line is not a host", _FORMS)
        if key in _USER_KEYS:
            user = value
        elif key == "port":
            port = port_at(value, where)
        elif not _COUNT_KEY.fullmatch(key.lower()):
            fix = "remove it; if this is an Ansible inventory, put a [group] line above its hosts"
            raise error_at(where, f"`{key[:40]}=` is no key of an MPI host file", fix)
        elif not value.isdecimal():
            raise error_at(where, f"`{key}=` is not followed by a number", _FORMS)
    return user, port


def _check_not_count(entry: str, where: str) -> None:
    """Refuse `host:4`, which is a process count in MPICH.

    A number such as 22, 222 or 443 is taken as a port.
    """
    match = re.fullmatch(r"([^\s@/:]+):([0-9]{1,3})", entry)
    if match and (count := int(match[2])) <= _MOST_PROCESSES and count % 100 != 22 and count != 443:
        fix = f"write `{match[1]} slots={count}` for a count, or ssh://{entry} for a port"
        raise error_at(where, f"the {count} in {entry} may be MPICH's count of processes, or a port", fix)


def _check_user(entry: str, word: str, where: str, *, shared: bool, listed: bool) -> None:
    """Refuse a line of two words that may be something other than pssh's `host user`."""
    if entry.lower() in _HEADINGS or word.lower() in (*_HEADINGS, "username", "login", "port"):
        fix = "list the aliases of an ssh config one a line; put commas or tabs between a table's columns"
        raise error_at(where, "this looks like ssh's config or a table's header, and not like a host", fix)
    if re.fullmatch(r"[0-9.:]+", word):
        raise error_at(where, "a number or an address follows the host, where only a user may", _FORMS)
    sibling = re.sub(r"[0-9]+", "", word) == re.sub(r"[0-9]+", "", entry) or (listed and not shared)
    etc_hosts = re.fullmatch(r"[0-9.]+|.*::.*", entry) and not shared and re.search(r"[0-9]$|\.|^localhost", word)
    if sibling or etc_hosts:
        raise error_at(where, "the second word may be a user, or a host's name", "list one host a line, as user@host")


def with_login(host: Host, user: str | None, port: int | None, where: str) -> Host:
    """Add a user and a port that were given beside a host's entry. They must not contradict the entry itself."""
    if host.local:
        return host
    (route,) = host.routes
    if user is not None and not is_user(user):
        raise error_at(where, "the user is not a user name", "correct it, or leave it out")
    for what, own, beside in (("user", host.login.user, user), ("port", route.port, port)):
        if own and beside and own != beside:
            raise error_at(where, f"this host is given two different {what}s", "keep one of the two")
    route = Route(route.address, port or route.port)
    login = replace(host.login, user=user or host.login.user)
    return replace(host, name=default_name(route.address, route.port), routes=(route,), login=login)
