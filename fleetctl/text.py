"""Helpers for wording messages, and for making untrusted text safe to show."""

import re
from collections.abc import Iterable, Iterator, Sequence

_LINE = re.compile(r".*\n|.+")
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~])")
# Control characters other than tab, characters that change the text's direction, and lone surrogates.
_CONTROLS = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Reduce text to one line with no control characters or escape sequences, which is safe to print."""
    if text.isprintable():
        return text
    return _CONTROLS.sub("", _ESCAPES.sub("", text).replace("\n", " "))


def encodable(text: str) -> str:
    """Replace with `?` each byte of an argument or a file name that was not valid UTF-8."""
    return text.encode(errors="replace").decode()


def lines_of(text: str, start: int = 0) -> Iterator[str]:
    """Each line with its newline, one at a time. A list of short lines would take thirty times the text's memory."""
    return (match[0] for match in _LINE.finditer(text, start))


def excerpt(output: bytes | str, limit: int = 200) -> str:
    """The start of a program's output, to quote in a message."""
    text = output.decode(errors="replace") if isinstance(output, bytes) else output
    line = " ".join(plain(text[: limit * 20]).split())
    return line if len(line) <= limit else line[:limit] + "..."


def count(number: int, noun: str) -> str:
    """A number and its noun, such as "1 host" or "2,000 hosts"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def some(names: Sequence[str], limit: int = 6) -> str:
    """Join names with commas, and end a long list with "and N more"."""
    rest = len(names) - limit
    return ", ".join(names) if rest <= 1 else f"{', '.join(names[:limit])} and {rest:,} more"


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` is most likely a misspelling of, if any is close."""
    import difflib

    folded = {choice.lower(): choice for choice in choices}
    found = difflib.get_close_matches(word.lower(), folded, n=1, cutoff=0.6)
    return folded[found[0]] if found else None


def duration(seconds: float) -> str:
    """A short, rounded-down duration, such as "90s" or "3h"."""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size * 2:
            return f"{int(seconds // size)}{unit}"
    return f"{int(seconds)}s"
