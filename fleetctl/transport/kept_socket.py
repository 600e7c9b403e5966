"""Finding, starting and ending the connection process, and keeping other users away from it.

A state folder has at most one such process on each machine. It holds a lock on a private folder, and listens on a
socket in there. The folder is under /tmp, because a home may be shared among machines, and its path may be too long for
a socket. TMPDIR and XDG_RUNTIME_DIR are not followed, since they differ between a login and cron.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import signal
import socket
import stat
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from fleetctl import files
from fleetctl.errors import FleetError

_START_S = 3.0
_END_S = 10.0
_POLL_S = 0.01
# The caller's other variables may hold secrets.
_PASSED_ON = ("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "XDG_STATE_HOME")
# With these, glibc and macOS overwrite memory when it is freed, and so the secrets that have passed through it.
_SCRUBBING = {
    "PYTHONMALLOC": "malloc",
    "GLIBC_TUNABLES": "glibc.malloc.perturb=85:glibc.malloc.tcache_count=0",
    "MallocScribble": "1",
}
_SOL_LOCAL, _LOCAL_PEERCRED, _LOCAL_PEERPID, _XUCRED_BYTES = 0, 1, 2, 76


def socket_path() -> Path:
    key = hashlib.sha256(os.fsencode(files.state_folder())).hexdigest()[:16]
    return Path(f"/tmp/fleetctl-kept-{os.geteuid()}-{key}/socket")


def peer(connection: socket.socket) -> tuple[int, int]:
    """The process id and the user id at the other end, as the kernel knows them."""
    if sys.platform == "darwin":
        credentials = connection.getsockopt(_SOL_LOCAL, _LOCAL_PEERCRED, _XUCRED_BYTES)
        return connection.getsockopt(_SOL_LOCAL, _LOCAL_PEERPID), struct.unpack_from("II", credentials)[1]
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def connect() -> socket.socket | None:
    """A connection to the process, if there is one and it is this user's. This never waits."""
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    with contextlib.suppress(OSError):
        # In another user's folder, the socket could be a link to that of any program of this user's.
        if _is_own_folder(socket_path().parent.lstat()):
            connection.connect(str(socket_path()))
            if peer(connection)[1] == os.geteuid():
                return connection
    connection.close()
    return None


def _is_own_folder(info: os.stat_result) -> bool:
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.geteuid()


def _is_private(info: os.stat_result) -> bool:
    return _is_own_folder(info) and not info.st_mode & 0o077


@contextlib.contextmanager
def _lock() -> Iterator[int | None]:
    """Lock the folder, or yield None if another process has it. A folder that is not private raises PermissionError."""
    folder = socket_path().parent
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if not _is_private(os.fstat(lock)):
            raise PermissionError
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield None
        else:
            yield lock if has_folder(lock) else None
    finally:
        os.close(lock)


def has_folder(lock: int) -> bool:
    """Whether the locked folder is still the one at its path. A process that leaves removes it."""
    try:
        return os.path.samestat(os.fstat(lock), socket_path().parent.lstat())
    except OSError:
        return False


def remove_folder(lock: int) -> None:
    if has_folder(lock):
        with contextlib.suppress(OSError):
            socket_path().unlink(missing_ok=True)
            socket_path().parent.rmdir()


async def connect_or_start() -> socket.socket | None:
    """A connection to the process, which is started if there is none. None if that does not work in a short time."""
    deadline, started = time.monotonic() + _START_S, False
    while not (connection := connect()) and time.monotonic() < deadline:
        with _lock() as lock:
            if lock is not None and started:
                remove_folder(lock)
                return None
            if lock is not None:
                _start(lock)
                started = True
        await asyncio.sleep(_POLL_S)
    return connection


def _start(lock: int) -> None:
    """The new process inherits the lock. The shell leaves at once, so that the caller has no child to wait for."""
    subprocess.run(
        ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-P", "-m", "fleetctl.transport.kept_process", str(lock)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={name: os.environ[name] for name in _PASSED_ON if name in os.environ} | _SCRUBBING,
        pass_fds=[lock],
        start_new_session=True,
    )


def process_id() -> int | None:
    """The kernel answers this, so it works on a process that is stuck or of another version."""
    if connection := connect():
        with connection, contextlib.suppress(OSError):
            return peer(connection)[0] or None  # It is 0 for a process in another container.
    return None


async def end_process() -> int | None:
    """Kill the process, which has nothing to save, and wait until it has gone. Returns its id, if there was one."""
    folder, deadline, killed = socket_path().parent, time.monotonic() + _END_S, None
    while time.monotonic() < deadline:
        if pid := process_id():
            killed = pid
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        try:
            with _lock() as lock:
                if lock is not None:
                    remove_folder(lock)
                    return killed
        except FileNotFoundError:
            pass  # The process has just left by itself.
        except OSError:
            return killed  # No process is started in a folder that is not private.
        await asyncio.sleep(_POLL_S)
    fix = f"`lsof {folder}` shows which process it is; kill that"
    raise FleetError("controller", "the process that keeps connections has not ended", fix)
