"""A glob for files that are about to be erased. It leaves out nothing that its author may have meant.

Unlike a shell's, it matches names that begin with a dot, follows `**` to any depth, and fails at a folder that it
cannot read.
"""

from __future__ import annotations

import fnmatch
import os

from . import RequestError
from .environment import host_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator


def matches(pattern: str, between_folders: Callable[[], object]) -> list[str]:
    """`pattern` is absolute. A match that lies in another one is left out, since that one is fetched whole."""
    parts = [part for part in pattern.split("/") if part]
    if parts[-1:] == ["**"]:
        parts[-1] = "*"
    found = set(_expand("/", parts, between_folders))
    return sorted(path for path in found if found.isdisjoint(_parents(path)))


def _parents(path: str) -> Iterator[str]:
    while path != "/":
        path = os.path.dirname(path)
        yield path


def _expand(path: str, parts: list[str], between_folders: Callable[[], object]) -> Iterator[str]:
    try:
        os.lstat(path)
        names = os.listdir(path) if parts and set(parts[0]) & set("*?[") else None
    except (FileNotFoundError, NotADirectoryError):
        return
    if not parts:
        yield path
        return
    part, rest = parts[0], parts[1:]
    if names is None:
        yield from _expand(os.path.join(path, part), rest, between_folders)
        return
    between_folders()
    # The home's dot files are settings, keys and fleetctl's own records.
    if path == host_path(None) and not part.startswith("."):
        names = [name for name in names if not name.startswith(".")]
    if part == "**":
        yield from _expand(path, rest, between_folders)
    for name in names:
        inner = os.path.join(path, name)
        if part != "**":
            if name == part or fnmatch.fnmatchcase(name, part):
                yield from _expand(inner, rest, between_folders)
        elif os.path.isdir(inner):
            if os.path.islink(inner):
                raise RequestError("files", f"`**` would pass over the link {inner}", "remove the link")
            yield from _expand(inner, parts, between_folders)
