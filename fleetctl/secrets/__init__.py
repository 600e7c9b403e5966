"""Looking up secrets in their stores. A value is only handed out to be sent to a worker, a provider or a webhook."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from fleetctl.errors import FleetError
from fleetctl.model import Store
from fleetctl.secrets.stores import Backend, backend

MAX_SECRET_BYTES = 100_000
"""Linux limits one environment variable to 128 KiB."""


class Lookup(Struct, frozen=True):
    """Where a secret was found, or what each store answered. It is safe to print."""

    name: str
    store: str | None
    answers: tuple[str, ...]
    keyring_works: bool = False
    """The keyring answered that it does not have this secret, so the secret could be stored there."""
    has_file_store: bool = False
    caveat: str = ""
    """Words to follow `store` wherever it is shown."""

    def error(self) -> FleetError:
        if self.keyring_works or self.has_file_store:
            fix = f"store it with `fleetctl secret set {self.name}{'' if self.keyring_works else ' --store file'}`"
        else:
            fix = "put it in one of those stores, or add `file` to `secret_stores`"
        return FleetError("secret_missing", f"the secret {self.name} was not found ({'; '.join(self.answers)})", fix)


def flaw(value: str) -> str | None:
    """Why a value cannot be used as an environment variable, or None if it can."""
    if not value:
        return "is empty"
    if "\0" in value:
        return "holds a NUL character"
    return "is longer than 100 KB" if len(value.encode(errors="replace")) > MAX_SECRET_BYTES else None


class Secrets:
    """The secret stores, for one run. Each secret is read at most once, when it is first needed."""

    def __init__(self, stores: Sequence[Store], folder: Path) -> None:
        self.backends: list[Backend] = [backend(store, folder) for store in stores]
        self._lookups: dict[str, asyncio.Task[Lookup]] = {}
        self._values: dict[str, str] = {}
        self._supplied = set[str]()
        # Lookups run one at a time, because a store may prompt for a passphrase.
        self._lock = asyncio.Lock()

    def _task(self, name: str) -> asyncio.Task[Lookup]:
        if name not in self._lookups:
            self._lookups[name] = asyncio.create_task(self._find(name))
        return self._lookups[name]

    async def _find(self, name: str) -> Lookup:
        answers = []
        keyring_works = False
        async with self._lock:
            for store in self.backends:
                try:
                    value = await store.get(name)
                except FleetError as error:
                    answers.append(f"{store.label}: {error.message}")
                    continue
                if value is not None and not flaw(value):
                    self._values[name] = value
                    return Lookup(name, store.label, (), caveat=store.caveat(name))
                keyring_works |= store.kind == "keyring" and value is None
                answers.append(f"{store.label}: {'not set' if value is None else f'the value {flaw(value)}'}")
        has_file_store = any(store.kind == "file" for store in self.backends)
        return Lookup(name, None, tuple(answers) or ("secret_stores is empty",), keyring_works, has_file_store)

    async def look_up(self, name: str) -> Lookup:
        if name in self._supplied:
            return Lookup(name, "another command", ())
        return await asyncio.shield(self._task(name))

    async def ready(self, names: Iterable[str], wait_s: float | None) -> bool:
        """Start reading these secrets, and say whether all lookups finished within `wait_s`."""
        pending = [task for task in map(self._task, names) if not task.done()]
        if pending:
            await asyncio.wait(pending, timeout=wait_s)
        return all(task.done() for task in pending)

    async def get(self, names: Iterable[str]) -> dict[str, str]:
        found = {}
        for name in names:
            lookup = await self.look_up(name)
            if lookup.store is None:
                raise lookup.error()
            found[name] = self._values[name]
        return found

    def known(self) -> dict[str, str]:
        return dict(self._values)

    def supply(self, values: Mapping[str, str]) -> bool:
        """Take values that another process has read. Says whether any of them is news."""
        news = {name: value for name, value in values.items() if self._values.get(name) != value}
        self._supplied.update(news)
        self._values |= news
        return bool(news)

    def forget_missing(self) -> None:
        """Have secrets that were not found looked up again, since they may have been stored in the meantime."""
        self._lookups = {name: task for name, task in self._lookups.items() if name in self._values or not task.done()}

    def close(self) -> None:
        for task in self._lookups.values():
            task.cancel()
