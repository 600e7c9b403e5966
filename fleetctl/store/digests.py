"""A cache of files' digests, so that a file is hashed again only when its size or its times have changed."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterator

import msgspec

from fleetctl import files

Entry = tuple[int, int, int, int, str]
"""A file's inode, size, mtime and ctime, and its digest."""
_SETTLED_S = 2
"""A file that changed more recently could change again without its times showing it, so it is not cached."""


def _file_digest(path: str) -> str:
    from fleetctl.agent.transfer import file_digest

    return file_digest(path)


class Digests:
    def __init__(self, cached: dict[bytes, Entry], digest: Callable[[str], str]) -> None:
        self._cached = cached
        self._digest = digest
        self._settled_before = time.time() - _SETTLED_S
        self.used: dict[bytes, Entry] = {}

    def of(self, path: str, info: os.stat_result) -> str:
        key, stamp = os.fsencode(path), (info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        entry = self._cached.get(key)
        if entry is None or entry[:4] != stamp:
            entry = (*stamp, self._digest(path))
        if info.st_ctime < self._settled_before:
            self.used[key] = entry
        return entry[4]


@contextlib.contextmanager
def cached_digests(*names: str, digest: Callable[[str], str] = _file_digest) -> Iterator[Digests]:
    """The cache for one set of files, which `names` identify. If it cannot be read or written, files are hashed.

    `digest` may be any other function of a file's content, under names of its own.
    """
    path = files.cache_folder() / "digests" / hashlib.sha256(os.fsencode("\0".join(names))).hexdigest()[:16]
    cached: dict[bytes, Entry] = {}
    with contextlib.suppress(OSError, msgspec.DecodeError):
        cached = msgspec.msgpack.decode(path.read_bytes(), type=dict[bytes, Entry])
    digests = Digests(cached, digest)
    yield digests
    if digests.used != cached:
        # A write that is cut short leaves a file that does not decode, and is ignored.
        with contextlib.suppress(OSError, OverflowError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.write_bytes(msgspec.msgpack.encode(digests.used))
