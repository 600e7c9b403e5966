"""The HTTP client for providers' APIs: authentication, paging, retries and error messages."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Literal

from fleetctl.errors import FleetError
from fleetctl.files import MAX_FILE_BYTES
from fleetctl.providers import rate_limits
from fleetctl.providers.instance import Addresses, Answer, Call
from fleetctl.providers.rows import Json, instance_id, malformed
from fleetctl.text import duration, excerpt
from fleetctl.version import __version__

if TYPE_CHECKING:
    import httpx

MAX_PAGES = 400
ATTEMPTS = 4
REQUEST_TIMEOUT_S = 20.0
REQUEST_INTERVAL_S = 1.0
"""The pause between pages and before the first retry. Providers allow about one request a second."""
_LONGEST_RETRY_AFTER_S = 60.0
"""If a provider asks for a longer wait, the listing fails, and so does every other until the wait is over."""


def redact(text: str, *known: str) -> str:
    """Remove API keys from text that came from a provider or its CLI."""
    for secret in filter(None, known):
        text = text.replace(secret, "***")
    return re.sub(r"(?i)(api[_-]?key=|token=|bearer )[^\s&'\"]+", r"\1***", text)


class _ExpiredCursor(FleetError):
    """The provider no longer accepts a page's cursor, so the listing must start again from the first page."""


class Client:
    def __init__(self, http: "httpx.AsyncClient", base: str, key: str, key_fix: str, addresses: Addresses) -> None:
        self.addresses = addresses
        self._http = http
        self._base = base
        self._key = key
        self._key_fix = key_fix

    async def pages(
        self, path: str, query: dict[str, str], cursor_name: str, read_page: Callable[[Json], tuple[list[Json], object]]
    ) -> tuple[list[Json], Json]:
        """Fetch every page of a listing. Returns the rows without duplicates, and the JSON of the last page."""
        rows: dict[str, Json] = {}
        cursors: list[str] = []
        restarted = False
        for _ in range(MAX_PAGES):
            try:
                document = await self.get(path, {**query, cursor_name: cursors[-1]} if cursors else query)
            except _ExpiredCursor:
                if restarted:
                    raise malformed("the provider keeps refusing its own cursor") from None
                rows, cursors, restarted = {}, [], True
            else:
                found, cursor = read_page(document)
                rows.update({instance_id(row): row for row in found})
                if not cursor:
                    return list(rows.values()), document
                if not isinstance(cursor, str) or cursor in cursors:
                    raise malformed("its pages go round in a circle")
                cursors.append(cursor)
            await asyncio.sleep(REQUEST_INTERVAL_S)
        raise malformed(f"it has more than {MAX_PAGES} pages")

    async def get(self, path: str, query: dict[str, str], may_be_gone: bool = False) -> Json:
        """Fetch one JSON object, retrying temporary failures. With `may_be_gone`, a 404 gives an empty object."""
        import httpx

        account = f"{self._base} {self._key}"
        if left_s := rate_limits.paused_s(account):
            raise _asked_to_wait(left_s)
        for attempt in range(1, ATTEMPTS + 1):
            wait_s = REQUEST_INTERVAL_S * 2 ** (attempt - 1)
            try:
                response, body = await self._request(path, query)
            except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
                detail = excerpt(redact(str(error), self._key)) or "no answer in time"
                failure = FleetError(
                    "source", f"cannot reach the provider: {detail}", "check the network and the `url`"
                )
            else:
                if response.status_code == 200:
                    return _document(body)
                if response.status_code == 404 and may_be_gone:
                    return {}
                failure = self._failure(response.status_code, body)
                if response.status_code != 429 and response.status_code < 500:
                    raise failure
                asked_s = rate_limits.retry_after_s(response.headers.get("Retry-After", ""))
                if asked_s is not None and asked_s > _LONGEST_RETRY_AFTER_S:
                    rate_limits.pause(account, asked_s)
                    raise _asked_to_wait(asked_s)
                wait_s = wait_s if asked_s is None else asked_s
            if attempt < ATTEMPTS:
                await asyncio.sleep(wait_s)
        raise failure

    async def change(self, call: Call) -> Answer:
        """Send a request that changes something, once."""
        import httpx

        if left_s := rate_limits.paused_s(f"{self._base} {self._key}"):
            return Answer("refused", _asked_to_wait(left_s).message, _asked_to_wait(left_s).fix)
        try:
            response, body = await self._request(call.path, {}, call.method, call.body)
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, FleetError) as error:
            detail = excerpt(redact(str(error), self._key)) or "no answer in time"
            if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.InvalidURL):
                return Answer("refused", f"cannot reach the provider: {detail}", "check the network")
            return Answer("unclear", f"the provider's answer was lost: {detail}")
        status, failure = response.status_code, self._failure(response.status_code, body)
        if not response.is_success:
            refused = 300 <= status < 500 and status != 408
            outcome: Literal["too_soon", "refused", "unclear"] = "refused" if refused else "unclear"
            fix = failure.fix if "API key" in failure.message else None
            return Answer("too_soon" if status == 429 else outcome, failure.message, fix)
        try:
            succeeded = call.succeeded(_document(body) if body.strip() else {})
        except FleetError:
            succeeded = None
        if succeeded is None:
            return Answer("unclear", "the provider's answer does not say whether it has acted")
        return Answer("accepted", "") if succeeded else Answer("refused", failure.message)

    async def _request(
        self, path: str, query: dict[str, str], method: str = "GET", document: Json | None = None
    ) -> "tuple[httpx.Response, bytes]":
        body = bytearray()
        async with (
            asyncio.timeout(REQUEST_TIMEOUT_S),
            self._http.stream(method, self._base + path, params=query, json=document) as reply,
        ):
            async for chunk in reply.aiter_bytes():
                body += chunk
                if len(body) > MAX_FILE_BYTES:
                    raise malformed(f"a page is larger than {MAX_FILE_BYTES >> 20} MiB")
        return reply, bytes(body)

    def _failure(self, status: int, body: bytes) -> FleetError:
        try:
            details = _document(body)
            details = details["error"] if isinstance(details.get("error"), dict) else details
            detail = str(next(filter(None, map(details.get, ("msg", "message", "detail", "error"))), ""))
        except FleetError:
            details, detail = {}, re.sub(r"<[^>]*>", " ", body[:2000].decode(errors="replace"))
        detail = excerpt(redact(detail, self._key))
        answer = f"HTTP {status}" + (f": {detail}" if detail else "")
        if status == 400 and details.get("error") == "invalid_token":
            return _ExpiredCursor("source", f"the provider answered {answer}", "try again in a minute")
        if details.get("code") == "global/account-inactive":
            fix = "check the account and its payment method on the provider's site"
            return FleetError("source", f"the account is not active ({answer})", fix)
        # Vast answers a bad key with 404. A 403 that is not JSON comes from a firewall, not from the API.
        if status == 401 or details.get("error") == "auth_error" or (status == 403 and details):
            return FleetError("source", f"the API key was refused ({answer})", self._key_fix)
        transient = status == 429 or status >= 500
        fix = "try again in a minute" if transient else "check the source's `url`, and that fleetctl is up to date"
        return FleetError("source", f"the provider answered {answer}", fix)


def _asked_to_wait(wait_s: float) -> FleetError:
    return FleetError(
        "source", "the provider has asked for a pause in requests", f"try again in {duration(wait_s + 1)}"
    )


def _document(body: bytes) -> Json:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise malformed("the reply is not the JSON of a listing")
    return document


@contextlib.asynccontextmanager
async def open_client(base_url: str, key: str, key_fix: str, addresses: Addresses) -> AsyncIterator[Client]:
    """A client for one provider's API. `key_fix` tells the user what to do if the key is refused."""
    import httpx

    if not re.fullmatch(r"[!-~]+", key):
        raise FleetError("source", "the API key holds spaces or other characters that no key has", key_fix)
    headers = {"Authorization": f"Bearer {key}", "User-Agent": f"fleetctl/{__version__}"}
    try:
        # httpx does not follow redirects by default, so the key is never sent to another server.
        http = httpx.AsyncClient(headers=headers, timeout=REQUEST_TIMEOUT_S)
    except (ImportError, OSError, ValueError) as error:
        raise FleetError("source", f"HTTP cannot be set up: {error}", "check the proxy and SSL variables") from None
    async with http:
        yield Client(http, base_url, key, key_fix, addresses)
