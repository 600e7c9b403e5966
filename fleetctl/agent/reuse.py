"""Filling a job's new folder with copies of what earlier jobs' folders hold, so that only the rest has to be sent.

A task may have edited any of those files, and may be doing so now. So each copy is hashed before it is put in place.
"""

from __future__ import annotations

import os
import stat

from .records import remove
from .transfer import CHUNK_BYTES, draft_beside, file_digest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from .link import Link
    from .messages import FileFacts

_BATCH = 200
_MOST_TRIES = 8
"""The most places that are tried for one file."""


def fill(
    link: Link,
    missing: dict[str, FileFacts],
    earlier: Iterable[dict[str, str]],
    note_writes: Callable[[dict[str, str]], None],
) -> set[str]:
    """Make those of the `missing` paths whose content is at hand, and return them.

    `earlier` has the digests that paths were given, the likeliest first. `note_writes` is as in `Receiver`.
    """
    sources: dict[str, list[str]] = {file["digest"]: [] for file in missing.values()}
    for digests in earlier:
        link.pause(0)
        for path, digest in digests.items():
            if digest in sources and len(sources[digest]) < _MOST_TRIES and path not in missing:
                sources[digest].append(path)
    paths = [path for path, file in missing.items() if sources[file["digest"]]]
    filled: set[str] = set()
    for start in range(0, len(paths), _BATCH):
        drafts = {path: draft_beside(path) for path in paths[start : start + _BATCH]}
        try:
            made = {
                path: missing[path]["digest"]
                for path, draft in drafts.items()
                if any(_copy(link, source, draft, missing[path]) for source in sources[missing[path]["digest"]])
            }
            note_writes(made)
            for path in made:
                os.replace(drafts[path], path)
                del drafts[path]
            note_writes(made)
            filled.update(made)
        except OSError:
            break  # The files are then sent, and that reports what is wrong with the disk.
        finally:
            for draft in drafts.values():
                remove(draft)
    return filled


def _copy(link: Link, source: str, draft: str, wanted: FileFacts) -> bool:
    """Whether `draft` now has the wanted content."""
    link.pause(0)
    try:
        info = os.stat(source)
        if not stat.S_ISREG(info.st_mode) or info.st_size != wanted["size"]:
            return False
        mode = info.st_mode & 0o666 | 0o600
        mode |= (mode & 0o444) >> 2 if wanted["executable"] else 0
        os.makedirs(os.path.dirname(draft), exist_ok=True)
        with open(source, "rb") as old, open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as new:
            for _ in range(0, wanted["size"], CHUNK_BYTES):
                new.write(old.read(CHUNK_BYTES))
                link.pause(0)
        if file_digest(draft, lambda: link.pause(0)) == wanted["digest"]:
            return True
    except OSError:
        pass
    remove(draft)
    return False
