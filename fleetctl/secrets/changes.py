"""When `secret set` and `secret import` last changed each secret, in `secret-changes.json` in the state folder.

The file holds names and times, and nothing that is derived from a value. Deleting it only makes the workers that
still have an old value look current.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.model import SecretChanges
from fleetctl.secrets.stores import Backend

FORMAT = 1


class _Document(msgspec.Struct):
    version: int = FORMAT
    controller: str = ""
    stores: dict[str, dict[str, float]] = {}
    """By the store's place and the secret's name."""


def _path() -> Path:
    return files.state_folder() / "secret-changes.json"


def _read() -> _Document:
    return files.read_json(_path(), _Document, FORMAT) or _Document()


def read(backends: Iterable[Backend]) -> SecretChanges:
    """The changes to the secrets in these stores."""
    document, changed_at = _read(), dict[str, float]()
    for backend in backends:
        for name, at in document.stores.get(backend.place, {}).items():
            changed_at[name] = max(at, changed_at.get(name, at))
    return SecretChanges(document.controller, changed_at)


def note(backend: Backend, name: str, now: float) -> None:
    try:
        with files.editing(_path()):
            document = _read()
            document.controller = document.controller or os.urandom(8).hex()
            # Stamps must rise even if the clock has been set back.
            latest = max((at for store in document.stores.values() for at in store.values()), default=0)
            document.stores.setdefault(backend.place, {})[name] = max(now, latest + 0.001)
            files.write_json(_path(), document)
    except FleetError as error:
        message = f"{name} was stored, but its workers will not show as outdated: {error.message}"
        raise FleetError(error.code, message, error.fix) from None
