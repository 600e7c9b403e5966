"""What both SSH backends share: resolving jump hosts, and the errors for a failed login."""

import asyncio
import random

from msgspec.structs import replace

from fleetctl.errors import FleetError
from fleetctl.inventory.hosts import parse_target
from fleetctl.model import Login, Route
from fleetctl.text import plain
from fleetctl.transport.pipes import Unreachable
from fleetctl.transport.ssh_config import Endpoint, Resolver

ATTEMPTS = 6
"""By default, sshd drops connections at random while more than ten are logging in, so dropped ones are retried."""
_MAX_HOPS = 8
_BANNER_SHOWN = 300


class Dropped(Unreachable):
    """The server closed the connection before the login. This is the only failure that is worth retrying."""

    def __init__(self) -> None:
        super().__init__("the connection was dropped before the login", "check that sshd runs on that port")


async def wait_before_retry(attempt: int) -> None:
    await asyncio.sleep(random.uniform(0.05, 0.15) * 2**attempt)


def jump_key(chain: str, login: Login) -> tuple[str, Login]:
    """Hosts with equal keys share one connection to their jump host."""
    return chain, replace(login, user=None, jump=None, python=None)


async def jump_endpoint(resolver: Resolver, chain: str, login: Login, hops: int) -> Endpoint:
    """Resolve the last host in a chain of jump hosts. The earlier ones become its own `jump`."""
    if hops > _MAX_HOPS:
        raise FleetError("ssh_config", "the jump hosts go round in a circle", "check ProxyJump in ssh's config")
    earlier, _, last = chain.rpartition(",")
    target = parse_target(last.strip())
    hop = replace(login, user=target.user, jump=earlier or None, key=None)
    endpoint = await resolver.resolve(Route(target.address, target.port), hop)
    return replace(
        endpoint,
        # Offer the inventory's key first, and then any key that ssh's config gives for the jump host.
        identity_files=tuple(dict.fromkeys([*filter(None, [login.key]), *endpoint.identity_files])),
        # A ProxyJump under `Host *` also matches the jump host, which cannot be reached through itself.
        jump=None if endpoint.jump == chain else endpoint.jump,
    )


def at_jump_host(chain: str, error: FleetError) -> FleetError:
    message = f"the jump host {chain}: {error.message}"
    if isinstance(error, Unreachable):
        return Unreachable(message, "check the jump host")
    return FleetError(error.code, message, error.fix)


def refused(user: str, locked_key: str | None) -> FleetError:
    fix = "set `user:` and `key:` under `ssh`, and add that key to the host's authorized_keys"
    hint = f"; if {locked_key} has a passphrase, run `ssh-add {locked_key}`" if locked_key else ""
    return FleetError("auth", f"the host refused our SSH key for the user {user}", fix + hint)


def with_banner(error: FleetError, banner: str, timed_out: bool) -> FleetError:
    """Add what the server said before the login. Its end is kept, since a link or a reason follows any legal notice."""
    said = " ".join(plain(banner).split())
    if not said:
        return error
    said = said if len(said) <= _BANNER_SHOWN else "..." + said[-_BANNER_SHOWN:]
    message = f"{error.message}; the server said: {said}"
    fix = "do what the server asks, or run `ssh HOST true` once and follow it there" if timed_out else error.fix
    return Unreachable(message, fix) if fix and isinstance(error, Unreachable) else FleetError(error.code, message, fix)


def no_answer(timeout_s: float) -> Unreachable:
    return Unreachable(f"no answer in {timeout_s:g} s")


def unresolved() -> Unreachable:
    return Unreachable("the name does not resolve", "check its spelling, DNS, and ssh's config")
