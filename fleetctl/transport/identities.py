"""The private keys to offer a host. Each key file and SSH agent is read once, however many hosts there are."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

import asyncssh
import asyncssh.sk

from fleetctl.errors import FleetError
from fleetctl.transport.ssh_config import Endpoint

AskPassphrase = Callable[[str], str | None]
_AGENT_TIMEOUT_S = 5


class _UnusableKey(NamedTuple):
    reason: str
    """Completes a sentence that begins with the key's path."""
    needs_passphrase: bool = False


class Identities:
    def __init__(self, ask: AskPassphrase | None) -> None:
        self._ask = ask
        self._agents: list[asyncssh.SSHAgentClient] = []
        self._agent_keys: dict[str, list[asyncssh.SSHKeyPair]] = {}
        self._offers: dict[object, list[asyncssh.SSHKeyPair] | FleetError] = {}
        self._files: dict[str, asyncssh.SSHKey | _UnusableKey] = {}
        self._lock = asyncio.Lock()

    async def offer(self, endpoint: Endpoint) -> list[asyncssh.SSHKeyPair]:
        """The keys to try, in order.

        sshd disconnects after six wrong keys. So configured keys come first, and the SSH agent's other keys are left
        out if the inventory has `key` or ssh's config has IdentitiesOnly.
        """
        paths = (endpoint.key,) if endpoint.key else endpoint.identity_files
        only_named = bool(endpoint.key) or endpoint.identities_only
        cache_key = (paths, only_named, endpoint.agent_socket, endpoint.certificate_files)
        async with self._lock:
            if cache_key not in self._offers:
                agent_keys = await self.keys_in_agent(endpoint.agent_socket)
                self._offers[cache_key] = self._choose(paths, only_named, agent_keys, endpoint)
        offer = self._offers[cache_key]
        if isinstance(offer, FleetError):
            raise FleetError(offer.code, offer.message, offer.fix)
        return offer

    def _choose(
        self, paths: tuple[str, ...], only_named: bool, agent_keys: list[asyncssh.SSHKeyPair], endpoint: Endpoint
    ) -> list[asyncssh.SSHKeyPair] | FleetError:
        keys: list[asyncssh.SSHKeyPair] = []
        for path in paths:
            public = _public_data(path) if agent_keys else None
            through_agent = [key for key in agent_keys if key.key_public_data == public]
            loaded = None if through_agent and path.endswith(".pub") else self._load(path)
            if isinstance(loaded, asyncssh.SSHKey) and is_hardware_key(loaded.algorithm):
                # The SSH agent can reach the device. asyncssh can only if the package fido2 is installed.
                through_agent = [key for key in agent_keys if key.key_public_data == loaded.public_data]
                if through_agent or not asyncssh.sk.sk_available:
                    loaded = None
            keys += _pairs(loaded, path, endpoint) if isinstance(loaded, asyncssh.SSHKey) else through_agent
        offered = {key.public_data for key in keys}
        if not only_named:
            keys += [key for key in agent_keys if key.public_data not in offered]
        locked = [path for path in paths if self._needs_passphrase(path)]
        if not keys and locked and self._ask and (passphrase := self._ask(locked[0])):
            self._files[locked[0]] = loaded = _read_key(locked[0], passphrase)
            if isinstance(loaded, asyncssh.SSHKey):
                return self._choose(paths, only_named, agent_keys, endpoint)
        if keys:
            return keys
        if locked:
            fix = f"run `ssh-add {locked[0]}`; cron has no SSH agent, and needs a key without a passphrase"
            return FleetError("ssh_key", f"{self._why_unusable(locked[0])}, and no SSH agent holds it", fix)
        if hardware := [path for path in paths if isinstance(self._files.get(path), asyncssh.SSHKey)]:
            message = f"the key {hardware[0]} is a hardware key, and no SSH agent holds it"
            return FleetError("ssh_key", message, f"run `ssh-add {hardware[0]}`, or set `via: openssh`")
        if len(paths) == 1:
            return FleetError("ssh_key", self._why_unusable(paths[0]), "set `key:` to a private key")
        return FleetError("ssh_key", "there is no SSH key to log in with", "set `key:` under `ssh`, or run `ssh-add`")

    def forget_failures(self) -> None:
        if any(isinstance(offer, FleetError) for offer in self._offers.values()):
            self.close()
            self._agents, self._agent_keys, self._offers = [], {}, {}
            self._files = {path: key for path, key in self._files.items() if isinstance(key, asyncssh.SSHKey)}

    def encrypted_keys(self, endpoint: Endpoint) -> list[str]:
        """The key files that were skipped because they need a passphrase."""
        return [path for path in endpoint.identity_files if self._needs_passphrase(path)]

    def _needs_passphrase(self, path: str) -> bool:
        key = self._files.get(path)
        return isinstance(key, _UnusableKey) and key.needs_passphrase

    def _why_unusable(self, path: str) -> str:
        key = self._files[path]
        assert isinstance(key, _UnusableKey)
        return f"the key {path} {key.reason}"

    def _load(self, path: str) -> asyncssh.SSHKey | _UnusableKey:
        if path not in self._files:
            self._files[path] = _read_key(path, None)
        return self._files[path]

    async def keys_in_agent(self, socket: str | None) -> list[asyncssh.SSHKeyPair]:
        if socket and socket not in self._agent_keys:
            keys: list[asyncssh.SSHKeyPair] = []
            self._agents.append(agent := asyncssh.SSHAgentClient(socket))
            with contextlib.suppress(OSError, ValueError, asyncssh.Error):  # A stale socket is common under tmux.
                async with asyncio.timeout(_AGENT_TIMEOUT_S):
                    keys = list(await agent.get_keys())
            self._agent_keys[socket] = keys  # A login that is cancelled must not leave the others without keys.
        return self._agent_keys.get(socket or "", [])

    def close(self) -> None:
        for agent in self._agents:
            agent.close()


def is_hardware_key(algorithm: bytes) -> bool:
    return algorithm.startswith(b"sk-")


def _read_key(path: str, passphrase: str | None) -> asyncssh.SSHKey | _UnusableKey:
    try:
        return asyncssh.read_private_key(path, passphrase)
    except FileNotFoundError:
        return _UnusableKey("does not exist")
    except OSError as error:
        return _UnusableKey(f"cannot be read ({error.strerror})")
    except (asyncssh.KeyImportError, asyncssh.KeyEncryptionError) as error:
        if passphrase:
            return _UnusableKey("did not open with that passphrase")
        # asyncssh has no exception of its own for a missing passphrase.
        if "Passphrase" in str(error):
            return _UnusableKey("is encrypted", needs_passphrase=True)
        return _UnusableKey("is not a private key that asyncssh can use")


def _public_data(path: str) -> bytes | None:
    for candidate in (path + ".pub", path):
        with contextlib.suppress(OSError, asyncssh.KeyImportError):
            return asyncssh.read_public_key(candidate).public_data
    return None


def _pairs(key: asyncssh.SSHKey, path: str, endpoint: Endpoint) -> list[asyncssh.SSHKeyPair]:
    certificates = []
    for file in filter(os.path.isfile, (*endpoint.certificate_files, f"{path}-cert.pub")):
        with contextlib.suppress(OSError, asyncssh.KeyImportError):
            certificates.append(asyncssh.read_certificate(file))
    return list(asyncssh.load_keypairs([key], certlist=certificates))
