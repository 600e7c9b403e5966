"""What a command and the connection process say to each other. Each message is a line of JSON.

A command opens one stream with `Hello`, and holds it for as long as its pass lasts. For each host it opens another with
`Borrow`. After the answers, that stream carries the bytes to and from the host's agent.
"""

import functools
import hashlib
from pathlib import Path

import msgspec
from msgspec import Struct

from fleetctl.model import Host, Login, Route
from fleetctl.report import Problem
from fleetctl.transport import bootstrap
from fleetctl.transport.ssh_config import Endpoint
from fleetctl.version import __version__

MAX_LINE_BYTES = 16 << 20
BEAT_S = 0.5
"""While a command waits for an answer, the process sends an empty line this often."""


@functools.cache
def build() -> bytes:
    """The line with which the process greets each stream. It differs if the code at the two ends does."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return f"{__version__} {bootstrap.digest()} {hashlib.sha256(b''.join(sources)).hexdigest()[:24]}\n".encode()


class Hello(Struct, tag=True):
    command: str
    """A random id, which each `Borrow` repeats."""
    inventory: str
    listed: list[Host] | None
    """The inventory's hosts that have `persist`. Its other connections are ended. None if a source has failed."""
    may_prompt: bool
    only_reads: bool


class Borrow(Struct, tag=True):
    command: str
    host: Host
    endpoints: list[tuple[Route, Login, Endpoint]]
    """The host's routes and jump hosts, as the command has resolved them."""


class Lent(Struct, tag=True):
    token: str
    route: Route | None
    confirmed: bool
    """If not, `Confirmed` or `Declined` follows."""


class Confirmed(Struct, tag=True):
    """The kept agent has answered, and a new login would give it the same environment."""


class Declined(Struct, tag=True):
    """In place of `Lent`, the command must connect by itself. After `Lent`, it must ask again."""


class Failed(Struct, tag=True):
    """The login failed, as the command's own would have."""

    problem: Problem


Request = Hello | Borrow
Answer = Lent | Confirmed | Declined | Failed


def line(message: Request | Answer) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def for_login(host: Host) -> Host:
    """The host, without what has no bearing on its connection."""
    return Host(name=host.name, routes=host.routes, login=host.login, rental=host.rental)
