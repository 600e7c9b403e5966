"""What a job's `collect` has fetched, so that it can tell its own earlier copy of a file from any other file."""

import contextlib
from pathlib import Path

import msgspec
from msgspec import Struct

from fleetctl import files
from fleetctl.errors import FleetError

FORMAT = 1


class Copy(Struct, frozen=True, array_like=True):
    stamp: str
    """That of the file on the host, when it was fetched."""
    digest: str
    written: tuple[int, int, int] | None
    """The inode, size and time of the file that was written here. None if an equal one was here already."""


class Collected(Struct):
    version: int = FORMAT
    found: set[str] = set()
    """The `from` of each rule that some host has had a match for."""
    copies: dict[str, dict[str, Copy]] = {}
    """By the path here, and then by the origin of the folder that the file came from."""


def folder() -> Path:
    return files.state_folder() / "collected"


def read(owner: str) -> Collected:
    """If the record is lost, files are compared by their hashes again, and none here is replaced."""
    path = folder() / f"{owner}.json"
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data)["version"]) > FORMAT:
            raise files.newer_format(path, version, FORMAT)
        return msgspec.json.decode(data, type=Collected)
    except (OSError, msgspec.DecodeError, KeyError, TypeError):
        return Collected()


class _Rescued(Struct):
    version: int
    ends: set[str]


def rescued(owner: str) -> set[str]:
    """The keys of the tasks' ends whose outputs a `release` has fetched."""
    found = None
    with contextlib.suppress(FleetError):
        found = files.read_json(folder() / f"{owner}.rescued.json", _Rescued, FORMAT)
    return found.ends if found else set()


def add_rescued(owner: str, ends: list[str]) -> None:
    path = folder() / f"{owner}.rescued.json"
    with files.editing(path):
        files.write_json(path, _Rescued(FORMAT, {*rescued(owner), *ends}))


def write(owner: str, collected: Collected) -> None:
    """A failure to write is passed over, because the files themselves have arrived."""
    with contextlib.suppress(FleetError):
        files.write_private(folder() / f"{owner}.json", msgspec.json.encode(collected).decode())
