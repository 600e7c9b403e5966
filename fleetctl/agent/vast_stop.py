"""Ask Vast to stop this very instance, with the key that Vast gave it. The key goes nowhere but into that request."""

from __future__ import annotations

import json
import os
import re
import signal
import time
from urllib.parse import urlsplit

from . import RequestError, procs, rental

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .link import Link

ACCEPTED, REFUSED, UNCLEAR = "accepted", "refused", "unclear"
_KEY = "CONTAINER_API_KEY"
_TIMEOUT_S = 10
_OTHERWISE = "or take out `self_stop` and leave the stop to `rebalance`"


def _own_key() -> str | None:
    return procs.environ_of(1).get(_KEY) or os.environ.get(_KEY)


def _is_private(url: str) -> bool:
    try:
        parts = urlsplit(url)
        on_loopback = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost")
        return bool(parts.hostname) and parts.port != 0 and (parts.scheme == "https" or on_loopback)
    except ValueError:
        return False


def check(instance: str, url: str) -> None:
    """Raise unless this host is that instance, and has its key."""
    own = rental.own_instance()
    if not instance.startswith("vast-"):
        raise RequestError("self_stop", f"{instance} is not rented from Vast", "take out `self_stop`")
    if own is None:
        message = f"the host does not show that it is {instance}: its CONTAINER_ID is missing or ambiguous"
        raise RequestError("self_stop", message, f"log in as root in Vast's own container, {_OTHERWISE}")
    if own != instance:
        message = f"the host says that it is {own}, and not {instance}"
        raise RequestError("self_stop", message, "check its address and its rental's id with `fleetctl hosts`")
    if not _own_key():
        message = f"the host has no {_KEY}, so it cannot stop itself"
        raise RequestError("self_stop", message, f"log in as root in Vast's own container, {_OTHERWISE}")
    if not _is_private(url):
        raise RequestError("self_stop", "the address of Vast's API does not begin with https://", "correct it")


def read_answer(status: int, body: bytes) -> tuple[str, str]:
    """The outcome, and words for the log. A reply can hold secrets, so only its error code is quoted."""
    try:
        answer = json.loads(body)
    except ValueError:
        answer = None
    answer = answer if isinstance(answer, dict) else {}
    code = answer.get("error")
    words = f"status {status}" + (f", {code}" if isinstance(code, str) and re.fullmatch("[a-z_]{1,30}", code) else "")
    if status == 200 and answer.get("success") is True:
        return ACCEPTED, words
    is_refusal = (status == 200 and answer.get("success") is False) or (300 <= status < 500 and status != 408)
    return REFUSED if is_refusal else UNCLEAR, words


def _send(instance: str, url: str) -> tuple[str, str]:
    """It follows no redirect. The text of an exception could quote the key, so only its type is given."""
    outcome = REFUSED
    try:
        import http.client

        parts = urlsplit(url)
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(parts.netloc, timeout=_TIMEOUT_S - 2)
        connection.connect()
        outcome = UNCLEAR
        path = f"{parts.path.rstrip('/')}/api/v0/instances/{instance.partition('-')[2]}/"
        headers = {"Authorization": f"Bearer {_own_key()}", "Content-Type": "application/json"}
        connection.request("PUT", path, json.dumps({"state": "stopped"}), {**headers, "User-Agent": "fleetctl"})
        response = connection.getresponse()
        return read_answer(response.status, response.read(1 << 16))
    except Exception as error:
        return outcome, f"{'no connection' if outcome == REFUSED else 'no answer'}: {type(error).__name__}"


def request_stop(link: Link, instance: str, url: str) -> tuple[str, str]:
    """A child sends it, so that a name lookup that hangs can be abandoned, and the watcher never loads OpenSSL."""
    check(instance, url)
    reader, writer = os.pipe()

    def send_stop() -> None:
        procs.detach("fleetctl-stop", [writer])
        signal.alarm(_TIMEOUT_S)
        os.write(writer, json.dumps(_send(instance, url)).encode())

    try:
        try:
            procs.fork(send_stop)
        finally:
            os.close(writer)
        deadline, ready = time.monotonic() + _TIMEOUT_S + 1, False
        while not ready and time.monotonic() < deadline:
            ready = bool(link.pause(deadline - time.monotonic(), reader))
        data = os.read(reader, 4096) if ready else b""
    finally:
        os.close(reader)
    outcome, words = json.loads(data) if data else (UNCLEAR, "no answer in time")
    return outcome, words
