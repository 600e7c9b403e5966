"""`push` and `pull`: copying files to and from every selected host."""

import asyncio
import collections
import itertools
import os
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.commands.each_account import on_each_account
from fleetctl.errors import FleetError, UsageError
from fleetctl.model import Host, LocalFile
from fleetctl.remote import copy, manifest
from fleetctl.remote.client import AgentClient
from fleetctl.remote.pull_folder import PullFolder
from fleetctl.report import Report
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import Session
from fleetctl.session.visit import Visit
from fleetctl.text import encodable, some


class Copied(Struct, frozen=True):
    host: str
    files: tuple[str, ...]
    bytes: int


async def push(
    controller: Controller, selection: Selection, local: str, remote: str, dry_run: bool
) -> tuple[Report, list[Copied]]:
    top = Path(os.path.abspath(local))
    copied, files = [], list[LocalFile]()

    async def list_files(session: Session) -> None:
        name, private = "." if top.is_dir() else top.name, session.private_files() | await _ssh_keys(session)
        try:
            files.extend(manifest.files_to_push(top, name, Path.cwd(), private, session.notes.append))
        except FleetError as error:
            raise UsageError(error.code, error.message, error.fix) from None

    async def send(visit: Visit, agent: AgentClient) -> None:
        folder, wanted = remote, files
        if top.is_dir() and remote.endswith("/"):
            folder = remote + top.name
        elif not top.is_dir() and not remote.endswith("/") and not await agent.is_folder(remote):
            folder, name = os.path.split(remote)
            wanted = [replace(file, name=name) for file in files]
        stale = await copy.differing(agent, folder, wanted)
        if not dry_run:
            await copy.send(agent, folder, stale)
        names = tuple(encodable(file.name) for file in stale)
        copied.append(Copied(visit.host.name, names, sum(file.size for file in stale)))

    return await on_each_account(controller, selection, dry_run, send, list_files), copied


async def _ssh_keys(session: Session) -> set[Path]:
    """The keys that ssh's config, or its defaults, give for the selected hosts."""

    async def keys_of(host: Host) -> tuple[str, ...]:
        try:
            return (await session.controller.connections.resolver.resolve(host.routes[0], host.login)).identity_files
        except FleetError:
            return ()  # The visit to that host reports it.

    found = await asyncio.gather(*(keys_of(visit.host) for visit in session.visits if visit.host.routes))
    return set(map(Path, set(itertools.chain(*found))))


async def pull(
    controller: Controller, selection: Selection, remote: str, local: str, dry_run: bool
) -> tuple[Report, list[Copied]]:
    """That some hosts lack `remote` is only noted, as long as one has it."""
    copied = []
    hosts_by_note = collections.defaultdict(list)

    async def fetch(visit: Visit, agent: AgentClient) -> None:
        folder = PullFolder(Path(local).absolute() / visit.host.name, visit.host.instance)
        sizes = await copy.fetch(agent, remote, folder, dry_run, lambda n: hosts_by_note[n].append(visit.host.name))
        copied.append(Copied(visit.host.name, tuple(sizes), sum(sizes.values())))

    report = await on_each_account(controller, selection, dry_run, fetch)
    if copied and (lacking := [error for error in report.errors if error.code == "no_file"]):
        hosts_by_note[f"There is no {encodable(remote)}."] = [error.host or "" for error in lacking]
        errors = tuple(error for error in report.errors if error.code != "no_file")
        report = replace(report, ok=not errors, errors=errors)
    notes = (f"{some(sorted(hosts))}: {note}" for note, hosts in hosts_by_note.items())
    return replace(report, notes=(*report.notes, *notes)), copied
