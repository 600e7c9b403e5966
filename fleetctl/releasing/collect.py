"""Fetching a rental's outputs, and proving that the copies are whole, before its disk may be erased."""

import asyncio
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec import Struct

from fleetctl.agent.transfer import MAX_FILES, file_digest
from fleetctl.errors import FleetError
from fleetctl.files import cannot_write
from fleetctl.jobs.merging import flush
from fleetctl.model import Collect, Host
from fleetctl.remote import copy
from fleetctl.remote.client import AgentClient
from fleetctl.remote.pull_folder import PullFolder
from fleetctl.remote.replies import FoundFile
from fleetctl.text import encodable, some
from fleetctl.transport.channel import Refused


class Collected(Struct, frozen=True):
    remote: str
    seal: str
    """It changes when any file under `remote` is added, removed or written."""
    folder: Path
    files: int


def folder_of(host: Host, collect: Collect) -> Path:
    """The id is in the name, since a later rental may get the same host name."""
    assert host.rental
    return Path(collect.folder) / f"{host.name}-{host.rental.id}"


def check_elsewhere(host: Host, start_mark: str) -> None:
    """A copy on the rental's own disk would be erased with it. `start_mark` is the host's."""
    if host.local or start_mark == _own_start_mark():
        message = "fleetctl runs on the rental itself, so a copy of its outputs here would not be safe"
        raise FleetError("collect", message, "release it from another machine, or set `collect: none`")


def _own_start_mark() -> str | None:
    """What an agent would give as `procs.start_mark` here. None if this is not Linux."""
    try:
        ticks = Path("/proc/1/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {ticks}"
    except (OSError, IndexError):
        return None


async def _seal_of(agent: AgentClient, collect: Collect) -> str:
    try:
        return await agent.seal(collect.remote)
    except Refused as error:
        fix = "correct `collect`, or create the folder if there is nothing to fetch"
        raise FleetError("collect", f"its outputs cannot be fetched: {error.message}", fix) from None


def check_links(listed: list[FoundFile]) -> None:
    if links := [file.path for file in listed if file.kind in ("folder_link", "broken_link")]:
        fix = "remove the link; if it leads to a folder of outputs, add that folder to `collect`"
        raise FleetError("collect", f"fetching its outputs would pass over the link {some(links, 3)}", fix)


async def check_fetchable(agent: AgentClient, collect: Collect) -> None:
    await _seal_of(agent, collect)
    check_links(await agent.find(collect.remote, MAX_FILES, whole=True))


async def fetch(agent: AgentClient, host: Host, collect: Collect, note: Callable[[str], None]) -> Collected:
    seal, listed = await _seal_of(agent, collect), await agent.find(collect.remote, MAX_FILES, whole=True)
    files = {index: file for index, file in enumerate(listed) if file.kind == "file"}
    folder = PullFolder(folder_of(host, collect), host.instance)
    digests = await agent.digests(list(files), sum(file.size for file in files.values()))
    wanted = dict(zip(files, digests, strict=True))
    try:
        names = dict(zip(files, folder.names_for(list(files.values())), strict=True))
        paths = {index: folder.path / name for index, name in names.items()}
        if stale := await asyncio.to_thread(_differing, paths, wanted):
            await copy.download(agent, {index: files[index] for index in stale}, names, folder)
        await asyncio.to_thread(flush, paths.values())
        damaged = await asyncio.to_thread(_differing, {index: paths[index] for index in stale}, wanted)
    except OSError as error:
        raise cannot_write(Path(error.filename2 or error.filename or folder.path), error) from None
    finally:
        folder.save()
        if folder.kept:
            note(f"Files that were in {folder.path} already, and differ, are kept as {some(folder.kept, 3)}.")
    # A disk that ignores case gives two names one file.
    if damaged or len({path.stat().st_ino for path in paths.values()}) < len(paths):
        which = some([files[index].path for index in damaged], 3) or "a file"
        raise FleetError(
            "collect", f"the copy of {which} differs from the host's", "try again once nothing writes there"
        )
    check_links(listed)  # The other files are worth having even so.
    return Collected(collect.remote, seal, folder.path, len(files))


async def check_unchanged(agent: AgentClient, collected: Iterable[Collected]) -> None:
    for one in collected:
        if await agent.seal(one.remote) != one.seal:
            message = f"{encodable(one.remote)} has changed since it was fetched"
            raise FleetError("collect", message, "try again once nothing writes there")


def _differing(paths: dict[int, Path], digests: dict[int, str]) -> list[int]:
    """A link here is no copy, since it may lead to a mount of the host itself."""
    return [
        i
        for i, path in paths.items()
        if path.is_symlink() or not path.is_file() or file_digest(str(path)) != digests[i]
    ]
