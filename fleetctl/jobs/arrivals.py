"""The `run` commands that are at work on this machine, so that `cancel` finds a job before it is in the job store.

Each has a file that describes its job, and that counts for as long as its process holds a lock on it.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fleetctl import files
from fleetctl.store.jobs import JobEntry


@contextlib.contextmanager
def announced(inventory: Path, entry: JobEntry) -> Iterator[None]:
    """If the file cannot be written, neither can the job store, and `run` will say so."""
    path = files.lock_path("runs", inventory) / f"{entry.owner}.json"
    draft = path.with_suffix(".new")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            for folder in (path.parent.parent, path.parent):
                folder.mkdir(mode=0o700, exist_ok=True)
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600)
            stack.callback(os.close, descriptor)
            stack.callback(_remove, draft, path)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.write(descriptor, msgspec.json.encode(entry))
            draft.replace(path)
        yield


def entries(inventory: Path) -> list[JobEntry]:
    """A new entry for each job that a `run` has been given. Read these before the job store, to miss none."""
    found = []
    for path in sorted(files.lock_path("runs", inventory).glob("*.json")):
        with contextlib.suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.append(msgspec.json.decode(file.read(), type=JobEntry))
            else:
                _remove(path)
    return found


def _remove(*paths: Path) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
