"""Sending files to a host and fetching them, over the agent's own channel."""

import binascii
import contextlib
import os
import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from fleetctl import files
from fleetctl.agent.transfer import CHUNK_BYTES, MAX_FILES
from fleetctl.errors import FleetError
from fleetctl.fleet.manifest import Item
from fleetctl.model import Amount
from fleetctl.transport.channel import Channel
from fleetctl.transport.frames import garbled

_REQUEST_BYTES = 8 * CHUNK_BYTES
_SLOWEST_BYTES_PER_S = 10_000
_HASHED_BYTES_PER_S = 5_000_000


async def differing(agent: Channel, folder: str | None, items: Sequence[Item]) -> list[Item]:
    wanted = [{"name": i.name, "size": i.size, "executable": i.executable, "digest": i.digest} for i in items]
    takes_s = sum(item.size for item in items) / _HASHED_BYTES_PER_S + len(items) / 100
    places = set(await agent.call("compare", list[int], takes_s, folder=folder, files=wanted))
    return [item for place, item in enumerate(items) if place in places]


def _pieces(item: Item) -> Iterator[dict[str, Any]]:
    try:
        with item.path.open("rb") as file:
            for start in range(0, max(1, item.size), CHUNK_BYTES):
                yield {
                    "name": item.name,
                    "mode": item.mode,
                    "data": binascii.b2a_base64(file.read(CHUNK_BYTES), newline=False).decode(),
                    "first": start == 0,
                    "digest": item.digest if start + CHUNK_BYTES >= item.size else None,
                }
    except OSError as error:
        raise FleetError("files", f"cannot read {item.path}: {error.strerror}", "try again") from None


async def send(agent: Channel, folder: str | None, items: Sequence[Item]) -> None:
    batch: list[dict[str, Any]] = []
    size = 0
    largest = max((item.size for item in items), default=0)
    takes_s = _REQUEST_BYTES / _SLOWEST_BYTES_PER_S + largest / _HASHED_BYTES_PER_S
    for piece in (piece for item in items for piece in _pieces(item)):
        batch.append(piece)
        size += len(piece["data"]) + 200
        if size >= _REQUEST_BYTES:
            await agent.call("put", type(None), takes_s, folder=folder, pieces=batch)
            batch, size = [], 0
    if batch:
        await agent.call("put", type(None), takes_s, folder=folder, pieces=batch)


class Offer(Struct, frozen=True):
    name: str
    size: Amount
    mtime_s: Amount
    executable: bool


class _Piece(Struct, frozen=True):
    place: int
    data: bytes | None
    """None ends the file."""


def landing(folder: Path, name: str) -> Path:
    """Where a host's file goes. The host chose the name, so neither it nor a link on its way may lead outside."""
    parts = name.split("/")
    if {"", ".", ".."} & set(parts) or "\0" in name or len(name) > 4000:
        raise garbled(f"names a file outside the folder: {name[:100]}")
    path = folder.joinpath(*parts)
    if not Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(folder)):
        raise FleetError("files", f"{path.parent} is a link that leads outside {folder}", "remove the link")
    return path


def _is_here(path: Path, offer: Offer) -> bool:
    with contextlib.suppress(OSError):
        info = path.lstat()
        # A file that was written within a second of the last pull may have changed since, under the same time.
        return (info.st_size, int(info.st_mtime)) == (offer.size, offer.mtime_s) and info.st_ctime > info.st_mtime + 2
    return False


async def fetch(agent: Channel, remote: str, folder: Path, dry_run: bool) -> list[Offer]:
    """Copy what differs in size or time, and return that."""
    kind: Any = Annotated[list[Offer], Meta(max_length=MAX_FILES)]
    offers: list[Offer] = await agent.call("find", kind, 600, pattern=remote)
    paths = [landing(folder, offer.name) for offer in offers]
    wanted = [place for place, offer in enumerate(offers) if not _is_here(paths[place], offer)]
    if wanted and not dry_run:
        draft = folder / f".fleetctl-{os.urandom(6).hex()}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if sum(offers[place].size for place in wanted) > shutil.disk_usage(folder).free:
                raise FleetError("disk_full", f"its files would not fit in {folder.parent}", "free some space here")
            async with contextlib.aclosing(agent.events("get", _Piece, places=wanted)) as pieces:
                for place in wanted:
                    await _receive(pieces, place, offers[place], draft)
                    paths[place].parent.mkdir(parents=True, exist_ok=True)
                    draft.replace(paths[place])
                if await anext(pieces, None):
                    raise garbled("is not the files that it announced")
        except OSError as error:
            raise files.cannot_write(Path(error.filename2 or error.filename or folder), error) from None
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
    return [offers[place] for place in wanted]


async def _receive(pieces: AsyncIterator[_Piece], place: int, offer: Offer, draft: Path) -> None:
    """Write the next file to `draft`. It is open only between two awaits: a thousand hosts may be sending."""
    mode = 0o777 if offer.executable else 0o666
    received = 0
    async for piece in pieces:
        received += len(piece.data or b"")
        if piece.place != place or received > offer.size or piece.data == b"":
            raise garbled("is not the files that it announced")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode), "wb") as file:
            file.write(piece.data or b"")
        if piece.data is None:
            os.utime(draft, (offer.mtime_s, offer.mtime_s))
            return
    raise garbled("ends before the files that it announced")
