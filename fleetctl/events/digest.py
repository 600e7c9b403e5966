"""`notify.digest`: the report's summary, at regular times."""

from msgspec import Struct

from fleetctl.session.selection import Selection
from fleetctl.store.history import MAX_MESSAGE_CHARACTERS, Event, Journal
from fleetctl.telemetry.period import account_for
from fleetctl.telemetry.wording import summary

_MORE = " See fleetctl report for more."


class _Last(Struct):
    made_at: float
    due_at: float
    """Passes come a little late, and counting from this keeps a daily digest at its time of day."""


def due(journal: Journal, every_s: float | None, now: float) -> list[Event]:
    """The digest, if it is time for one. It must be queued in this transaction, so that it goes out exactly once."""
    if every_s is None:
        return []
    last = journal.ledger.memo("digest", _Last)
    if last is None or now < last.due_at - every_s:  # The second means that the clock was set back.
        journal.ledger.save_memo("digest", _Last(now, now))
        return []
    if now - last.due_at < every_s or now <= last.made_at:
        return []
    journal.ledger.save_memo("digest", _Last(now, now - (now - last.due_at) % every_s))
    sentences = summary(account_for(journal, last.made_at, now, Selection(), ()).period)
    text = " ".join(sentences)
    while len(text) > MAX_MESSAGE_CHARACTERS:
        sentences.pop()
        text = " ".join(sentences) + _MORE
    return [Event(now, "digest", None, None, text)]
