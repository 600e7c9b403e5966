"""Delivering the journal's unsent notifications. One that fails stays there for the next pass."""

import asyncio
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fleetctl import files, shell
from fleetctl.errors import FleetError
from fleetctl.inventory.schema import Inventory, Notify, Webhook
from fleetctl.report import Problem
from fleetctl.secrets import Secrets
from fleetctl.store import history
from fleetctl.store.history import Event
from fleetctl.text import plain
from fleetctl.version import __version__

TIMEOUT_S = 15.0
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
        if sum(map(len, lines)) + len(lines) + len(line) > MAX_CHARACTERS - 100:
            return "\n".join([*lines, f"... and {len(events) - index} more; see fleetctl events"])
        lines.append(line)
    return "\n".join(lines)


def format_of(url: str) -> str:
    parts = urlsplit(url)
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


async def _post(webhook: Webhook, secrets: Secrets, events: Sequence[Event]) -> None:
    import httpx

    url = webhook.url or ""
    if webhook.secret:
        url = (await secrets.get([webhook.secret]))[webhook.secret].strip()
    # The address is a secret, and httpx's errors may quote it, so only their type is reported.
    try:
        async with (
            asyncio.timeout(TIMEOUT_S),
            httpx.AsyncClient(headers={"User-Agent": f"fleetctl/{__version__}"}) as http,
        ):
            request = request_for(webhook.format or format_of(url), events)
            async with http.stream("POST", url, timeout=TIMEOUT_S, **request) as reply:
                status = reply.status_code
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ImportError) as error:
        raise FleetError("notify", f"the webhook cannot be reached ({type(error).__name__})") from None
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
        with history.opened(inventory.path) as journal:
            unsent = journal.unsent() if ours else {}
        if not unsent:
            return None
        if problem := await send(inventory, secrets, list(unsent.values())):
            return problem
        with history.opened(inventory.path) as journal:
            journal.sent(unsent)
    return None
