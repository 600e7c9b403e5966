"""Logging in with two round trips fewer than asyncssh takes by itself.

It first tries the method `none`, to learn the server's methods, and then asks whether a key would do before it signs
with it. RFC 4252 makes both optional. They come after the key exchange and the host key check, and touch neither.

asyncssh has no option for this, so we reach inside its connection. If that has changed, the login is the usual one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import asyncssh
from asyncssh.packet import Boolean, String


class FastAuthClient(asyncssh.SSHClient):
    def __init__(self, accepts: Callable[[asyncssh.SSHKey], bool], keys: Sequence[asyncssh.SSHKeyPair]) -> None:
        self._accepts = accepts
        # An SSH agent may want a touch or a confirmation for each signature, so its keys are still asked about first.
        self._own_keys = [key for key in keys if key.get_key_type() == "local"]
        self._tried_none = False

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        return self._accepts(key)

    def connection_made(self, conn: Any) -> None:
        if getattr(conn, "_auth_methods", None) != [b"none"]:
            return
        if not (hasattr(conn, "send_userauth_request") and hasattr(conn, "try_next_auth")):
            return
        self._connection, self._send, self._try_next = conn, conn.send_userauth_request, conn.try_next_auth
        conn._auth_methods = [b"publickey"]
        conn.send_userauth_request, conn.try_next_auth = self._sign_at_once, self._leave_none_for_last

    async def _sign_at_once(self, method: bytes, *fields: bytes, **options: Any) -> None:
        for key in self._own_keys:
            if (method, *fields) == (b"publickey", Boolean(False), String(key.algorithm), String(key.public_data)):
                fields, options = (Boolean(True), *fields[1:]), {"key": key, "trivial": False}
        await self._send(method, *fields, **options)

    def _leave_none_for_last(self, *, next_method: bool = False) -> None:
        """Some servers know the user already, and accept nothing else."""
        methods = self._connection._auth_methods
        if not methods[1 if next_method else 0 :] and not self._tried_none:
            self._tried_none = True
            methods.append(b"none")
        self._try_next(next_method=next_method)
