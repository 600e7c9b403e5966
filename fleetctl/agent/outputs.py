"""Look for tasks' expected outputs, and tell when they last changed."""

from __future__ import annotations

import os
import stat
import time

from .environment import host_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from .link import Link
    from .messages import FindMissing

_MAX_DATED = 2000
"""An output with more files and folders than this is taken to have changed just now."""


def _has_content(path: str) -> bool:
    try:
        info = os.stat(path)
        return bool(os.listdir(path) if stat.S_ISDIR(info.st_mode) else info.st_size)
    except (OSError, ValueError):
        return False


def _full_matches(link: Link, pattern: str, base: str) -> list[str]:
    import glob

    if pattern == "~" or pattern.startswith("~/"):
        pattern, base = "." + pattern[1:], host_path(None)
    found = []
    for path in glob.iglob(host_path(pattern, glob.escape(base)), recursive=True):
        if not _has_content(path):
            return []
        found.append(path)
        if len(found) % 100 == 0:
            link.pause(0)
    return found


def _find(link: Link, request: FindMissing) -> Iterator[list[str]]:
    """What each path stands for, or nothing if it is absent or empty. A glob needs a match, and no empty one."""
    base, globs = host_path(request["workdir"]), request["globs"]
    for position, path in enumerate(request["paths"]):
        # A file may really be called `scan[1].nii`, so the path is first tried as it is.
        if _has_content(host_path(path, base)):
            yield [host_path(path, base)]
        else:
            yield _full_matches(link, globs[path], base) if path in globs else []
        if position % 100 == 99 or path in globs:
            link.pause(0)


def missing(link: Link, request: FindMissing) -> list[int]:
    """Return the positions of the paths that are absent or empty."""
    return [position for position, found in enumerate(_find(link, request)) if not found]


def dates(link: Link, request: FindMissing) -> list[int | None]:
    """Return when each path last changed, in nanoseconds, or None if it is absent or empty."""
    return [_last_change(link, found) if found else None for found in _find(link, request)]


def _last_change(link: Link, paths: list[str]) -> int:
    """This goes by the inodes' change times, because `cp -p` and `tar` give a new file an old modification time."""
    latest = 0
    try:
        for number, path in enumerate(paths):
            if len(paths) > _MAX_DATED:
                return int(time.time() * 1e9)
            info = os.stat(path)
            latest = max(latest, info.st_ctime_ns, os.lstat(path).st_ctime_ns)
            if stat.S_ISDIR(info.st_mode):
                paths.extend(os.path.join(path, name) for name in os.listdir(path))
            if number % 100 == 99:
                link.pause(0)
    except OSError:
        return int(time.time() * 1e9)
    return latest
