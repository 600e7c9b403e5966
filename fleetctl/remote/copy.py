"""Sending files to a host and fetching them, over the agent's own channel."""

import binascii
import contextlib
import os
import shutil
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path

from fleetctl.agent.messages import Chunk, FileFacts
from fleetctl.agent.transfer import CHUNK_BYTES, MAX_FILES
from fleetctl.errors import FleetError
from fleetctl.files import cannot_write
from fleetctl.model import LocalFile
from fleetctl.remote.client import AgentClient
from fleetctl.remote.pull_folder import PullFolder
from fleetctl.remote.replies import FileChunk, FoundFile
from fleetctl.text import some
from fleetctl.transport.frames import garbled

_REQUEST_BYTES = 8 * CHUNK_BYTES
_PASSED_OVER = {
    "folder_link": "Links to folders are not followed: {}. To copy one, pull it by its own name.",
    "broken_link": "Left out links that lead nowhere: {}.",
    "special": "Left out pipes, sockets and devices: {}.",
}


def facts_of(files: Sequence[LocalFile]) -> list[FileFacts]:
    return [FileFacts(name=file.name, size=file.size, executable=file.executable, digest=file.digest) for file in files]


async def differing(agent: AgentClient, folder: str | None, files: Sequence[LocalFile]) -> list[LocalFile]:
    """The files that the host lacks, or has with other content."""
    indices = await agent.compare(folder, facts_of(files))
    return [file for index, file in enumerate(files) if index in indices]


def _chunks(file: LocalFile) -> Iterator[Chunk]:
    try:
        with open(file.path, "rb") as stream:
            for start in range(0, max(1, file.size), CHUNK_BYTES):
                yield {
                    "name": file.name,
                    "mode": file.mode,
                    "data": binascii.b2a_base64(stream.read(CHUNK_BYTES), newline=False).decode(),
                    "first": start == 0,
                    "digest": file.digest if start + CHUNK_BYTES >= file.size else None,
                }
    except OSError as error:
        raise FleetError("files", f"cannot read {file.path}: {error.strerror}", "try again") from None


async def send(agent: AgentClient, folder: str | None, files: Sequence[LocalFile]) -> None:
    batch: list[Chunk] = []
    batch_bytes = 0
    largest_bytes = max((file.size for file in files), default=0)
    for chunk in (chunk for file in files for chunk in _chunks(file)):
        if batch_bytes >= _REQUEST_BYTES:
            await agent.put(folder, batch, largest_bytes, more=True)
            batch, batch_bytes = [], 0
        batch.append(chunk)
        batch_bytes += len(chunk["data"]) + 200
    if batch:
        await agent.put(folder, batch, largest_bytes)


async def fetch(
    agent: AgentClient, remote: str, folder: PullFolder, dry_run: bool, note: Callable[[str], None]
) -> dict[str, int]:
    """Copy the files that differ in size or time. Return their sizes, by their names in the folder."""
    listed = await agent.find(remote, MAX_FILES)
    files = {index: file for index, file in enumerate(listed) if file.kind == "file"}
    try:
        names = dict(zip(files, folder.names_for(list(files.values())), strict=True))
        wanted = {index: file for index, file in files.items() if not folder.has(names[index], file)}
        if not dry_run:
            for index in files.keys() - wanted.keys():
                folder.confirm(names[index], files[index])
            if wanted:
                await download(agent, wanted, names, folder)
    except OSError as error:
        raise cannot_write(Path(error.filename2 or error.filename or folder.path), error) from None
    finally:
        folder.save()
        if folder.kept:
            note(f"Files that were here already, and differ, are kept as {some(folder.kept, 3)}.")
    if moved := [f"{file.path} is {names[index]}" for index, file in files.items() if names[index] != file.name]:
        note(f"Other files have the usual names here, so {some(moved, 3)}.")
    for kind, explanation in _PASSED_OVER.items():
        if passed := [file.name for file in listed if file.kind == kind]:
            note(explanation.format(some(passed, 3)))
    return {names[index]: file.size for index, file in wanted.items()}


async def download(agent: AgentClient, wanted: dict[int, FoundFile], names: dict[int, str], folder: PullFolder) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    if sum(file.size for file in wanted.values()) > shutil.disk_usage(folder.path).free:
        raise FleetError("disk_full", f"its files would not fit in {folder.path.parent}", "free some space here")
    draft = folder.path / f".fleetctl-{os.urandom(6).hex()}"
    try:
        async with contextlib.aclosing(agent.get(list(wanted))) as chunks:
            for index, file in wanted.items():
                await receive(chunks, index, file, draft)
                folder.put(draft, names[index], file)
            if await anext(chunks, None):
                raise garbled("is not the files that it announced")
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


async def receive(chunks: AsyncIterator[FileChunk], index: int, file: FoundFile, draft: Path) -> None:
    """Write the next file to `draft`. It is closed after each chunk, because a thousand hosts may be sending."""
    mode = file.mode | 0o600  # The umask applies, as it does on a host.
    received = 0
    async for chunk in chunks:
        received += len(chunk.data or b"")
        if chunk.index != index or received > file.size or chunk.data == b"":
            raise garbled("is not the files that it announced")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode), "wb") as stream:
            stream.write(chunk.data or b"")
        if chunk.data is None:
            if not file.mode & 0o200:
                draft.chmod(draft.stat().st_mode & 0o577)
            os.utime(draft, (file.mtime_s, file.mtime_s))
            return
    raise garbled("ends before the files that it announced")
