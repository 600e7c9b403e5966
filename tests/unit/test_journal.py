"""The journal, and the notifications that are made from it."""

import contextlib
import sqlite3
from pathlib import Path

import pytest

from fleetctl import FleetError, files
from fleetctl.events import notifications
from fleetctl.store import history
from fleetctl.store.history import Event


def event(message):
    return Event(0, "start", "h", None, message)


def test_the_journal_is_bounded_and_keeps_inventories_apart():
    with history.opened(Path("a.yaml")) as journal:
        journal.add(event(f"{number} {'x' * 1000}") for number in range(history.MAX_EVENTS + 5))
        kept = journal.events()
    assert (len(kept), kept[0].message[:2], len(kept[0].message)) == (history.MAX_EVENTS, "5 ", 500)
    with history.opened(Path("b.yaml")) as journal:
        assert journal.events() == []


def test_a_newer_or_damaged_journal_is_refused_and_left_alone():
    with history.opened():
        path = files.state_folder() / "journal.sqlite"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    for content, words in ((path.read_bytes(), "format 99"), (b"not a database" * 99, "move it away")):
        path.write_bytes(content)
        with pytest.raises(FleetError, match=words), history.opened():
            pass
        assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("url", "style"),
    [
        ("https://hooks.slack.com/services/T/B/x", "slack"),
        ("https://discord.com/api/webhooks/1/x", "discord"),
        ("https://discord.com/api/webhooks/1/x/slack", "slack"),
        ("https://ntfy.sh/topic", "ntfy"),
        ("https://ntfy.sh/slack", "ntfy"),
        ("https://example.com/hooks/slack", "slack"),
        ("https://example.com/hook", "json"),
    ],
)
def test_each_service_gets_its_own_shape_within_its_limit(url, style):
    assert notifications.format_of(url) == style
    request = notifications.request_for(style, [event(f"<@U{number}> is unreachable") for number in range(500)])
    text = (
        request["content"].decode() if style == "ntfy" else request["json"]["content" if style == "discord" else "text"]
    )
    assert len(text) <= 2000 and "more; see fleetctl events" in text and not {"<", "@"} & set(text)
    assert style != "discord" or request["json"]["allowed_mentions"] == {"parse": []}
