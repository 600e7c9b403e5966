"""Sending files to a host and fetching them, over the agent's own channel."""

import binascii
import contextlib
import os
import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

from fleetctl.agent.messages import Chunk, FileFacts
from fleetctl.agent.transfer import CHUNK_BYTES, MAX_FILES
from fleetctl.errors import FleetError
from fleetctl.files import cannot_write
from fleetctl.model import LocalFile
from fleetctl.remote.client import AgentClient
from fleetctl.remote.replies import FileChunk, FoundFile
from fleetctl.transport.frames import garbled

_REQUEST_BYTES = 8 * CHUNK_BYTES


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
        batch.append(chunk)
        batch_bytes += len(chunk["data"]) + 200
        if batch_bytes >= _REQUEST_BYTES:
            await agent.put(folder, batch, largest_bytes)
            batch, batch_bytes = [], 0
    if batch:
        await agent.put(folder, batch, largest_bytes)


def _local_path(folder: Path, name: str) -> Path:
    """Where a host's file goes. The host chose the name, so neither the name nor a link may lead outside the folder."""
    parts = name.split("/")
    if {"", ".", ".."} & set(parts) or "\0" in name or len(name) > 4000:
        raise garbled(f"names a file outside the folder: {name[:100]}")
    path = folder.joinpath(*parts)
    if not Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(folder)):
        raise FleetError("files", f"{path.parent} is a link that leads outside {folder}", "remove the link")
    return path


def _is_here(path: Path, file: FoundFile) -> bool:
    with contextlib.suppress(OSError):
        info = path.lstat()
        # A file that was written within a second of the last pull may have changed since, with the same time.
        return (info.st_size, int(info.st_mtime)) == (file.size, file.mtime_s) and info.st_ctime > info.st_mtime + 2
    return False


async def fetch(agent: AgentClient, remote: str, folder: Path, dry_run: bool) -> list[FoundFile]:
    """Copy the files that differ in size or time, and return them."""
    found = await agent.find(remote, MAX_FILES)
    paths = [_local_path(folder, file.name) for file in found]
    wanted = [index for index, file in enumerate(found) if not _is_here(paths[index], file)]
    if wanted and not dry_run:
        draft = folder / f".fleetctl-{os.urandom(6).hex()}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if sum(found[index].size for index in wanted) > shutil.disk_usage(folder).free:
                raise FleetError("disk_full", f"its files would not fit in {folder.parent}", "free some space here")
            async with contextlib.aclosing(agent.get(wanted)) as chunks:
                for index in wanted:
                    await _receive(chunks, index, found[index], draft)
                    paths[index].parent.mkdir(parents=True, exist_ok=True)
                    draft.replace(paths[index])
                if await anext(chunks, None):
                    raise garbled("is not the files that it announced")
        except OSError as error:
            raise cannot_write(Path(error.filename2 or error.filename or folder), error) from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
    return [found[index] for index in wanted]


async def _receive(chunks: AsyncIterator[FileChunk], index: int, file: FoundFile, draft: Path) -> None:
    """Write the next file to `draft`. It is closed after each chunk, because a thousand hosts may be sending."""
    mode = 0o777 if file.executable else 0o666
    received = 0
    async for chunk in chunks:
        received += len(chunk.data or b"")
        if chunk.index != index or received > file.size or chunk.data == b"":
            raise garbled("is not the files that it announced")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode), "wb") as stream:
            stream.write(chunk.data or b"")
        if chunk.data is None:
            os.utime(draft, (file.mtime_s, file.mtime_s))
            return
    raise garbled("ends before the files that it announced")
