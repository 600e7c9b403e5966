"""Wording for messages, and making other people's text safe to show."""

import re
from collections.abc import Iterable, Sequence

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)?|[ -/]*[0-~])")
# Control characters but the tab, those that reorder text, and halves of surrogate pairs.
_CONTROLS = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """One line that can do nothing to a terminal."""
    if text.isprintable():
        return text
    return _CONTROLS.sub("", _ESCAPES.sub("", text).replace("\n", " "))


def encodable(text: str) -> str:
    """With `?` for each byte of an argument or a file's name that was not UTF-8."""
    return text.encode(errors="replace").decode()


def excerpt(output: bytes | str, limit: int = 200) -> str:
    """The start of a program's output, to quote in a message."""
    text = output.decode(errors="replace") if isinstance(output, bytes) else output
    line = " ".join(plain(text[: limit * 20]).split())
    return line if len(line) <= limit else line[:limit] + "..."


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def some(names: Sequence[str], limit: int = 6) -> str:
    rest = len(names) - limit
    return ", ".join(names) if rest <= 1 else f"{', '.join(names[:limit])} and {rest:,} more"


def nearest(word: str, choices: Iterable[str]) -> str | None:
    import difflib

    folded = {choice.lower(): choice for choice in choices}
    found = difflib.get_close_matches(word.lower(), folded, n=1, cutoff=0.6)
    return folded[found[0]] if found else None


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size * 2:
            return f"{int(seconds // size)}{unit}"
    return f"{int(seconds)}s"
