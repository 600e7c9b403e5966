"""The records that fleetctl keeps on a host: one JSON file for each worker, in a folder for this machine alone.

The agent writes a record before the keeper starts its work. After that, only the keeper writes it.
"""

from __future__ import annotations

import errno
import json
import os
import time

from . import RequestError, procs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json

FORMAT = 1


def machine_key() -> str:
    """Identify this machine by id and hostname, since servers may share a home and cloned containers share an id."""
    machine_id = procs.read("/etc/machine-id").decode(errors="replace").strip() or "none"
    return "".join(c if c.isalnum() or c in "._-" else "_" for c in f"{machine_id[:32]}-{os.uname().nodename}")


def write_failure(path: str, error: OSError) -> RequestError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RequestError(
            "disk_full", f"the disk is full: cannot write in {os.path.dirname(path)}", "free some space"
        )
    return RequestError(
        "not_writable", f"cannot write in {os.path.dirname(path)}: {error.strerror}", "make that folder writable"
    )


def write_atomically(path: str, data: bytes, private: bool = True) -> None:
    draft = f"{path}.{os.getpid()}.new"
    os.makedirs(os.path.dirname(path), 0o700 if private else 0o777, exist_ok=True)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600 if private else 0o666), "wb") as file:
            file.write(data)
        os.replace(draft, path)
    except OSError:
        remove(draft)
        raise


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        pass


class Records:
    def __init__(self, kind: str = "workers") -> None:
        self.kind = kind
        # XDG_STATE_HOME is not followed: it differs between a login, sshd and cron, and a second folder would
        # mean a second set of workers.
        self.folder = os.path.expanduser(f"~/.local/state/fleetctl/hosts/{machine_key()}")

    def path(self, name: str) -> str:
        return f"{self.folder}/{self.kind}/{name}.json"

    def result_path(self, name: str) -> str:
        return f"{self.folder}/{self.kind}/{name}.result"

    def log_path(self, name: str) -> str:
        return f"{self.folder}/logs/{self.unique(name)}.log"

    def timeline_path(self, name: str, kind: str = "marks") -> str:
        return f"{self.folder}/timelines/{name}.{kind}"

    def unique(self, name: str) -> str:
        """Return a name for a log or lock file that cannot clash with that of another kind of record."""
        return name if self.kind == "workers" else f"{self.kind}+{name}"

    def names(self) -> list[str]:
        try:
            return sorted(name[:-5] for name in os.listdir(f"{self.folder}/{self.kind}") if name.endswith(".json"))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str) -> Json | None:
        return self.load(self.path(name), "launch")

    def load(self, path: str, required: str) -> Json | None:
        try:
            with open(path, "rb") as file:
                data, written = file.read(), os.fstat(file.fileno()).st_mtime
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            record: Json = json.loads(data)
            if record["version"] > FORMAT:
                message = f"a record has format {record['version']}, and this fleetctl reads up to {FORMAT}"
                raise RequestError("newer_format", message, "upgrade fleetctl")
            record[required]
        except (ValueError, KeyError, TypeError):
            # A power cut can leave a damaged file. If it was written before this boot, its processes are gone too.
            if written < time.time() - time.clock_gettime(time.CLOCK_BOOTTIME):
                return None
            raise RequestError("bad_record", f"the record {path} is damaged", "delete that file on the host") from None
        return record

    def save(self, path: str, record: Json) -> None:
        write_atomically(path, json.dumps({**record, "version": FORMAT}).encode())

    def write(self, record: Json) -> None:
        self.save(self.path(record["name"]), record)

    def update(self, record: Json) -> None:
        """Rewrite an existing record. On a full disk it is overwritten in place, which needs no new block."""
        try:
            self.write(record)
        except OSError:
            path, data = self.path(record["name"]), json.dumps({**record, "version": FORMAT}).encode()
            # Make room with spaces first, so that a record that outgrows its block is not left half written.
            with open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb") as file:
                file.write(b" " * (len(data) - os.fstat(file.fileno()).st_size))
            with open(path, "r+b", buffering=0) as file:
                file.write(data.ljust(os.fstat(file.fileno()).st_size))
