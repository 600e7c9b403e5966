"""Starting the background scheduler, and talking to it.

An inventory has at most one, under a lock. It listens on a FIFO, which only its owner can open. The job store says what
there is to do, so a message only wakes it, or brings a job's secrets, which are never written to a disk.
"""

import asyncio
import contextlib
import fcntl
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.session.controller import Controller

_PATIENCE_S = 30.0
_LEAVING_S = 3.0
_MAX_LOG_BYTES = 1 << 20
SecretsByOwner = Mapping[str, dict[str, str]]


class Message(Struct, frozen=True):
    secrets: dict[str, dict[str, str]] = {}
    """By owner, those of jobs."""
    own_secrets: dict[str, str] = {}
    """Those that the scheduler may need itself, such as a provider's key."""
    leave_by: float = 0.0
    """Asks the scheduler to leave. One that was suspended until after this time stays, since nobody takes over."""


def bell_path(inventory: Path) -> Path:
    return files.lock_path("bell", inventory)


def log_path(inventory: Path) -> Path:
    return files.state_folder() / "controllers" / f"{files.lock_path('queue', inventory).name}.log"


def has_controller(inventory: Path, label: str) -> bool:
    """Some process holds the job's lock."""
    with files.held("job", inventory, label) as free:
        return not free


def is_locked(inventory: Path) -> bool:
    """A scheduler is there, perhaps on another machine that shares this home, or `handoff` is at work."""
    with files.held("scheduler", inventory) as free:
        return not free


def has_scheduler(inventory: Path) -> bool:
    try:
        os.close(os.open(bell_path(inventory), os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def ring(inventory: Path) -> None:
    """Have the scheduler read the job store now, if there is one. Otherwise it does so within two seconds."""
    with contextlib.suppress(OSError, FleetError), files.held("ringing", inventory) as ours:
        descriptor = os.open(bell_path(inventory), os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(descriptor, b"\n" * ours)
        finally:
            os.close(descriptor)


async def wake_scheduler(
    controller: Controller, secrets: SecretsByOwner | None = None, own_secrets: Mapping[str, str] | None = None
) -> None:
    """Call this after a job has been queued. With `secrets`, hold its lock, so that it is not taken up without them."""
    inventory, deadline = controller.inventory.path, controller.clock.monotonic() + _PATIENCE_S
    while not await _tell(controller, Message(dict(secrets or {}), dict(own_secrets or {})), deadline):
        if controller.clock.monotonic() >= deadline:
            message = "the job is queued, but the scheduler does not answer, or `handoff` is still at work"
            raise FleetError("scheduler", message, "`fleetctl wait` starts the scheduler once that has ended")
        with _lock(inventory) as lock:
            if lock is not None:
                try:
                    _start(inventory, lock)
                except OSError as error:
                    message = f"the job is queued, but the scheduler cannot be started: {error}"
                    raise FleetError("scheduler", message, "mend that, and run `fleetctl wait`") from None
            elif _is_on_another_machine(inventory) and not has_scheduler(inventory):
                return
            else:
                await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def without_scheduler(controller: Controller) -> AsyncIterator[None]:
    """Have the scheduler leave, and keep another from starting. Running tasks go on."""
    inventory, deadline = controller.inventory.path, controller.clock.monotonic() + _PATIENCE_S
    while True:
        with _lock(inventory) as lock:
            if lock is not None:
                yield
                return
        if controller.clock.monotonic() >= deadline:
            holder = _holder(inventory)
            message = f"the scheduler has not left; it is the process {holder[1]} on {holder[0]}"
            raise FleetError("scheduler", message, "end that process, which loses nothing, and run this again")
        left_s = deadline - controller.clock.monotonic() - _LEAVING_S
        await _tell(controller, Message(leave_by=controller.clock.time() + left_s), deadline)
        await asyncio.sleep(0.05)


def sign_lock(lock: int) -> None:
    """Write into the lock who holds it."""
    with contextlib.suppress(OSError):
        os.pwrite(lock, f"{socket.gethostname()} {os.getpid()}".ljust(300).encode(), 0)


def _holder(inventory: Path) -> list[str]:
    words = files.lock_path("scheduler", inventory).read_text().split()
    return words if len(words) == 2 else [socket.gethostname(), "unknown"]


def _is_on_another_machine(inventory: Path) -> bool:
    """Machines may share a home. A FIFO does not reach from one to another, but the job store does."""
    return _holder(inventory)[0] != socket.gethostname()


@contextlib.contextmanager
def _lock(inventory: Path) -> Iterator[int | None]:
    path = files.lock_path("scheduler", inventory)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise files.cannot_write(path, error) from None
    with open(descriptor, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield None
        else:
            sign_lock(file.fileno())
            yield file.fileno()


def _start(inventory: Path, lock: int) -> None:
    """The new process inherits the lock and the open FIFO, so it counts as there before Python has even started."""
    path, log = bell_path(inventory), log_path(inventory)
    with contextlib.suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    log.parent.mkdir(mode=0o700, exist_ok=True)
    mode = "wb" if log.exists() and log.stat().st_size > _MAX_LOG_BYTES else "ab"
    with open(path, "r+b", buffering=0) as bell, open(log, mode) as output:
        command = [sys.executable, "-P", "-m", "fleetctl", "scheduler", "-i", str(inventory)]
        # The shell leaves at once, so the scheduler is no child that the caller would have to wait for.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *command, str(lock), str(bell.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=inventory.parent,
            pass_fds=[lock, bell.fileno()],
            start_new_session=True,
            check=True,
        )


async def _tell(controller: Controller, message: Message, deadline: float) -> bool:
    """Say whether a scheduler has been sent all of the message. The newline before it ends one that was cut short."""
    inventory, data = controller.inventory.path, b"\n" + msgspec.json.encode(message) + b"\n"
    with (
        files.held("ringing", inventory) as ours,
        contextlib.suppress(OSError),
        open(os.open(bell_path(inventory), os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as bell,
    ):
        while ours and controller.clock.monotonic() < deadline:
            if not (data := data[bell.write(data) or 0 :]):
                return True
            await asyncio.sleep(0.02)
    return False
