"""Delivering the journal's unsent notifications. One that fails stays there for the next pass."""

import asyncio
import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from fleetctl import files, shell
from fleetctl.errors import FleetError
from fleetctl.inventory.schema import Inventory, Notify, Webhook
from fleetctl.providers import rate_limits
from fleetctl.report import Problem
from fleetctl.secrets import Secrets
from fleetctl.store import history
from fleetctl.store.history import Event
from fleetctl.text import duration, plain
from fleetctl.version import __version__

if TYPE_CHECKING:
    import httpx

TIMEOUT_S = 15.0
ATTEMPTS = 3
LONGEST_WAIT_S = 30.0
"""How long one delivery waits for a rate limit, in all. After that the message is left for a later pass."""
_DEFAULT_WAIT_S = 5.0
"""ntfy names no time, and allows one more request every 5 s."""
_NTFY_DAILY_QUOTA = 42908
MAX_BYTES = 4095
"""ntfy turns a longer message into an attachment."""
MAX_CHARACTERS = 1900
"""Discord accepts at most 2,000."""
_LOOKALIKES = str.maketrans({"@": "\uff20", "<": "\u2039", ">": "\u203a", "`": "'", "&": "\uff06"})


def without_markup(text: str) -> str:
    """Text that no chat service reads as a mention, a link's label or the end of a code block."""
    return plain(text).translate(_LOOKALIKES).replace("](", "] (")


def compose(events: Sequence[Event]) -> str:
    lines = ["fleetctl"]
    for index, event in enumerate(events):
        line = without_markup(event.message)
        text = "\n".join([*lines, line])
        if len(text) > MAX_CHARACTERS - 100 or len(text.encode()) > MAX_BYTES - 100:
            return "\n".join([*lines, f"... and {len(events) - index} more; see fleetctl events"])
        lines.append(line)
    return "\n".join(lines)


def format_of(url: str) -> str:
    parts = urlsplit(url)
    # The whole path of an ntfy address is its topic, which may be any word.
    if "ntfy" in (parts.hostname or "") and re.fullmatch(r"/[\w-]+", parts.path):
        return "ntfy"
    if parts.hostname == "hooks.slack.com" or re.search(r"^/services/|/slack$", parts.path):
        return "slack"
    if re.match(r"/api/(v\d+/)?webhooks/", parts.path):
        return "discord"
    return "ntfy" if "ntfy" in (parts.hostname or "") else "json"


def request_for(style: str, events: Sequence[Event]) -> dict[str, Any]:
    text = compose(events)
    if style == "slack":
        return {"json": {"text": text, "mrkdwn": False, "unfurl_links": False}}
    if style == "discord":
        return {"json": {"content": f"```\n{text}\n```", "allowed_mentions": {"parse": []}}}
    if style == "ntfy":
        return {"content": text.encode(), "headers": {"Content-Type": "text/plain; charset=utf-8"}}
    listed = [{"at": e.at, "kind": e.kind, "host": e.host, "message": without_markup(e.message)} for e in events]
    return {"json": {"version": 1, "text": f"```\n{text}\n```", "events": listed}}


async def _send(notify: Notify, folder: Path, secrets: Secrets, events: Sequence[Event]) -> None:
    if notify.webhook:
        await _post(notify.webhook, secrets, events)
    elif notify.command:
        text = (compose(events) + "\n").encode()
        ran = await shell.run("sh", "-c", notify.command, timeout_s=TIMEOUT_S, cwd=folder, stdin=text)
        if ran.status:
            raise FleetError("notify", f"the command exited with status {ran.status}")


class _RateLimit(msgspec.Struct):
    """The body of a 429, as Discord and ntfy write it."""

    retry_after: float | None = None
    code: int | None = None


async def _asked_wait_s(reply: "httpx.Response") -> float | None:
    """How long a 429 asks us to wait, or None if waiting would not help."""
    body = _RateLimit()
    with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
        body = msgspec.json.decode(await anext(reply.aiter_bytes(4096), b""), type=_RateLimit)
    if body.code == _NTFY_DAILY_QUOTA:
        return None
    asked = (rate_limits.retry_after_s(reply.headers.get("Retry-After", "")), body.retry_after)
    return max((max(0, seconds) for seconds in asked if seconds is not None), default=_DEFAULT_WAIT_S)


async def _post_once(url: str, style: str | None, events: Sequence[Event]) -> tuple[int, float | None]:
    """Returns the status, and the time after which another try may succeed."""
    import httpx

    # The address is a secret, and httpx's errors may quote it, so only their type is reported.
    try:
        async with (
            asyncio.timeout(TIMEOUT_S),
            httpx.AsyncClient(headers={"User-Agent": f"fleetctl/{__version__}"}) as http,
            http.stream("POST", url, timeout=TIMEOUT_S, **request_for(style or format_of(url), events)) as reply,
        ):
            return reply.status_code, await _asked_wait_s(reply) if reply.status_code == 429 else None
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ImportError) as error:
        raise FleetError("notify", f"the webhook cannot be reached ({type(error).__name__})") from None


async def _post(webhook: Webhook, secrets: Secrets, events: Sequence[Event]) -> None:
    url = webhook.url or ""
    if webhook.secret:
        url = (await secrets.get([webhook.secret]))[webhook.secret].strip()
    wait_s: float | None = rate_limits.paused_s(url)
    patience_s = LONGEST_WAIT_S
    for _ in range(ATTEMPTS):
        if wait_s is None:
            break
        if wait_s > patience_s:
            rate_limits.pause(url, wait_s)
            fix = f"it is kept, and the first pass after {duration(wait_s + 1)} sends it"
            raise FleetError("notify", "the webhook has asked for a pause (HTTP 429)", fix)
        await asyncio.sleep(wait_s)
        patience_s -= wait_s
        status, wait_s = await _post_once(url, webhook.format, events)
    if status >= 300:
        raise FleetError("notify", f"the webhook answered HTTP {status}")


async def send(inventory: Inventory, secrets: Secrets, events: Sequence[Event]) -> Problem | None:
    """Send these events now, without the journal."""
    try:
        if inventory.notify:
            await _send(inventory.notify, inventory.path.parent, secrets, events)
    except FleetError as error:
        fix = error.fix or "check `notify`; the next pass tries again"
        return Problem("notify", f"a notification was not delivered: {error.message}", fix=fix)
    return None


async def deliver(inventory: Inventory, secrets: Secrets) -> Problem | None:
    if inventory.notify is None:
        return None
    with files.held("notify", inventory.path) as ours:
        with history.opened(inventory.path, history.PASS_WAIT_S) as journal:
            unsent = journal.unsent() if ours else {}
        if not unsent:
            return None
        # A long message is cut short, so the latest digest goes first.
        events = sorted(unsent.values(), key=lambda event: -event.at if event.kind == "digest" else 1)
        if problem := await send(inventory, secrets, events):
            return problem
        with history.opened(inventory.path) as journal:
            journal.sent(unsent)
    return None
