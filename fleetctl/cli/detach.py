"""`--detach`: run the same command again as a background process.

The child reports through a pipe that its job has begun. Until then the parent waits, so errors still reach the user.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from fleetctl import files

_PIPE_VARIABLE = "FLEETCTL_DETACHED"
"""Set only in the child. It holds the file descriptor of the pipe to the parent."""


class Detached(NamedTuple):
    label: str
    """The name of the job's run."""
    notes: list[str]
    log: Path


def take_parent_pipe() -> int | None:
    """Return the pipe to the parent if this is the background process, and hide it from our own children."""
    descriptor = os.environ.pop(_PIPE_VARIABLE, None)
    return None if descriptor is None else int(descriptor)


def report_begun(parent_pipe: int, label: str, notes: list[str]) -> None:
    with contextlib.suppress(OSError), open(parent_pipe, "w") as pipe:
        json.dump([label, notes], pipe)


def start_in_background(as_json: bool) -> Detached | int:
    """Wait until the child's job has begun. If the child exits first, print its output and return its exit status."""
    folder = files.state_folder() / "controllers"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    reader, writer = os.pipe()
    with (
        tempfile.NamedTemporaryFile(dir=folder, delete=False) as log,
        tempfile.TemporaryFile(dir=folder) if as_json else contextlib.nullcontext(log) as out,
    ):
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "fleetctl", *sys.argv[1:]],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=log,
            env={**os.environ, _PIPE_VARIABLE: str(writer)},
            pass_fds=[writer],
            start_new_session=True,
        )
        os.close(writer)
        with open(reader) as pipe:
            begun = pipe.read()
        if not begun:
            status = child.wait()
            # Without --json the two files are the same, and it is printed once, to stderr.
            for file, stream in {out: sys.stdout, log: sys.stderr}.items():
                file.seek(0)
                stream.write(file.read().decode(errors="replace"))
            os.unlink(log.name)
            return status
    label, notes = json.loads(begun)
    detached = Detached(label, notes, folder / f"{label}.log")
    os.replace(log.name, detached.log)
    return detached
