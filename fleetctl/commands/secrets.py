"""Store, remove and list secrets. No error message from this module contains a secret's value."""

import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from msgspec import Struct

from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory.schema import Inventory
from fleetctl.inventory.values import VARIABLE
from fleetctl.model import DEFAULT_STORES
from fleetctl.secrets import Secrets, changes, flaw
from fleetctl.secrets.stores import Backend, parse_dotenv

_WRITABLE_KINDS = ("keyring", "file")


class Destination(Struct, frozen=True):
    """The store to write to, and all the stores that a lookup searches."""

    backend: Backend
    all_stores: Secrets


class Stored(Struct, frozen=True):
    names: tuple[str, ...]
    location: str
    shadowed_by: dict[str, str | None]
    """For each secret that a lookup finds in another store first, that store's label."""
    changed: tuple[str, ...] = ()
    """The names that had another value before."""


class EnvFile(Struct, frozen=True):
    values: dict[str, str]
    empty: tuple[str, ...]
    """The names that have no value."""

    def __repr__(self) -> str:
        return f"EnvFile(names={list(self.values)}, empty={self.empty})"


class ListedSecret(Struct, frozen=True):
    name: str
    store: str | None
    """The label of the first store that has it, or None if it is missing."""
    pools: tuple[str, ...]
    """The pools and jobs that need it."""
    note: str | None = None
    """What the store's label does not tell, such as that the keyring is an unencrypted file."""


def _stores(inventory: Inventory | None) -> Secrets:
    return Secrets(inventory.secret_stores, inventory.path.parent) if inventory else Secrets(DEFAULT_STORES, Path())


def check_name(name: str) -> None:
    if not VARIABLE.fullmatch(name):
        # The message does not quote the name, because the user may have typed the value in its place.
        raise UsageError("usage", "that is not a variable's name", "use letters, digits and _, as in DATABASE_URL")


def _check_values(values: Mapping[str, str]) -> None:
    for name, value in values.items():
        check_name(name)
        if why := flaw(value):
            raise UsageError("usage", f"the value of {name} {why}", "give it another value; nothing was stored")


def find_destination(inventory: Inventory | None, kind: str) -> Destination:
    """Find the store of this kind, "keyring" or "file", among those that the inventory reads."""
    stores = _stores(inventory)
    for backend in stores.backends:
        if backend.kind == kind:
            return Destination(backend, stores)
    other = "file" if kind == "keyring" else "keyring"
    has_other = any(backend.kind == other for backend in stores.backends)
    fix = f"use `--store {other}`" if has_other else f"add `{kind}` to `secret_stores`"
    raise UsageError("usage", f"the inventory's secret_stores has no {kind}, so the secret would not be found", fix)


def parse_env_file(text: str, path: str) -> EnvFile:
    """Read and check the NAME=value lines of a .env file. `path` is used only in error messages."""
    try:
        found = parse_dotenv(text, path)
    except FleetError as error:
        raise UsageError("usage", error.message, error.fix) from None
    values = {name: value for name, value in found.items() if value}
    if not values:
        raise UsageError("usage", f"{path} holds no secrets", "write them as NAME=value, one a line")
    _check_values(values)
    return EnvFile(values, empty=tuple(name for name in found if name not in values))


async def _value_elsewhere(destination: Destination, name: str) -> str | None:
    """The value in the first other store that has one. Copying a secret from one store to another is no change."""
    for backend in (other for other in destination.all_stores.backends if other is not destination.backend):
        with contextlib.suppress(FleetError):
            if value := await backend.get(name):
                return value
    return None


async def store(destination: Destination, values: Mapping[str, str], dry_run: bool) -> Stored:
    """Store the values. If any name or value is invalid, none is stored."""
    _check_values(values)
    backend, stores = destination.backend, destination.all_stores
    place = backend.place + await backend.caveat_for_writing()
    if dry_run:
        return Stored(tuple(values), place, {})
    changed = []
    for name, value in values.items():
        try:
            previous = await backend.put(name, value)
        except FleetError as error:
            message = f"{name} was not stored: {backend.label}: {error.message}"
            raise FleetError(error.code, message, error.fix) from None
        if value != (previous := previous or await _value_elsewhere(destination, name)):
            changes.note(backend, name, time.time())
            changed += [name] if previous else []
    shadowed_by = {}
    if backend is not stores.backends[0]:
        for name in values:
            if (found_in := (await stores.look_up(name)).store) != backend.label:
                shadowed_by[name] = found_in
    return Stored(tuple(values), place, shadowed_by, tuple(changed))


async def remove(inventory: Inventory | None, name: str, kind: str | None, dry_run: bool) -> AsyncIterator[str]:
    """Remove a secret from the store of this kind, or from both the keyring and the file.

    Each location is yielded as soon as the secret is gone from it, so the caller learns of it even if the next fails.
    """
    check_name(name)
    kinds = (kind,) if kind else _WRITABLE_KINDS
    answers, removed = [], False
    for backend in _stores(inventory).backends:
        if backend.kind not in kinds:
            continue
        try:
            value = await backend.get(name)
        except FleetError as error:
            answers.append(f"{backend.label}: {error.message}")
            continue
        if value is None:
            answers.append(f"{backend.label}: not set")
            continue
        if not dry_run:
            await backend.put(name, None)
        removed = True
        yield backend.place + backend.caveat(name)
    if not removed:
        raise FleetError("secret_missing", f"{name} was not found ({'; '.join(answers)})", "see `fleetctl secret list`")


async def list_secrets(inventory: Inventory | None) -> list[ListedSecret]:
    """List, by name, every secret that the inventory needs or that a store holds."""
    stores = _stores(inventory)
    names = set(inventory.secret_names() if inventory else ())
    for backend in stores.backends:
        with contextlib.suppress(FleetError):
            # A .env file may hold names that are not variables. A command store would paste them into its shell line.
            names.update(filter(VARIABLE.fullmatch, await backend.names()))
    programs = (*inventory.pools, *inventory.jobs) if inventory else ()
    listed = []
    for name in sorted(names):
        users = tuple(program.name for program in programs if name in program.secrets)
        found = await stores.look_up(name)
        listed.append(ListedSecret(name, found.store, users, found.caveat.strip(" ()") or None))
    return listed
