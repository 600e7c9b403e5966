"""A provider's HTTP server, simulated on loopback. It replays the synthetic replies of tests/listings."""

import contextlib
import http.server
import json
import re
import threading
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

LISTINGS = Path(__file__).parent.parent / "listings"
KEY = "FAKE-SECRET-api-key"
_VAST_BAD_KEY = {"status": 404, "body": {"success": False, "error": "auth_error", "msg": "Invalid user key"}}


def instance_key(instance_id):
    return f"FAKE-SECRET-key-of-{instance_id}"


def sample(name):
    return json.loads((LISTINGS / f"{name}.json").read_text())


def vast_row(host, label=None, **changes):
    """A row of the sample listing, pointed at a lab host."""
    row = sample("vast-v1-page1")["instances"][0]
    direct = {"public_ipaddr": "127.0.0.1", "ports": {"22/tcp": [{"HostIp": "0.0.0.0", "HostPort": str(host.port)}]}}
    own = {"id": 9000000 + int(host.name[3:]), "label": label or f"neucodec-{host.name}", "ssh_host": None}
    return {**row, **direct, **own, **changes}


def _vast_page(pages, request):
    if request.headers.get("Authorization") != f"Bearer {KEY}":
        return _VAST_BAD_KEY
    if request.path != "/api/v1/instances/":
        return {"status": 410, "body": {"success": False, "error": "deprecated_endpoint"}}
    cursors = [None, *(f"FAKE-SECRET+cursor/{number}==" for number in range(1, len(pages))), None]
    place = cursors.index(request.query.get("after_token"))
    counts = {"instances_found": len(pages[place]), "total_instances": sum(map(len, pages))}
    body = {"success": True, **counts, "next_token": cursors[place + 1], "instances": pages[place]}
    return {"status": 200, "body": body}


class Request(NamedTuple):
    path: str
    query: dict
    headers: dict
    body: bytes
    method: str = "GET"


class Provider:
    """`script` holds replies to give first, None passing one request on. After it, `answer` decides."""

    def __init__(self):
        self.requests, self.script = [], []
        self.answer = lambda request: {"status": 200, "body": "ok"}
        provider = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                url = urlsplit(self.path)
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = Request(url.path, dict(parse_qsl(url.query)), dict(self.headers), body, self.command)
                provider.requests.append(request)
                reply = (provider.script and provider.script.pop(0)) or provider.answer(request)
                if reply.get("lost"):
                    return  # The connection closes with no answer.
                body = reply["body"] if isinstance(reply["body"], str) else json.dumps(reply["body"])
                self.send_response(reply["status"])
                for name, value in {"Content-Length": len(body.encode()), **reply.get("headers", {})}.items():
                    self.send_header(name, value)
                with contextlib.suppress(ConnectionError):  # The client may have been killed.
                    self.end_headers()
                    self.wfile.write(body.encode())

            do_POST = do_PUT = do_DELETE = do_GET

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def serve_vast(self, *pages):
        """Each page is a list of rows."""
        self.answer = lambda request: _vast_page(pages, request)

    def rent_vast(self, rows, on_release=lambda row: None):
        """An account whose instances can be stopped and destroyed. `rows` changes with them.

        The key `instance_key(ID)` may change that instance alone.
        """

        def answer(request):
            named = re.fullmatch(r"/api/v0/instances/(\d+)/", request.path)
            if request.method == "GET" or not named:
                return _vast_page([rows], request)
            if request.headers.get("Authorization") not in (f"Bearer {KEY}", f"Bearer {instance_key(named[1])}"):
                return _VAST_BAD_KEY
            row = next((row for row in rows if row["id"] == int(named[1])), None)
            if row is None:
                return {"status": 404, "body": {"success": False, "error": "no_such_instance"}}
            if request.method == "DELETE":
                rows.remove(row)
            elif request.method == "PUT" and json.loads(request.body) == {"state": "stopped"}:
                row.update(actual_status="exited", intended_status="stopped", cur_state="stopped")
            else:
                return {"status": 400, "body": {"success": False, "error": "invalid_args"}}
            on_release(row)
            return {"status": 200, "body": {"success": True}}

        self.answer = answer

    @property
    def changes(self):
        """The method and path of each request that was not a read."""
        return [(request.method, request.path) for request in self.requests if request.method != "GET"]

    def close(self):
        self._server.shutdown()
        self._server.server_close()
