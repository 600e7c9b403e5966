"""Locks that keep `clean` from removing frozen files that a command is storing or using.

A command locks a tree's name before it stores or reads the tree, and holds that lock until its pass ends. By then a job
or a pool refers to the tree, or it is unused. It can take such a lock only while no `clean` is at work. The time of the
lock's file says when the tree was last used.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from fleetctl import files

_GATE = "trees"


def _path(name: str) -> Path:
    return files.state_folder() / "locks" / name


def lock_file(tree: str) -> Path:
    return _path(f"tree-{tree}")


def _locked(path: Path, how: int, create: bool = True) -> int:
    if create:
        files.state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
    try:
        fcntl.flock(descriptor, how)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


class TreesInUse:
    def __init__(self, dry_run: bool = False) -> None:
        self._dry_run = dry_run
        self._held: dict[str, int] = {}

    def add(self, tree: str | None) -> None:
        """Where no lock can be had, `clean` gets none either, and so removes nothing."""
        if tree and tree not in self._held and not self._dry_run:
            with contextlib.suppress(OSError), open(_locked(_path(_GATE), fcntl.LOCK_SH)):
                self._held[tree] = _locked(lock_file(tree), fcntl.LOCK_SH)
                os.utime(self._held[tree])

    def close(self) -> None:
        while self._held:
            _, descriptor = self._held.popitem()
            with contextlib.suppress(OSError):
                os.utime(descriptor)
            os.close(descriptor)


@contextlib.contextmanager
def none_added(dry_run: bool) -> Iterator[None]:
    """Keep every other command from beginning to use a tree."""
    with contextlib.nullcontext() if dry_run else open(_locked(_path(_GATE), fcntl.LOCK_EX)):
        yield


def in_use() -> set[str]:
    trees = set()
    for path in _path(_GATE).parent.glob("tree-*"):
        try:
            os.close(_locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB, create=False))
        except OSError:
            trees.add(path.name.removeprefix("tree-"))
    return trees
