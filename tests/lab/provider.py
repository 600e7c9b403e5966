"""A provider's HTTP server, simulated on loopback. It replays the synthetic replies of tests/listings."""

import contextlib
import http.server
import json
import threading
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

LISTINGS = Path(__file__).parent.parent / "listings"
KEY = "FAKE-SECRET-api-key"


def sample(name):
    return json.loads((LISTINGS / f"{name}.json").read_text())


def vast_row(host, label=None, **changes):
    """A row of the sample listing, pointed at a lab host."""
    row = sample("vast-v1-page1")["instances"][0]
    direct = {"public_ipaddr": "127.0.0.1", "ports": {"22/tcp": [{"HostIp": "0.0.0.0", "HostPort": str(host.port)}]}}
    own = {"id": 9000000 + int(host.name[3:]), "label": label or f"neucodec-{host.name}", "ssh_host": None}
    return {**row, **direct, **own, **changes}


class Request(NamedTuple):
    path: str
    query: dict
    headers: dict
    body: bytes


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
                request = Request(url.path, dict(parse_qsl(url.query)), dict(self.headers), body)
                provider.requests.append(request)
                reply = (provider.script and provider.script.pop(0)) or provider.answer(request)
                body = reply["body"] if isinstance(reply["body"], str) else json.dumps(reply["body"])
                self.send_response(reply["status"])
                for name, value in {"Content-Length": len(body.encode()), **reply.get("headers", {})}.items():
                    self.send_header(name, value)
                with contextlib.suppress(ConnectionError):  # The client may have been killed.
                    self.end_headers()
                    self.wfile.write(body.encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def serve_vast(self, *pages):
        """Each page is a list of rows."""

        def answer(request):
            if request.headers.get("Authorization") != f"Bearer {KEY}":
                return {"status": 404, "body": {"success": False, "error": "auth_error", "msg": "Invalid user key"}}
            if request.path != "/api/v1/instances/":
                return {"status": 410, "body": {"success": False, "error": "deprecated_endpoint"}}
            cursors = [None, *(f"FAKE-SECRET+cursor/{number}==" for number in range(1, len(pages))), None]
            place = cursors.index(request.query.get("after_token"))
            counts = {"instances_found": len(pages[place]), "total_instances": sum(map(len, pages))}
            body = {"success": True, **counts, "next_token": cursors[place + 1], "instances": pages[place]}
            return {"status": 200, "body": body}

        self.answer = answer

    def close(self):
        self._server.shutdown()
        self._server.server_close()
