"""The agent's replies, once they are validated. A host is someone else's machine, so amounts have limits."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fleetctl.agent.transfer import MAX_FILES
from fleetctl.model import Amount, Name, Notes, Short, Snapshot
from fleetctl.report import Problem


class Outcome(Struct, frozen=True):
    """How one start or stop went."""

    ok: bool
    exit_code: int | None = None
    not_ready: bool = False
    interrupted: bool = False
    """Another command stopped or replaced the new worker before it had settled."""
    log: tuple[str, ...] = ()
    problem: Problem | None = None


class Applied(Struct, frozen=True):
    results: dict[str, Outcome]
    snapshot: Snapshot


class SetupResult(Struct, frozen=True):
    state: str
    exit_code: int | None = None
    timed_out: bool = False
    notes: Notes = ()
    failure: Short | None = None
    log: tuple[str, ...] = ()


class FileContent(Struct, frozen=True):
    data: bytes | None


class TaskResult(Struct, frozen=True):
    data: Annotated[bytes, Meta(max_length=1 << 19)] | None = None
    """Escapes can make it longer than the file that the task wrote."""
    metrics: dict[str, Short] = {}
    notes: Notes = ()


class FileConflict(Struct, frozen=True):
    job: Short
    path: str


class Leased(Struct, frozen=True):
    conflict: FileConflict | None = None
    displaced: frozenset[int] = frozenset()
    changed: frozenset[int] = frozenset()
    kept: frozenset[int] = frozenset()
    stamps: frozenset[tuple[int, int, int]] = frozenset()
    project_inode: int | None = None


class Restored(Struct, frozen=True):
    restored: tuple[str, ...]
    missing: tuple[int, ...]
    edited: tuple[int, ...]


class FoundVersion(Struct, frozen=True):
    digest: Name
    size: Amount
    mode: Amount


class FoundFile(Struct, frozen=True):
    name: str
    size: Amount
    mtime_s: Amount
    mode: Annotated[int, Meta(ge=0, le=0o777)] = 0o666
    kind: Literal["file", "folder_link", "broken_link", "special"] = "file"
    path: Annotated[str, Meta(max_length=16_000)] = ""
    real_path: Annotated[str, Meta(max_length=16_000)] | None = None


class FoundOutput(Struct, frozen=True):
    file: FoundFile
    stamp: Short
    mtime_ns: Annotated[int, Meta(ge=-(1 << 63) + 1, le=(1 << 63) - 1)]
    is_open: bool


class FoundOutputs(Struct, frozen=True):
    files: Annotated[list[FoundOutput], Meta(max_length=MAX_FILES)]
    is_folder: bool
    place: Annotated[str, Meta(max_length=16_000)]
    origin: Short


class FileChunk(Struct, frozen=True):
    index: int
    data: bytes | None


class LogLines(Struct, frozen=True):
    worker: str
    lines: tuple[str, ...] | None
    problem: Problem | None = None


class CommandResult(Struct, frozen=True):
    exit_code: int | None = None
    lines: tuple[str, ...] = ()
    dropped_bytes: Amount = 0


class HostFacts(Struct, frozen=True):
    python: Short
    folder: str
    write_error: str | None
    free_mib: Amount
    killed_at_logout: bool
    loses_shared_memory: bool


Bytes = Annotated[int, Meta(ge=0, le=1 << 60)]
FolderSizes = Annotated[dict[str, Bytes | None], Meta(max_length=1000)]


class Swept(Struct, frozen=True):
    """What `clean` removed in one place."""

    logs: Amount
    records: Amount
    revisions: Amount
    freed_bytes: Bytes
    paths: Annotated[tuple[str, ...], Meta(max_length=1000)]
    failures: Annotated[tuple[str, ...], Meta(max_length=10)]
