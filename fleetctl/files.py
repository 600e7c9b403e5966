"""The controller's own folders, and careful reading and writing of files."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs

from fleetctl.errors import FleetError

T = TypeVar("T")

MAX_FILE_BYTES = 64 << 20
_OFFICE_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"{\\rtf")
"""How .xlsx and .docx files, .xls and .doc files, and .rtf files begin."""


def _folder(variable: str, default: Path) -> Path:
    """The folder under an XDG variable if that is set, on macOS as well as Linux, and otherwise the default."""
    base = os.environ.get(variable, "")
    return Path(base, "fleetctl") if os.path.isabs(base) else default


def config_folder() -> Path:
    return _folder("XDG_CONFIG_HOME", platformdirs.user_config_path("fleetctl"))


def state_folder() -> Path:
    return _folder("XDG_STATE_HOME", platformdirs.user_state_path("fleetctl"))


def cache_folder() -> Path:
    return _folder("XDG_CACHE_HOME", platformdirs.user_cache_path("fleetctl"))


def home_as_tilde(path: str) -> str:
    """Write a leading `$HOME` as `~`."""
    return re.sub(r"^\$(?:HOME|\{HOME\})(?=/|\Z)", "~", path)


def under(folder: str | Path, path: str) -> str:
    """Resolve a path that is written in a file in `folder`.

    It may be relative to that folder, absolute, or under `~` or `$HOME`.
    """
    return os.path.join(folder, os.path.expanduser(home_as_tilde(path)))


def decode(data: bytes, origin: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and turn every line end into a newline. `origin` names the data in errors."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FleetError("file", f"{origin}:{line}: this is not UTF-8 text", "save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """Read a file that a person wrote. If it was pasted with a Markdown code fence around it, remove the fence."""
    data = read_bytes(path, limit)
    if data.startswith(_OFFICE_SIGNATURES):
        raise FleetError("file", f"{path} is a workbook or a document, not text", "save it as CSV or plain text")
    return unfenced(decode(data, str(path)))


def unfenced(text: str) -> str:
    """Remove a Markdown code fence. Its lines become empty lines, so that line numbers in errors stay right."""
    fenced = re.fullmatch(r"(\s*)```[\w-]*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def read_generated(path: Path) -> str:
    """Read a text file that a program wrote."""
    return decode(read_bytes(path, MAX_FILE_BYTES), str(path))


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise FleetError("file", f"cannot read {path}: {error.strerror}", "check the path and its mode") from None
    if len(data) > limit:
        raise FleetError("file", f"{path} is larger than {limit >> 20} MiB", "check that this is the file you meant")
    return data


def names_in(folder: Path) -> list[str]:
    """A folder that does not exist is empty. Unlike a glob, one that cannot be read raises OSError."""
    try:
        return sorted(os.listdir(folder))
    except FileNotFoundError:
        return []


def write_private(path: Path, text: str) -> None:
    """Replace a file atomically, readable by its owner alone."""
    write_atomically(path, text.encode(), 0o600)


def write_atomically(path: Path, data: bytes, mode: int) -> None:
    """Replace a file, or the one that a link leads to."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise cannot_write(path, error) from None


def read_json(path: Path, kind: type[T], known_format: int) -> T | None:
    """Read one of fleetctl's own JSON files, which has a `version`. Returns None if there is no such file."""
    if not os.path.exists(path):
        return None
    try:
        document = json.loads(read_generated(path))
        if document["version"] > known_format:
            raise newer_format(path, document["version"], known_format)
        return msgspec.convert(document, kind)
    except (ValueError, KeyError, TypeError, msgspec.ValidationError):
        raise FleetError("file", f"{path} is damaged", "restore it from a backup, or delete it") from None


def write_json(path: Path, document: object) -> None:
    write_private(path, json.dumps(msgspec.to_builtins(document)) + "\n")


def cannot_write(path: Path, error: OSError) -> FleetError:
    return FleetError("file", f"cannot write {path}: {error.strerror}", "check the folder's mode and the free space")


@contextlib.contextmanager
def editing(path: Path) -> Iterator[None]:
    """Keep other fleetctl processes from changing a file between our read and our write."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
    except OSError as error:
        raise cannot_write(path, error) from None
    try:
        # NFS cannot lock a folder. The write is still atomic there.
        with contextlib.suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def lock_path(purpose: str, inventory: Path, *words: str) -> Path:
    key = hashlib.sha256(os.fsencode("\0".join([str(inventory.resolve()), *words]))).hexdigest()[:16]
    return state_folder() / "locks" / f"{purpose}-{key}"


@contextlib.contextmanager
def held(purpose: str, inventory: Path, *words: str) -> Iterator[bool]:
    """Try to take a lock on this machine, and yield whether that worked. The lock ends if the process dies."""
    path = lock_path(purpose, inventory, *words)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise cannot_write(path, error) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True
    finally:
        os.close(lock)


def newer_format(path: Path, found: object, known: int) -> FleetError:
    return FleetError(
        "newer_format", f"{path} has format {found}, and this fleetctl reads up to {known}", "upgrade fleetctl"
    )
