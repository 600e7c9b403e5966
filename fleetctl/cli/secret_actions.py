"""What the `secret` commands do."""

import asyncio
import contextlib
import os
import sys
from pathlib import Path

import click

from fleetctl import files, inventory
from fleetctl.cli.draw.screen import Cell, Screen
from fleetctl.cli.draw.tables import table
from fleetctl.cli.options import given
from fleetctl.cli.running import print_listing
from fleetctl.errors import FleetError, UsageError
from fleetctl.inventory.schema import Inventory
from fleetctl.inventory.values import VARIABLE
from fleetctl.model import DEFAULT_STORES
from fleetctl.secrets import MAX_SECRET_BYTES, Secrets, flaw
from fleetctl.secrets.stores import Backend, parse_dotenv, without_line_end
from fleetctl.text import some


def _inventory() -> Inventory | None:
    """Secrets can be stored before there is an inventory."""
    return inventory.load(given.get("inventory")) if inventory.locate(given.get("inventory")) else None


def _secrets(spec: Inventory | None) -> Secrets:
    return Secrets(spec.secret_stores, spec.path.parent) if spec else Secrets(DEFAULT_STORES, Path())


def _writable(secrets: Secrets, kind: str) -> Backend:
    for store in secrets.backends:
        if store.kind == kind:
            return store
    other = "file" if kind == "keyring" else "keyring"
    usable = any(store.kind == other for store in secrets.backends)
    fix = f"use `--store {other}`" if usable else f"add `{kind}` to `secret_stores`"
    raise UsageError("usage", f"the inventory's secret_stores has no {kind}, so the secret would not be found", fix)


def _check(name: str, value: str | None = None) -> None:
    if not VARIABLE.fullmatch(name):
        # It is not echoed: a value may have been typed in the name's place.
        raise UsageError("usage", "that is not a variable's name", "use letters, digits and _, as in DATABASE_URL")
    if value is not None and (why := flaw(value)):
        raise UsageError("usage", f"the value of {name} {why}", "give it another value; nothing was stored")


async def _put(secrets: Secrets, store: Backend, values: dict[str, str], dry_run: bool) -> None:
    if dry_run:
        click.echo(f"Would store {some(list(values))} in {store.place}.")
        return
    for name, value in values.items():
        try:
            await store.put(name, value)
        except FleetError as error:
            raise FleetError(error.code, f"{name} was not stored: {store.label}: {error.message}", error.fix) from None
    click.echo(f"Stored {some(list(values))} in {store.place}.")
    if store is secrets.backends[0]:
        return
    for name in values:
        if (found := (await secrets.look_up(name)).store) != store.label:
            click.echo(f"But {name} is also in `{found}`, which is asked first. Remove it there.", err=True)


def set_one(name: str, kind: str, dry_run: bool, extra_arguments: bool) -> None:
    if extra_arguments or "=" in name:
        fix = "give only the name, and type the value at the prompt or pipe it in"
        raise UsageError("usage", "a value on the command line shows in `ps` and in your shell's history", fix)
    _check(name)
    secrets = _secrets(_inventory())
    store = _writable(secrets, kind)
    if sys.stdin.isatty():
        value = click.prompt(f"Value of {name}", hide_input=True, err=True)
    else:
        value = without_line_end(os.fsdecode(sys.stdin.buffer.read(MAX_SECRET_BYTES + 3)))
    _check(name, value)
    asyncio.run(_put(secrets, store, {name: value}, dry_run))


def import_file(path: str, kind: str, dry_run: bool) -> None:
    try:
        text = files.decode(sys.stdin.buffer.read(), "stdin") if path == "-" else files.read_text(Path(path))
        found = parse_dotenv(text, path)
    except FleetError as error:
        raise UsageError("usage", error.message, error.fix) from None
    values = {name: value for name, value in found.items() if value}
    if not values:
        raise UsageError("usage", f"{path} holds no secrets", "write them as NAME=value, one a line")
    for name, value in values.items():
        _check(name, value)
    secrets = _secrets(_inventory())
    asyncio.run(_put(secrets, _writable(secrets, kind), values, dry_run))
    if len(values) < len(found):
        click.echo(f"Left out, being empty: {some([name for name in found if name not in values])}.", err=True)


async def _remove(stores: list[Backend], name: str, dry_run: bool) -> None:
    answers, removed = [], False
    for store in stores:
        try:
            value = await store.get(name)
        except FleetError as error:
            answers.append(f"{store.label}: {error.message}")
            continue
        if value is None:
            answers.append(f"{store.label}: not set")
            continue
        if not dry_run:
            await store.put(name, None)
        click.echo(f"{'Would remove' if dry_run else 'Removed'} {name} from {store.place}.")
        removed = True
    if not removed:
        raise FleetError("secret_missing", f"{name} was not found ({'; '.join(answers)})", "see `fleetctl secret list`")


def remove(name: str, kind: str | None, dry_run: bool) -> None:
    _check(name)
    kinds = [kind] if kind else ["keyring", "file"]
    stores = [store for store in _secrets(_inventory()).backends if store.kind in kinds]
    asyncio.run(_remove(stores, name, dry_run))


async def _whereabouts(secrets: Secrets, needed: list[str]) -> dict[str, str | None]:
    """The store of each secret that is needed or stored."""
    names = set(needed)
    for store in secrets.backends:
        with contextlib.suppress(FleetError):
            # A .env file may hold other names, and a command store would put them into its command.
            names.update(filter(VARIABLE.fullmatch, await store.names()))
    return {name: (await secrets.look_up(name)).store for name in sorted(names)}


def list_all(as_json: bool) -> None:
    spec = _inventory()
    stores = asyncio.run(_whereabouts(_secrets(spec), spec.secret_names() if spec else []))
    programs = (*spec.pools, *spec.jobs) if spec else ()
    users = {name: [program.name for program in programs if name in program.secrets] for name in stores}
    if as_json:
        print_listing(secrets=[{"name": name, "store": store, "pools": users[name]} for name, store in stores.items()])
        return
    if not stores:
        click.echo("No secrets yet. Store one with `fleetctl secret set NAME`.")
        return
    screen = Screen()
    rows: list[list[Cell]] = [
        [name, store or [("missing", "red")], ", ".join(users[name])] for name, store in stores.items()
    ]
    screen.show(table(["SECRET", "FOUND IN", "POOLS"], rows, screen.width))
