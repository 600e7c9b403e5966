"""The HTTP server for scrapes. It hands out the latest page, so a scrape never reaches a host or waits for one."""

import contextlib
import errno
import gzip
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

from fleetctl.errors import FleetError

_FIRST_PAGE_WAIT_S = 5.0
"""Half of Prometheus's default timeout for a scrape."""
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_FIXES = {
    errno.EADDRINUSE: "end the program that has this port, or give --listen another",
    errno.EACCES: "choose a port above 1023",
}


class _Page(NamedTuple):
    plain: bytes
    gzipped: bytes
    expires_at: float


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: str, port: int) -> None:
        self._page: _Page | None = None
        self._published = threading.Event()
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, port), _Handler)

    @property
    def url(self) -> str:
        address, port = self.socket.getsockname()[:2]
        return f"http://{_joined(address, port)}/metrics"

    def publish(self, text: str, good_for_s: float) -> None:
        plain = text.encode()
        self._page = _Page(plain, gzip.compress(plain, compresslevel=1), time.monotonic() + good_for_s)
        self._published.set()

    def page(self) -> _Page | None:
        """The latest page, unless there is none yet or it is too old to pass for the present."""
        self._published.wait(_FIRST_PAGE_WAIT_S)
        page = self._page
        return page if page and time.monotonic() < page.expires_at else None


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # The scraper has hung up.
            super().handle()

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self._reply(HTTPStatus.NOT_FOUND, b"The metrics are at /metrics.\n")
        elif (page := self.server.page()) is None:
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, b"There is no recent reading of the fleet yet.\n")
        elif "gzip" in self.headers.get("Accept-Encoding", ""):
            self._reply(HTTPStatus.OK, page.gzipped, "gzip")
        else:
            self._reply(HTTPStatus.OK, page.plain)

    do_HEAD = do_GET

    def _reply(self, status: HTTPStatus, body: bytes, encoding: str | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Type", _CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        if encoding:
            self.send_header("Content-Encoding", encoding)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Scrapes are not logged."""


def _joined(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


@contextlib.contextmanager
def serving(address: str, port: int) -> Iterator[Server]:
    """Answer scrapes in other threads, until the end of the block."""
    try:
        server = Server(address, port)
    except OSError as error:
        fix = _FIXES.get(error.errno or 0, "give an address of this machine, or only a port")
        raise FleetError("listen", f"cannot listen on {_joined(address, port)}: {error.strerror}", fix) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
