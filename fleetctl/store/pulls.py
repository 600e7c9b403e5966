"""Which remote file each pulled file is a copy of, so that a later `pull` can tell an update from another file."""

import contextlib
import hashlib
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from fleetctl import files
from fleetctl.errors import FleetError

FORMAT = 1


class Pulled(Struct, frozen=True, array_like=True):
    """A remote file, as it was when it was copied."""

    paths: tuple[str, ...]
    """Its path on the host, as it was named and with links resolved."""
    instance: str | None
    """The rental that it came from. A later one may have the same host name."""
    size: int
    mtime_s: int
    mode: int


class _Stored(Struct):
    version: int
    files: dict[str, Pulled] = {}


def _path_for(folder: Path) -> Path:
    return files.state_folder() / "pulls" / f"{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:24]}.json"


def read(folder: Path) -> dict[str, Pulled]:
    """What was pulled into a folder, by name. If that is lost, nothing is known, and `pull` keeps what it replaces."""
    path = _path_for(folder)
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data)["version"]) > FORMAT:
            raise files.newer_format(path, version, FORMAT)
        return msgspec.json.decode(data, type=_Stored).files
    except (OSError, msgspec.DecodeError, KeyError, TypeError):
        return {}


def add(folder: Path, pulled: dict[str, Pulled]) -> None:
    """A failure to write is passed over, because the files themselves have arrived."""
    path = _path_for(folder)
    with contextlib.suppress(FleetError), files.editing(path):
        files.write_private(path, msgspec.json.encode(_Stored(FORMAT, read(folder) | pulled)).decode())
