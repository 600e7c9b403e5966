"""Deciding which host keys to accept.

The user's known_hosts files come first, then the key that fleetctl pinned. For an unknown host, the first key that it
presents is accepted and pinned, unless host keys are strict.
"""

import contextlib
from pathlib import Path

import asyncssh

from fleetctl.errors import FleetError
from fleetctl.transport.pins import Pins, changed_key, forget_command, keygen_command, unknown_key
from fleetctl.transport.ssh_config import Endpoint

Keys = list[asyncssh.SSHKey]
_ALGORITHMS = (
    "ssh-ed25519",
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "rsa-sha2-512",
    "rsa-sha2-256",
)


class ExpectedKeys:
    """The host keys expected of one host. asyncssh calls `accepts` for any key that is not among them."""

    def __init__(self, pins: Pins, pin_name: str, strict: bool, fix: str) -> None:
        self.keys: Keys = []
        self.authorities: Keys = []
        self.revoked: Keys = []
        self.fix = fix
        self._pins = pins
        self._pin_name = pin_name
        self._strict = strict
        self._first_key: asyncssh.SSHKey | None = None

    @property
    def known(self) -> bool:
        return bool(self.keys or self.authorities)

    def accepts(self, key: asyncssh.SSHKey) -> bool:
        if self.known or self._strict:
            return False
        # `confirm` pins the key later, after the server has proved that it has the private key.
        self._first_key = self._first_key or key
        return key == self._first_key

    def algorithms(self) -> list[str]:
        """The host key algorithms to offer, starting with those of the known keys.

        The others are offered too, so that a new type of key is reported as a changed key and not as a failed
        handshake.
        """
        known = {name.decode() for key in self.keys for name in key.sig_algorithms}
        certified = [f"{name}-cert-v01@openssh.com" for name in _ALGORITHMS] if self.authorities else []
        return certified + sorted(_ALGORITHMS, key=lambda name: name not in known)

    def refusal(self, error: asyncssh.HostKeyNotVerifiable) -> FleetError:
        if "revoked" in str(error):
            return FleetError("host_key_changed", "the host key is marked as revoked", "give the host a new key")
        return changed_key(self.fix) if self.known else unknown_key()

    def confirm(self) -> None:
        """After a successful login to an unknown host, pin the key that it presented."""
        if self._first_key:
            key = " ".join(self._first_key.export_public_key().decode().split()[:2])
            if not self._pins.add(self._pin_name, key):
                raise changed_key(self.fix)


class Trust:
    def __init__(self) -> None:
        self._pins = Pins()
        self._files: dict[str, asyncssh.SSHKnownHosts] = {}

    def _file(self, path: str) -> asyncssh.SSHKnownHosts:
        if path not in self._files:
            self._files[path] = known = asyncssh.SSHKnownHosts()
            with contextlib.suppress(OSError):
                for line in Path(path).read_text(errors="replace").splitlines():
                    with contextlib.suppress(ValueError):  # ssh also ignores a malformed line.
                        known.load(line)
        return self._files[path]

    def expect(self, endpoint: Endpoint, instance: str | None, name: str) -> ExpectedKeys:
        pin_name = instance or endpoint.known_as
        expected = ExpectedKeys(self._pins, pin_name, endpoint.strict, forget_command(name))
        pinned = self._pins.keys(pin_name)
        for path in endpoint.known_hosts:
            # The name already includes the port. If given a port, asyncssh would fall back to the key for port 22.
            keys, authorities, revoked = self._file(path).match(endpoint.known_as, "", None)[:3]
            expected.revoked += revoked
            # Providers reuse addresses, so a known_hosts entry may belong to an earlier rental. For a rental it counts
            # only if host keys are strict and nothing is pinned.
            if (keys or authorities) and (not instance or (endpoint.strict and not pinned)):
                expected.keys += keys
                expected.authorities += authorities
                expected.fix = keygen_command(path, endpoint.known_as)
        if not expected.known:
            try:
                expected.keys = [asyncssh.import_public_key(key) for key in pinned]
            except asyncssh.KeyImportError:
                raise FleetError("host_key_changed", "the pinned key is damaged", f"run `{expected.fix}`") from None
        return expected
