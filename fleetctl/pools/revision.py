"""A revision of a pool, and the definition of it that hosts and the controller store."""

import binascii
import json
from collections.abc import Mapping
from typing import Any, Self

import msgspec
from msgspec import Struct

from fleetctl.inventory.pool import Pool
from fleetctl.model import Host, LocalFile

_KEYS = [
    "command",
    "workdir",
    "activate",
    "env",
    "shared_env",
    "secrets",
    "strict",
    "files",
    "setup",
    "ready",
    "container_env",
    "pin",
    "log",
]
"""The keys that say what a worker runs. Counts, selectors and policies always come from the inventory."""


class Revision(Struct, frozen=True):
    pool: Pool
    files: list[LocalFile]
    """A file's `path` is empty if only the host has its content."""
    name: str
    earlier: bool = False
    """It is used in place of the inventory's revision."""

    @classmethod
    def of(cls, pool: Pool, files: list[LocalFile], earlier: bool) -> Self:
        return cls(pool, files, pool.revision([(file.name, file.digest, file.executable) for file in files]), earlier)

    @classmethod
    def from_settings(cls, today: Pool, settings: Mapping[str, Any], files: list[LocalFile]) -> Self:
        kept = {"shared_env": None} | {key: value for key, value in settings.items() if key in _KEYS}
        return cls.of(msgspec.convert(msgspec.to_builtins(today) | kept, Pool), files, earlier=True)

    @classmethod
    def from_definition(cls, today: Pool, data: bytes) -> Self | None:
        """Read the definition that a host has stored. Returns None if it is damaged."""
        try:
            document = json.loads(data)
            rows = msgspec.convert(document["files"], list[tuple[str, int, int, str]])
            files = [LocalFile(name, "", size, mode, digest) for name, size, mode, digest in rows]
            return cls.from_settings(today, document["settings"], files)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError, msgspec.ValidationError):
            return None

    @property
    def settings(self) -> dict[str, Any]:
        """It has the names of the secrets, and never their values."""
        return {
            key: getattr(self.pool, key) for key in _KEYS if key != "shared_env" or self.pool.shared_env is not None
        }

    def on(self, host: Host) -> "Revision":
        """The shared revision with the inventory's overrides for a host."""
        if not self.pool.overrides:
            return self
        pool = self.pool.on(host)
        return Revision(pool, self.files, self.name + pool.revision_suffix, self.earlier)

    def definition(self) -> str:
        rows = [(file.name, file.size, file.mode, file.digest) for file in self.files]
        text = json.dumps({"settings": self.settings, "files": rows})
        return binascii.b2a_base64(text.encode(), newline=False).decode()
