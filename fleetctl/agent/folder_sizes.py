"""Measure the room that jobs' folders take."""

from __future__ import annotations

import glob
import os
import time

from .environment import host_path
from .sweep import MAX_PATHS, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .link import Link

ANY_REVISION = "\0"
"""In a folder's path, it stands for the name of any revision of a job."""
LIMIT_S = 30


def measure(link: Link, patterns: list[str]) -> dict[str, int | None]:
    """The bytes on disk of each folder that exists, or None if it cannot be read in time. Nothing is counted twice.

    The home, and a folder above it, are no job's own.
    """
    globs = (glob.escape(host_path(pattern.replace(ANY_REVISION, "\n"))) for pattern in patterns)
    folders = {os.path.realpath(path) for text in globs for path in glob.glob(text.replace("\n", "[0-9a-f]" * 10))}
    home, ends = os.path.realpath(host_path(None)), time.monotonic() + LIMIT_S
    own = [path for path in folders if os.path.isdir(path) and os.path.commonpath([path, home]) != path]
    seen: set[tuple[int, int]] = set()
    # A folder inside another comes first, so that it gets a figure of its own.
    return {printable(path): _size(link, path, seen, ends) for path in sorted(own, reverse=True)[:MAX_PATHS]}


def _size(link: Link, top: str, seen: set[tuple[int, int]], ends: float) -> int | None:
    total, waiting = 0, [top]
    try:
        device = os.stat(top).st_dev
        while waiting:
            folder = waiting.pop()
            for entry in _entries(folder):
                link.pause(0)
                if time.monotonic() > ends:
                    return None
                try:
                    info = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                key, is_folder = (info.st_dev, info.st_ino), entry.is_dir(follow_symlinks=False)
                if key in seen or (is_folder and info.st_dev != device):
                    continue
                seen.update([key] if is_folder or info.st_nlink > 1 else [])
                waiting += [entry.path] if is_folder else []
                total += info.st_blocks * 512
        seen.add((device, os.stat(top).st_ino))
    except OSError:
        return None
    return total


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except FileNotFoundError:
        return []  # A task has just removed it.
