"""Running a program on the controller with limits on time and output, and finding the user's name."""

import asyncio
import contextlib
import getpass
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fleetctl.errors import FleetError
from fleetctl.files import MAX_FILE_BYTES

_REAP_WAIT_S = 5
_endings: set[asyncio.Task[int]] = set()


class Outcome(NamedTuple):
    status: int
    stdout: bytes
    stderr: bytes


def user_name() -> str:
    """The current user's name. In a container, the user id may be missing from the password file."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise FleetError("controller", f"the user id {os.getuid()} has no name here", "set LOGNAME to one") from None


async def run(
    *argv: str, timeout_s: float, cwd: Path | None = None, stdin: bytes = b"", env: Mapping[str, str] | None = None
) -> Outcome:
    """Run a program and collect its output. On a timeout or cancellation, it is killed along with its children."""
    pipe = asyncio.subprocess.PIPE
    spawning = asyncio.create_task(
        asyncio.create_subprocess_exec(
            *argv, stdin=pipe, stdout=pipe, stderr=pipe, cwd=cwd, env=env, start_new_session=True
        )
    )
    try:
        # If the spawn itself is cancelled, asyncio waits for pipes that the program's children may hold for ever.
        process = await asyncio.shield(spawning)
    except asyncio.CancelledError:
        with contextlib.suppress(OSError):
            _end(await spawning)
        raise
    except OSError as error:
        raise FleetError("command", f"cannot run {argv[0]}: {error.strerror}", f"install {argv[0]}") from None
    assert process.stdin and process.stdout and process.stderr
    process.stdin.write(stdin)
    process.stdin.close()
    readers = [asyncio.create_task(_read(stream)) for stream in (process.stdout, process.stderr)]
    try:
        async with asyncio.timeout(timeout_s):
            stdout, stderr = await asyncio.gather(*readers)
            return Outcome(await process.wait(), stdout, stderr)
    except TimeoutError:
        raise FleetError("command", f"it did not finish in {timeout_s:g} s", "run it by hand to see why") from None
    finally:
        for reader in readers:
            reader.cancel()
        _end(process)


def _end(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    release(process)


def release(process: asyncio.subprocess.Process) -> None:
    """Close a child's pipes, and kill it if it still runs. asyncio has no public call for this.

    Closing the whole transport could reap the child before asyncio's own watcher does, which then prints a warning.
    """
    for stream in (0, 1, 2):
        if pipe := process._transport.get_pipe_transport(stream):  # type: ignore[attr-defined]
            pipe.close()
    if process.returncode is None:
        with contextlib.suppress(OSError):
            os.kill(process.pid, signal.SIGKILL)
        ending = process._loop.create_task(process.wait())  # type: ignore[attr-defined]
        _endings.add(ending)
        ending.add_done_callback(_endings.discard)


async def await_released() -> None:
    """Wait until the released children are reaped. asyncio prints a warning for one that outlasts its loop."""
    loop = asyncio.get_running_loop()
    if ours := [ending for ending in list(_endings) if ending.get_loop() is loop]:
        await asyncio.wait(ours, timeout=_REAP_WAIT_S)


async def _read(stream: asyncio.StreamReader) -> bytes:
    data = bytearray()
    while chunk := await stream.read(1 << 16):
        data += chunk
        if len(data) > MAX_FILE_BYTES:
            raise FleetError("command", f"it printed more than {MAX_FILE_BYTES >> 20} MiB", "check the command")
    return bytes(data)
