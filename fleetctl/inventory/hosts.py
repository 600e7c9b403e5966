"""Parsing a host entry: an alias, user@address:port, a URL, a range, or a pasted ssh command."""

import ipaddress
import itertools
import re
import shlex
import socket
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.model import Host, Login, Route

MAX_RANGE = 10_000
_ADDRESS = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,252}")
_USER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._@+$-]{0,127}")
_RANGE_PART = re.compile(r"([0-9]{1,9})(?:[-:]([0-9]{1,9}))?")
_SSH_WITH_VALUE = "BbcDEeFIiJLlmOoPpQRSWw"
_SSH_WITHOUT_VALUE = "46AaCfGgKkMNnqsTtVvXxYy"
_SSH_MEANING = {"p": "port", "l": "user", "i": "key", "J": "jump", "F": "config"}
_OPTION_MEANING = {"port": "p", "user": "l", "identityfile": "i", "proxyjump": "J"}


class Target(NamedTuple):
    user: str | None
    address: str
    port: int | None


def _error(message: str, fix: str = "write it as gpu1, user@203.0.113.7:2222, gpu[01-08] or `ssh ...`") -> FleetError:
    return FleetError("inventory", message, fix)


def safe_name(text: str) -> str:
    """A name that is harmless in a command, a path or a table."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[:80].strip("._-")


def _is_ipv6(text: str) -> bool:
    try:
        return bool(re.fullmatch(r"[\w:.%]+", text, re.ASCII)) and ipaddress.ip_address(text).version == 6
    except ValueError:
        return False


def is_address(text: str) -> bool:
    return bool(_ADDRESS.fullmatch(text)) or _is_ipv6(text)


def is_user(text: str) -> bool:
    return bool(_USER.fullmatch(text))


def _port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 1 <= int(text) <= 65535:
        raise _error(f"{text[:40]!r} is not a port", "give a number from 1 to 65535")
    return int(text)


def parse_target(text: str) -> Target:
    """Parse `[ssh://][user@]address[:port]`."""
    rest = unquote(text[6:].rstrip("/")) if text.lower().startswith("ssh://") else text
    user, at, rest = rest.rpartition("@")
    if at and not is_user(user):
        raise _error("what stands before the @ is not a user name", "write user@address, without a password")
    port = None
    if bracketed := re.fullmatch(r"\[([^\]]*)\](?::(.*))?", rest):
        rest, port = bracketed[1], bracketed[2]
    elif rest.count(":") == 1:
        rest, port = rest.split(":")
    if not is_address(rest):
        raise _error(f"{text[:80]!r} is not a host")
    return Target(user or None, rest, None if port is None else _port(port))


def _numbers(ranges: str) -> Iterator[str]:
    """Expand `01-03,7` to 01, 02, 03 and 7."""
    for part in ranges.split(","):
        match = _RANGE_PART.fullmatch(part.strip())
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise _error(f"[{ranges[:40]}] is not a range", "write it from low to high, as [01-08] or [1,3,5-7]")
        for number in range(int(match[1]), int(match[2] or match[1]) + 1):
            yield str(number).zfill(len(match[1]))


def expand(text: str) -> list[str]:
    """Expand `gpu[01-03,7]` to gpu01, gpu02, gpu03 and gpu7."""
    pieces: list[list[str]] = []
    total = 1
    for index, piece in enumerate(re.split(r"\[([0-9][0-9,: -]*)\]", text)):
        if index % 2 == 0:
            pieces.append([piece])
        elif _is_ipv6(piece):
            pieces.append([f"[{piece}]"])
        else:
            pieces.append(list(itertools.islice(_numbers(piece), MAX_RANGE + 1)))
        total *= len(pieces[-1])
        if total > MAX_RANGE:
            raise _error(f"{text[:80]!r} is more than {MAX_RANGE:,} hosts", "check the range")
    return ["".join(parts) for parts in itertools.product(*pieces)]


def _ssh_command(text: str) -> tuple[str, dict[str, str]]:
    """Return an ssh command's destination and the options that fleetctl uses.

    As in ssh, options may follow the destination, and the first value of an option wins.
    """
    try:
        words = iter(shlex.split(text)[1:])
    except ValueError as error:
        raise _error(f"the ssh command cannot be read: {error}") from None
    destination = None
    options: dict[str, str] = {}
    for word in words:
        if not word.startswith("-"):
            if destination:
                break  # The rest is a remote command.
            destination = word
            continue
        letters = word[1:].lstrip(_SSH_WITHOUT_VALUE)
        if not letters:
            continue
        letter, value = letters[0], letters[1:] or next(words, "")
        if letter not in _SSH_WITH_VALUE or not value:
            raise _error(f"ssh's option {word[:20]} is unknown or lacks its value", "paste the whole command")
        if letter == "o":
            name, value = [*re.split(r"\s*=\s*|\s+", value, maxsplit=1), ""][:2]
            if name.lower() in ("proxycommand", "hostname", "hostkeyalias", "certificatefile"):
                raise _error(f"-o {name} cannot be used here", "put it in ssh's config, and list the host's alias")
            letter = _OPTION_MEANING.get(name.lower(), "o")
        if letter in _SSH_MEANING:
            options.setdefault(_SSH_MEANING[letter], value)
    if destination is None:
        raise _error("the ssh command names no host")
    return destination, options


def default_name(address: str, port: int | None) -> str:
    return safe_name(address if port in (None, 22) else f"{address}-{port}") or "host"


def parse_hosts(text: str, folder: str) -> list[Host]:
    """The hosts of one entry. Paths in it are relative to `folder`."""
    text = text.strip().removeprefix("$ ")
    if text == "local":
        return [Host(name=safe_name(socket.gethostname()) or "local", local=True)]
    options: dict[str, str] = {}
    if re.match(r"ssh\s", text):
        text, options = _ssh_command(text)
    paths = {key: files.under(folder, options[key]) for key in ("key", "config") if key in options}
    if "user" in options and not is_user(options["user"]):
        raise _error(f"{options['user'][:40]!r} is not a user name")
    if "jump" in options:
        check_jump(options["jump"])
    hosts = []
    for target in map(parse_target, expand(text)):
        port = _port(options["port"]) if "port" in options else target.port
        login = Login(
            user=options.get("user", target.user),
            jump=options.get("jump"),
            key=paths.get("key"),
            config=paths.get("config"),
        )
        hosts.append(Host(name=default_name(target.address, port), routes=(Route(target.address, port),), login=login))
    return hosts


def check_jump(text: str) -> str:
    for hop in text.split(","):
        parse_target(hop.strip())
    return text
