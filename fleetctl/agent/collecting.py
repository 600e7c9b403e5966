"""List the files of a job's `collect` path, and tell which of them are still being written."""

from __future__ import annotations

import glob
import os
import stat

from . import RequestError, procs
from .environment import host_path
from .locks import network_source
from .transfer import file_digest, list_files, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .link import Link
    from .messages import FindOutputs, FoundOutput, FoundOutputs


def find(link: Link, request: FindOutputs) -> tuple[list[str], FoundOutputs | None]:
    """Return each file's path, and the reply, which is None if the path does not exist or the glob has no match."""
    workdir = host_path(request["workdir"])
    top = host_path(request["path"], workdir)
    if not _exists(top):
        return [], None
    try:
        listed = list_files(link, f"{glob.escape(top)}/{request['glob']}" if request["glob"] else top, whole=True)
    except RequestError as error:
        if error.problem["code"] == "no_file":
            return [], None
        raise
    folder, being_written = top if os.path.isdir(top) else os.path.dirname(top), _open_for_writing(link)
    paths: list[str] = []
    files: list[FoundOutput] = []
    for path, file in listed:
        link.pause(0)
        try:
            info = os.stat(path) if file["kind"] == "file" else os.lstat(path)
        except FileNotFoundError:
            continue
        file.update({"name": printable(os.path.relpath(path, folder)), "size": info.st_size})
        is_open = (info.st_dev, info.st_ino) in being_written
        paths.append(path)
        files.append({"file": file, "stamp": stamp_of(info), "mtime_ns": info.st_mtime_ns, "is_open": is_open})
    place = printable(os.path.relpath(folder, workdir))
    return paths, {"files": files, "is_folder": folder == top, "place": place, "origin": _identity(folder)}


def _exists(path: str) -> bool:
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def stamp_of(info: os.stat_result) -> str:
    return f"{info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"


def _identity(folder: str) -> str:
    """It is the same on two hosts only if they share this very folder, through a file server or a bind mount."""
    info = os.stat(folder)
    return printable(f"{info.st_ino} {network_source(folder) or f'{procs.boot_id()} {info.st_dev}'}")[:300]


def _open_for_writing(link: Link) -> set[tuple[int, int]]:
    """The device and the inode of each file that a process of this user has open for writing."""
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        link.pause(0)
        try:
            descriptors = os.listdir(f"/proc/{pid}/fd")
        except OSError:
            continue
        for descriptor in descriptors:
            try:
                # The link's own mode says how the file was opened.
                if os.lstat(f"/proc/{pid}/fd/{descriptor}").st_mode & stat.S_IWUSR:
                    info = os.stat(f"/proc/{pid}/fd/{descriptor}")
                    found.add((info.st_dev, info.st_ino))
            except OSError:
                pass
    return found


def digest_if_unchanged(link: Link, path: str, stamp: str) -> str | None:
    """Return None if the file has been written or deleted since it was listed."""
    link.pause(0)
    try:
        digest = file_digest(path, lambda: link.pause(0))
        return digest if stamp_of(os.stat(path)) == stamp else None
    except FileNotFoundError:
        return None
