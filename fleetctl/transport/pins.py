"""The host keys that fleetctl has accepted (pinned), kept in its own known_hosts file that ssh can read too."""

import os
import re
import shlex
from collections.abc import Collection

from fleetctl import files
from fleetctl.errors import FleetError

FORMAT = 1
_HEADER = f"# fleetctl pinned host keys, format {FORMAT}\n"


class Pins:
    def __init__(self) -> None:
        self.path = files.state_folder() / "known_hosts"
        self._keys: dict[str, list[str]] = {}
        self._read_at: tuple[int, int, int] | None = None

    def _stamp(self) -> tuple[int, int, int] | None:
        try:
            info = self.path.stat()
        except OSError:
            return None
        return info.st_ino, info.st_size, info.st_mtime_ns

    def _refresh(self) -> None:
        stamp = self._stamp()
        if stamp == self._read_at:
            return
        text = files.read_generated(self.path) if stamp else ""
        if (header := re.match(r"# fleetctl .*format (\d+)", text)) and int(header[1]) > FORMAT:
            raise files.newer_format(self.path, header[1], FORMAT)
        self._keys, self._read_at = {}, stamp
        for name, key in re.findall(r"(?m)^([^#\s]\S*) (\S+ \S+)", text):
            self._keys.setdefault(name, []).append(key)

    def keys(self, name: str) -> list[str]:
        """The keys pinned for a name, each written as `algorithm base64`."""
        self._refresh()
        return self._keys.get(name, [])

    def _append(self, text: str) -> None:
        try:
            with open(os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "a", encoding="utf-8") as file:
                if not file.tell():
                    file.write(_HEADER)
                elif os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                    file.write("\n")  # The file was edited by hand, and has no final newline.
                file.write(text)
        except OSError as error:
            raise files.cannot_write(self.path, error) from None

    def create(self) -> None:
        """Create the file with its header, so that the ssh program can append to it."""
        self._refresh()
        if self._read_at is None:
            with files.editing(self.path):
                self._append("")

    def add(self, name: str, key: str) -> bool:
        """Pin a key. Returns False if a different key was pinned for this name in the meantime."""
        with files.editing(self.path):
            if not self.keys(name):
                self._append(f"{name} {key}\n")
                self._keys[name], self._read_at = [key], self._stamp()
        return key in self._keys[name]

    def forget(self, names: Collection[str]) -> bool:
        """Remove the keys of these names, and say whether there were any."""
        with files.editing(self.path):
            if not any(map(self.keys, names)):
                return False
            kept = (f"{name} {key}\n" for name, keys in self._keys.items() if name not in names for key in keys)
            files.write_private(self.path, _HEADER + "".join(kept))
        return True


def forget_command(host: str) -> str:
    return f"fleetctl hosts --forget-key {host}"


def keygen_command(path: str, name: str) -> str:
    return shlex.join(["ssh-keygen", "-f", path, "-R", name])


def changed_key(fix: str) -> FleetError:
    message = "the host key has changed, so nothing was sent: the host was rebuilt, or someone is in between"
    return FleetError("host_key_changed", message, f"if you expected that, run `{fix}`")


def unknown_key() -> FleetError:
    fix = "log in once with ssh to add it to known_hosts, or set `host_keys: accept-new`"
    return FleetError("host_key_unknown", "the host key is not known, and host keys are strict", fix)
