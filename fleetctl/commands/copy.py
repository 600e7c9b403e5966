"""`push` and `pull`: copying files to and from every selected host."""

import os
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from fleetctl.commands.each_account import on_each_account
from fleetctl.errors import FleetError, UsageError
from fleetctl.remote import copy, manifest
from fleetctl.remote.client import AgentClient
from fleetctl.report import Report
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.visit import Visit
from fleetctl.text import encodable


class Copied(Struct, frozen=True):
    host: str
    files: tuple[str, ...]
    bytes: int


async def push(
    controller: Controller, selection: Selection, local: str, remote: str, dry_run: bool
) -> tuple[Report, list[Copied]]:
    top = Path(os.path.abspath(local))
    copied = []
    try:
        files = manifest.files_under(top, "." if top.is_dir() else top.name, Path.cwd())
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

    return await on_each_account(controller, selection, dry_run, send), copied


async def pull(
    controller: Controller, selection: Selection, remote: str, local: str, dry_run: bool
) -> tuple[Report, list[Copied]]:
    copied = []

    async def fetch(visit: Visit, agent: AgentClient) -> None:
        files = await copy.fetch(agent, remote, Path(local).absolute() / visit.host.name, dry_run)
        copied.append(Copied(visit.host.name, tuple(file.name for file in files), sum(file.size for file in files)))

    return await on_each_account(controller, selection, dry_run, fetch), copied
