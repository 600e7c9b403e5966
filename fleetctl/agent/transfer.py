"""Compare files on the host with the controller's, receive files, and read files to send back."""

from __future__ import annotations

import binascii
import glob
import os
import stat
from _blake2 import blake2b  # hashlib would load OpenSSL into every keeper that is forked afterwards.

from . import RequestError, whole_glob
from .environment import host_path
from .records import remove, write_failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from .link import Link
    from .messages import Chunk, FileFacts, FoundFile

CHUNK_BYTES = 1 << 18
MAX_FILES = 100_000


def file_digest(path: str, between_chunks: Callable[[], object] = lambda: None) -> str:
    digest = blake2b(digest_size=16)
    with open(path, "rb") as file:
        for number, chunk in enumerate(iter(lambda: file.read(CHUNK_BYTES), b"")):
            digest.update(chunk)
            if number % 16 == 15:
                between_chunks()
    return digest.hexdigest()


def differs(link: Link, path: str, wanted: FileFacts) -> bool:
    link.pause(0)
    try:
        info = os.stat(path)
        alike = stat.S_ISREG(info.st_mode) and info.st_size == wanted["size"]
        alike = alike and (not wanted["executable"] or os.access(path, os.X_OK))
        return not alike or file_digest(path, lambda: link.pause(0)) != wanted["digest"]
    except OSError:
        return True


def draft_beside(path: str) -> str:
    return f"{os.path.dirname(path)}/.fleetctl-{os.urandom(6).hex()}"


class Receiver:
    """Receives a file under a temporary name, and renames it only once it is complete."""

    def __init__(self, link: Link, note_write: Callable[[str, str], None]) -> None:
        """`note_write` is called with a file's path and digest, just before and just after the file is replaced."""
        self._link = link
        self._note_write = note_write
        self._draft: str | None = None

    def put(self, path: str, chunk: Chunk) -> None:
        try:
            if chunk["first"]:
                self.discard()
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._draft = draft_beside(path)
            assert self._draft
            # The host's umask applies to the mode, and a private file stays private.
            with open(os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_APPEND, chunk["mode"]), "wb") as file:
                file.write(binascii.a2b_base64(chunk["data"]))
            if chunk["digest"]:
                if file_digest(self._draft, lambda: self._link.pause(0)) != chunk["digest"]:
                    self.discard()
                    raise RequestError("files", f"{chunk['name']} changed while it was being sent", "try again")
                _outdate_bytecode(path, self._draft)
                self._note_write(path, chunk["digest"])
                os.replace(self._draft, path)
                self._draft = None
                self._note_write(path, chunk["digest"])
        except OSError as error:
            self.discard()
            raise write_failure(path, error) from None

    def discard(self) -> None:
        if self._draft:
            remove(self._draft)
        self._draft = None


def _outdate_bytecode(path: str, draft: str) -> None:
    """Python knows a module by its size and the second of its mtime, so a new version must have a later second."""
    if path.endswith(".py") and os.path.isfile(path):
        old, new = (int(os.stat(name).st_mtime) for name in (path, draft))
        if 0 <= old - new < 60:
            os.utime(draft, (old + 1, old + 1))


def list_files(link: Link, pattern: str, whole: bool) -> list[tuple[str, FoundFile]]:
    """Each file that `pull` would fetch or pass over: its path here, and what the controller is told about it.

    With `whole`, a glob is read as `whole_glob` reads it.
    """
    found: list[tuple[str, FoundFile]] = []
    for path, real_path, name in _find_files(link, host_path(pattern), whole):
        if len(found) == MAX_FILES:
            raise RequestError("files", f"{pattern} is more than {MAX_FILES:,} files", "pack them with tar first")
        try:
            info = os.stat(path)
            kind = "file" if stat.S_ISREG(info.st_mode) else "folder_link" if stat.S_ISDIR(info.st_mode) else "special"
        except OSError:
            try:
                info, kind = os.lstat(path), "broken_link"
            except FileNotFoundError:
                continue  # It was deleted after its folder was read.
        file: FoundFile = {
            "name": printable(name),
            "size": info.st_size,
            "mtime_s": max(0, int(info.st_mtime)),
            "mode": info.st_mode & 0o777,
            "kind": kind,
            "path": printable(path.replace("%", "%25")),
            "real_path": None if real_path == path else printable(real_path.replace("%", "%25")),
        }
        found.append((path, file))
    return found


def seal(link: Link, pattern: str) -> str:
    """A hash of the files' names, inodes, sizes and times. No program can set the time of an inode's last change."""
    digest = blake2b(digest_size=16)
    for path, file in sorted(list_files(link, pattern, whole=True), key=lambda found: found[0]):
        info = os.stat(path) if file["kind"] == "file" else None
        facts = info and (info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)
        digest.update(repr((path, file["kind"], facts)).encode())
    return digest.hexdigest()


def printable(name: str) -> str:
    """The controller removes unprintable characters from replies, which could give two files one name."""
    if name.isprintable():
        return name
    return "".join(c if c.isprintable() else "".join(f"%{b:02X}" for b in os.fsencode(c)) for c in name)


def _matches(link: Link, pattern: str, whole: bool) -> list[str]:
    try:
        os.stat(pattern)
        return [pattern]
    except PermissionError:
        raise  # A folder that cannot be read is not one that is missing.
    except OSError:
        return whole_glob.matches(pattern, lambda: link.pause(0)) if whole else sorted(glob.glob(pattern))


def _find_files(link: Link, pattern: str, whole: bool) -> Iterator[tuple[str, str, str]]:
    """Yield all but the folders at or under a path or glob. A link to a folder is followed only if it is a match.

    Each comes as its path, its real path, and its name relative to the matches' common parent.
    """
    tops = _matches(link, pattern, whole)
    if not tops:
        raise RequestError("no_file", f"there is no {pattern}", "check the path: it is relative to the home")
    base = os.path.commonpath([os.path.dirname(top) for top in tops])
    for top in tops:
        walk = (
            os.walk(top, onerror=_raise)
            if os.path.isdir(top)
            else [(os.path.dirname(top), [], [os.path.basename(top)])]
        )
        for folder, folders, names in walk:
            link.pause(0)
            real_folder = os.path.realpath(folder)
            for name in sorted(names + [name for name in folders if os.path.islink(os.path.join(folder, name))]):
                path = os.path.join(folder, name)
                yield path, os.path.join(real_folder, name), os.path.relpath(path, base)


def _raise(error: OSError) -> None:
    raise error


def read_chunks(path: str, size: int) -> Iterator[str]:
    """Yield a file in base64 chunks, stopping at the announced size because a log may keep growing."""
    with open(path, "rb") as file:
        for start in range(0, size, CHUNK_BYTES):
            yield binascii.b2a_base64(file.read(min(CHUNK_BYTES, size - start)), newline=False).decode()
