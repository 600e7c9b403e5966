"""A TCP connection that is begun while asyncssh is still being imported.

That import takes longer than the round trips to the server's greeting, and than the server's own start.
"""

import asyncio
import socket


class EarlySocket:
    def __init__(self, address: str, port: int) -> None:
        self._socket: socket.socket | None = None
        self._connecting = asyncio.create_task(self._connect(address, port))

    async def _connect(self, address: str, port: int) -> bool:
        loop = asyncio.get_running_loop()
        try:
            family, kind, protocol, _, target = (await loop.getaddrinfo(address, port, type=socket.SOCK_STREAM))[0]
            self._socket = socket.socket(family, kind, protocol)
            self._socket.setblocking(False)
            await loop.sock_connect(self._socket, target)
        except (OSError, ValueError, OverflowError):
            return False
        return True

    async def take(self) -> socket.socket | None:
        """The socket, once. If it did not connect, the login tries in the usual way, and explains what fails."""
        if not await self._connecting:
            return None
        taken, self._socket = self._socket, None
        return taken

    def close(self) -> None:
        """The socket is closed only once the event loop no longer watches it."""
        self._connecting.cancel()
        self._connecting.add_done_callback(lambda _: self._socket.close() if self._socket else None)
