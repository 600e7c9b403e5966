"""Listing the hosts of the inventory and of its sources: providers, files and commands.

A source either lists all of its hosts or fails. It never returns a partial list.
"""

import asyncio
import collections
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from fleetctl import files, shell
from fleetctl.errors import FleetError
from fleetctl.inventory.schema import CommandSource, FileSource, Inventory, ProviderSource, Source
from fleetctl.model import Host
from fleetctl.providers.client import redact
from fleetctl.providers.instance import Addresses, Instance
from fleetctl.providers.registry import Accounts
from fleetctl.report import Problem
from fleetctl.secrets import Secrets
from fleetctl.sources.conversion import to_host
from fleetctl.sources.formats import read_listing, read_listing_file
from fleetctl.sources.policies import agreed, with_policy
from fleetctl.text import excerpt

__all__ = ["Addresses", "Listing", "journal_name", "list_hosts"]

COMMAND_TIMEOUT_S = 300.0


class Listing(Struct, frozen=True):
    hosts: tuple[Host, ...]
    excluded: tuple[Host, ...]
    """Rentals that a source's `label` leaves out."""
    problems: tuple[Problem, ...]
    """One for each source that failed."""
    clashes: frozenset[str]
    """Names that more than one usable host has."""
    failures: dict[tuple[str, int], Problem]
    """The problems by source, such as ("source vast", 1) for the first of its name."""


def describe(source: Source) -> str:
    return f"file {Path(source.path).name}" if isinstance(source, FileSource) else source.type


def journal_name(source: Source) -> str:
    """The journal stores this name, so it must never change."""
    return f"source {describe(source).partition(':')[0]}"


async def _read(source: Source, folder: Path, accounts: Accounts) -> list[Host] | list[Instance]:
    if isinstance(source, FileSource):
        return read_listing_file(Path(source.path))
    if isinstance(source, CommandSource):
        return await _run(source.command, folder)
    assert isinstance(source, ProviderSource)
    return await accounts.instances(source)


async def _run(command: str, folder: Path) -> list[Host] | list[Instance]:
    outcome = await shell.run("sh", "-c", command, timeout_s=COMMAND_TIMEOUT_S, cwd=folder)
    # The Vast CLI exits 0 after an error, so a command that prints nothing has failed as well.
    if outcome.status or not outcome.stdout.strip():
        how = f"exited with status {outcome.status}" if outcome.status else "printed nothing"
        detail = excerpt(redact(outcome.stderr.decode(errors="replace").strip().rpartition("\n")[2]))
        raise FleetError("source", f"the command {how}" + (f": {detail}" if detail else ""), "run the command by hand")
    return read_listing(files.decode(outcome.stdout, "its output"), "its output", str(folder))


async def _list(source: Source, inventory: Inventory, accounts: Accounts) -> list[tuple[Host, bool]] | Problem:
    """List one source. Each host comes with whether it matches the source's `label`."""
    try:
        entries = await _read(source, inventory.path.parent, accounts)
    except FleetError as error:
        return Problem("source", f"source {describe(source)}: {error.message}", fix=error.fix)
    listed, api_url = [], source.url if isinstance(source, ProviderSource) else None
    for entry in entries:
        host, wanted = to_host(entry, source)
        # A provider's user name is only a default, while the settings in a host file's entry override all others.
        login = source.login.over(inventory.ssh)
        login = login.over(host.login) if isinstance(entry, Instance) else host.login.over(login)
        tags = tuple(dict.fromkeys(host.tags + source.tags))
        listed.append((replace(host, login=login, tags=tags, source=describe(source), api_url=api_url), wanted))
    chosen = with_policy([host for host, wanted in listed if wanted], source.idle)
    return [*((host, True) for host in chosen), *(entry for entry in listed if not entry[1])]


def _merged(hosts: Iterable[Host]) -> tuple[Host, ...]:
    """Merge hosts that are listed more than once, such as by two sources, and combine their tags."""
    merged: dict[object, Host] = {}
    for host in hosts:
        key = (host.name, host.instance, host.routes, host.login, host.gpus)
        first = merged.get(key, host)
        merged[key] = replace(first, tags=tuple(dict.fromkeys(first.tags + host.tags)))
    return tuple(merged.values())


async def list_hosts(
    inventory: Inventory, secrets: Secrets, addresses: Addresses, accounts: Accounts | None = None
) -> Listing:
    """A caller that passes `accounts` can read the providers' own listings from it afterwards."""
    entries = [(replace(host, login=host.login.over(inventory.ssh)), True) for host in inventory.hosts]
    problems, failures = [], {}
    accounts, alike = accounts or Accounts(secrets, addresses), collections.Counter[str]()
    results = await asyncio.gather(*(_list(source, inventory, accounts) for source in inventory.sources))
    for source, result in zip(inventory.sources, results, strict=True):
        name = journal_name(source)
        alike[name] += 1
        if isinstance(result, Problem):
            problems.append(result)
            failures[name, alike[name]] = result
        else:
            entries += result
    hosts = _merged(agreed([host for host, wanted in entries if wanted]))
    excluded = {host.instance or host.name: host for host, wanted in entries if not wanted}
    for host in hosts:
        excluded.pop(host.instance or host.name, None)  # Another source includes it.
    names = collections.Counter(host.name for host in hosts if not host.skipped)
    clashes = frozenset(name for name, times in names.items() if times > 1)
    return Listing(hosts, tuple(excluded.values()), tuple(problems), clashes, failures)
