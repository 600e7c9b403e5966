"""The four kinds of secret store. Their errors never include a secret's value, or text that could contain one."""

import abc
import asyncio
import concurrent.futures
import io
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fleetctl import files, shell
from fleetctl.errors import FleetError
from fleetctl.model import Store

if TYPE_CHECKING:
    from keyring.backend import KeyringBackend

T = TypeVar("T")

SERVICE = "fleetctl"
FILE_FORMAT = 1
KEYRING_TIMEOUT_S = 10.0
COMMAND_TIMEOUT_S = 30.0
# A keyring cannot be listed, so the names that we stored are kept in one more entry.
_INDEX = ("fleetctl-index", "names")
_KEYRING_FIX = "unlock the keyring, or use `--store file`"


class Backend(abc.ABC):
    kind: str
    label: str

    @property
    def place(self) -> str:
        return f"the {self.label}"

    @abc.abstractmethod
    async def get(self, name: str) -> str | None:
        """The value, or None if it is not set. Raises FleetError if the store cannot answer."""

    def caveat(self, name: str) -> str:
        """Words to follow the label or the place, if they alone would mislead about a secret that was just read."""
        return ""

    async def caveat_for_writing(self) -> str:
        """The same, for a secret that is about to be stored."""
        return ""

    async def names(self) -> list[str]:
        return []

    async def put(self, name: str, value: str | None) -> str | None:
        """Store a value, or remove the secret if `value` is None. Returns the value that it had."""
        raise FleetError("secret_store", f"fleetctl cannot change the store `{self.label}`", "change it yourself")


class Environment(Backend):
    kind = label = "env"

    async def get(self, name: str) -> str | None:
        return os.environ.get(name)


class Keyring(Backend):
    kind = label = "keyring"

    def __init__(self) -> None:
        self._timed_out: FleetError | None = None
        self._caveats: dict[str, str] = {}

    async def _ask(self, question: "Callable[[KeyringBackend], T]", timeout_s: float) -> T:
        """Run a keyring call in a thread that can be abandoned, since a locked keyring may wait forever on a dialog."""
        if self._timed_out:
            raise self._timed_out
        answer: concurrent.futures.Future[T] = concurrent.futures.Future()
        answer.set_running_or_notify_cancel()

        def work() -> None:
            try:
                answer.set_result(question(_system_keyring()))
            except FleetError as error:
                answer.set_exception(error)
            except Exception as error:  # Backends raise D-Bus errors, RuntimeError and more.
                locked = "locked" in type(error).__name__.lower() or "dismissed" in str(error)
                reason = "locked" if locked else f"not available ({type(error).__name__})"
                answer.set_exception(FleetError("secret_store", reason, _KEYRING_FIX))

        threading.Thread(target=work, daemon=True).start()
        try:
            async with asyncio.timeout(timeout_s):
                return await asyncio.wrap_future(answer)
        except TimeoutError:
            self._timed_out = FleetError("secret_store", f"locked, or no answer in {timeout_s:g} s", _KEYRING_FIX)
            raise self._timed_out from None

    async def get(self, name: str) -> str | None:
        def read(ring: "KeyringBackend") -> tuple[str | None, str]:
            for member in _members(ring):
                if (value := member.get_password(SERVICE, name)) is not None:
                    return value, _plain_text_caveat(member)
            return None, ""

        value, self._caveats[name] = await self._ask(read, KEYRING_TIMEOUT_S)
        return value

    def caveat(self, name: str) -> str:
        return self._caveats.get(name, "")

    async def caveat_for_writing(self) -> str:
        try:
            return await self._ask(lambda ring: _plain_text_caveat(_members(ring)[0]), KEYRING_TIMEOUT_S)
        except FleetError:
            return ""  # Storing will meet the same error, and report it.

    async def names(self) -> list[str]:
        return (await self._ask(lambda ring: ring.get_password(*_INDEX), KEYRING_TIMEOUT_S) or "").split()

    async def put(self, name: str, value: str | None) -> str | None:
        def change(ring: "KeyringBackend") -> str | None:
            previous = ring.get_password(SERVICE, name)
            names = set((ring.get_password(*_INDEX) or "").split())
            if value is None:
                ring.delete_password(SERVICE, name)
                names.discard(name)
            else:
                ring.set_password(SERVICE, name, value)
                names.add(name)
            if ring.get_password(SERVICE, name) != value:
                raise FleetError("secret_store", "it did not keep the value", "use `--store file`")
            ring.set_password(*_INDEX, " ".join(sorted(names)))
            return previous

        # Long enough to type a password into the keyring's dialog.
        return await self._ask(change, 6 * KEYRING_TIMEOUT_S)


def _members(ring: "KeyringBackend") -> "list[KeyringBackend]":
    """Where several keyrings are installed, the library chains them. It reads them in order, and writes the first."""
    from keyring.backends.chainer import ChainerBackend

    return (list(ring.backends) if isinstance(ring, ChainerBackend) else []) or [ring]


def _plain_text_caveat(ring: "KeyringBackend") -> str:
    """The package keyrings.alt, which some distributions install, offers a keyring that is only a file."""
    if any(kind.__name__ == "PlaintextKeyring" for kind in type(ring).__mro__):
        return f" (really the unencrypted file {ring.file_path})"  # type: ignore[attr-defined]
    return ""


def _system_keyring() -> "KeyringBackend":
    import keyring

    ring = keyring.get_keyring()
    if type(ring).__module__ in ("keyring.backends.fail", "keyring.backends.null"):
        raise FleetError("secret_store", "none is available here", "use `--store file`")
    return ring


def parse_dotenv(text: str, origin: str) -> dict[str, str]:
    """Parse NAME=value lines. Variables are not expanded, so a `$` in a password stays as it is."""
    from dotenv.parser import parse_stream

    found = {}
    for binding in parse_stream(io.StringIO(text)):
        if binding.error or (binding.key and binding.value is None):
            source = binding.original.string
            line = binding.original.line + source.count("\n", 0, len(source) - len(source.lstrip()))
            raise FleetError("secret_store", f"{origin}:{line} is not NAME=value", "correct that line and its quotes")
        if binding.key and binding.value is not None:
            found[binding.key] = binding.value
    return found


def default_file() -> Path:
    return files.config_folder() / "secrets.json"


class File(Backend):
    """A file of secrets: either fleetctl's own JSON, or a `.env` file, which is only ever read."""

    kind = "file"

    def __init__(self, path: str | None) -> None:
        self.path = Path(path) if path else default_file()
        self.label = f"file {path}" if path else "file"

    @property
    def place(self) -> str:
        return str(self.path)

    def _read(self) -> tuple[dict[str, str], bool]:
        """Return the secrets, and whether fleetctl may rewrite the file."""
        text = files.read_text(self.path) if os.path.exists(self.path) else ""
        if not text.lstrip().startswith("{"):
            return parse_dotenv(text, str(self.path)), not text.strip()
        if self.path.stat().st_mode & 0o077:
            fix = f"chmod 600 {self.path}"
            raise FleetError("secret_store", f"other users can read it, until you run `{fix}`", fix)
        try:
            document = json.loads(text)
            if document["version"] > FILE_FORMAT:
                raise files.newer_format(self.path, document["version"], FILE_FORMAT)
            if all(isinstance(value, str) for value in document["secrets"].values()):
                return document["secrets"], True
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass
        raise FleetError("secret_store", f"{self.path} is damaged", "repair it, or delete it and store them again")

    async def get(self, name: str) -> str | None:
        return self._read()[0].get(name)

    async def names(self) -> list[str]:
        return list(self._read()[0])

    async def put(self, name: str, value: str | None) -> str | None:
        with files.editing(self.path):
            secrets, writable = self._read()
            if not writable:
                raise FleetError("secret_store", "fleetctl does not rewrite a .env file", f"edit {self.path}")
            previous = secrets.get(name)
            if value is None:
                secrets.pop(name, None)
            else:
                secrets[name] = value
            files.write_private(self.path, json.dumps({"version": FILE_FORMAT, "secrets": secrets}, indent=1) + "\n")
        return previous


class Command(Backend):
    kind = label = "command"

    def __init__(self, template: str, folder: Path) -> None:
        self._template = template
        self._folder = folder

    async def get(self, name: str) -> str | None:
        # A secret's name is a variable's name, which needs no quoting.
        command = self._template.replace("{name}", name)
        outcome = await shell.run("sh", "-c", command, timeout_s=COMMAND_TIMEOUT_S, cwd=self._folder)
        if outcome.status:
            raise FleetError("secret_store", f"`{command}` exited with status {outcome.status}", "run it by hand")
        return without_line_end(os.fsdecode(outcome.stdout)) or None


def without_line_end(text: str) -> str:
    return text[:-2] if text.endswith("\r\n") else text.removesuffix("\n")


def backend(store: Store, folder: Path) -> Backend:
    if store.kind == "command":
        return Command(store.argument or "", folder)
    if store.kind == "file":
        return File(store.argument)
    return Keyring() if store.kind == "keyring" else Environment()
