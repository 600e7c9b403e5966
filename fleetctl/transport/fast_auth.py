"""Logging in with two fewer round trips than asyncssh normally takes.

asyncssh first tries the method `none` to learn which methods the server offers, and then asks whether a key is
acceptable before it signs with that key. RFC 4252 makes both steps optional, so this client skips them. They come after
the key exchange and the host key check, which are unchanged.

asyncssh has no option for this, so the client changes private parts of its connection. For that reason pyproject.toml
allows only one minor version of asyncssh. Run test_fast_auth.py before allowing another.
"""

from collections.abc import Callable, Sequence
from typing import Any

import asyncssh
from asyncssh.packet import Boolean, String

from fleetctl.transport.identities import is_hardware_key

_MOST_BANNER_CHARACTERS = 4000


class FastAuthClient(asyncssh.SSHClient):
    def __init__(
        self,
        accepts: Callable[[asyncssh.SSHKey], bool],
        keys: Sequence[asyncssh.SSHKeyPair],
        on_data: Callable[[], None],
    ) -> None:
        """`on_data` is called whenever the server has sent something, until the login has succeeded."""
        self._accepts = accepts
        self._on_data = on_data
        # An SSH agent or a hardware key may ask for a touch, or fail to sign, so those keys keep the usual two steps.
        self._file_keys = [key for key in keys if key.get_key_type() == "local" and not is_hardware_key(key.algorithm)]
        self._tried_none = False
        self.banner = ""
        """What the server has said before the login. Tailscale SSH sends a link there, and waits for a visit to it."""

    def auth_banner_received(self, msg: str, lang: str) -> None:
        self.banner = (self.banner + msg)[-_MOST_BANNER_CHARACTERS:]

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        return self._accepts(key)

    def connection_made(self, conn: Any) -> None:
        self._connection, self._send, self._try_next = conn, conn.send_userauth_request, conn.try_next_auth
        conn._auth_methods[:] = [b"publickey"]
        conn.send_userauth_request, conn.try_next_auth = self._sign_without_asking, self._try_none_last
        self._receive, conn.data_received = conn.data_received, self._note_data

    def _note_data(self, *data: Any) -> None:
        self._on_data()
        self._receive(*data)

    def auth_completed(self) -> None:
        self._connection.data_received = self._receive

    async def _sign_without_asking(self, method: bytes, *fields: bytes, **options: Any) -> None:
        """Turn the request that asks whether a key is acceptable into a signed login with that key."""
        for key in self._file_keys:
            if (method, *fields) == (b"publickey", Boolean(False), String(key.algorithm), String(key.public_data)):
                fields, options = (Boolean(True), *fields[1:]), {"key": key, "trivial": False}
        await self._send(method, *fields, **options)

    def _try_none_last(self, *, next_method: bool = False) -> None:
        """Try `none` once every key has failed. A server that has already identified the user may accept only that."""
        methods = self._connection._auth_methods
        if not methods[1 if next_method else 0 :] and not self._tried_none:
            self._tried_none = True
            methods.append(b"none")
        self._try_next(next_method=next_method)
