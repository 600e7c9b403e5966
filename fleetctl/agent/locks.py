"""File locks on local storage. The kernel releases each one when the processes that hold it exit."""

from __future__ import annotations

import fcntl
import os
import stat

from . import RequestError, procs
from .records import machine_key

_LOCAL = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
_NETWORK = {"beegfs", "ceph", "cifs", "fuse.glusterfs", "fuse.sshfs", "gpfs", "lustre", "nfs", "nfs4", "smb3", "wekafs"}


def filesystem(path: str) -> str:
    return _mount_of(path)[0]


def network_source(path: str) -> str | None:
    """The file server and the export that a path lies on, if it lies on one."""
    kind, source = _mount_of(path)
    return source if kind in _NETWORK else None


def _mount_of(path: str) -> tuple[str, str]:
    """The kind and the source of the file system."""
    path, found, depth = os.path.realpath(path) + "/", ("", ""), -1
    for line in os.fsdecode(procs.read("/proc/self/mounts")).splitlines():
        source, point, kind = line.split(" ")[:3]
        point = point.replace("\\040", " ").rstrip("/") + "/"
        if path.startswith(point) and len(point) >= depth:
            found, depth = (kind, source), len(point)
    return found


class Locks:
    def __init__(self, state_folder: str) -> None:
        # Keep locks beside the records, where no /tmp cleaner deletes them. On a network filesystem such as NFS locks
        # are unreliable, so there they go in /tmp.
        local = filesystem(state_folder) in _LOCAL
        self.folder = f"{state_folder}/locks" if local else f"/tmp/fleetctl-{os.getuid()}-{machine_key()}"

    def take(self, name: str) -> int | None:
        """Take the lock and return the descriptor that holds it, or None if another process has it."""
        if not os.path.isdir(self.folder):
            os.makedirs(os.path.dirname(self.folder), 0o700, exist_ok=True)
            os.makedirs(self.folder, 0o700, exist_ok=True)
        info = os.lstat(self.folder)
        if info.st_uid != os.getuid() or not stat.S_ISDIR(info.st_mode):
            raise RequestError("not_writable", f"{self.folder} belongs to another user", "have its owner remove it")
        descriptor = os.open(f"{self.folder}/{name}", os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return None
            raise
        return descriptor
