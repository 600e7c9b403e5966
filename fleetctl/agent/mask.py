"""Mask secrets in a stream of bytes, even when a secret is split between two chunks."""

from __future__ import annotations

import json
import os
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

MASK = b"***"
# A shorter part of a secret would also match ordinary words.
_SHORTEST_PART = 8


def spellings(value: str) -> set[bytes]:
    """Return the forms in which a secret may be printed: whole, escaped, URL-encoded, by line, or a URL's password."""
    parts = [line.strip() for line in value.splitlines()] + re.findall(r"://[^/:@\s]*:([^\s]+)@", value)
    encoded = re.sub(rb"[^\w.~-]", lambda match: b"%%%02X" % match[0][0], os.fsencode(value)).decode()
    forms = {value, repr(value)[1:-1], json.dumps(value)[1:-1], value.replace("'", "'\\''"), encoded}
    forms.update(part for part in parts if len(part) >= _SHORTEST_PART)
    return {os.fsencode(form) for form in forms if form}


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._needles = [needle for secret in secrets for needle in spellings(secret)]
        self._held = b""
        self._covered = 0  # How many of the held bytes belong to a mask that was already written.

    def feed(self, chunk: bytes, final: bool = False) -> bytes:
        """Return the masked bytes that are safe to write.

        An ending that could begin a secret is held until the next chunk.
        """
        if not self._needles:
            return chunk
        data = self._held + chunk
        cut = len(data) if final else min(self._partial_match_start(data, needle) for needle in self._needles)
        output, done = [], self._covered
        for start, end in sorted(span for needle in self._needles for span in self._spans(data, needle)):
            if start >= cut:
                break
            if start >= done:
                output += [data[done:start], MASK]
            done = max(done, end)
        output.append(data[done:cut])
        self._held, self._covered = data[cut:], max(0, done - cut)
        return b"".join(output)

    @staticmethod
    def _spans(data: bytes, needle: bytes) -> list[tuple[int, int]]:
        spans, start = [], data.find(needle)
        while start >= 0:
            spans.append((start, start + len(needle)))
            start = data.find(needle, start + 1)
        return spans

    @staticmethod
    def _partial_match_start(data: bytes, needle: bytes) -> int:
        start = data.find(needle[0], max(0, len(data) - len(needle) + 1))
        while start >= 0 and not needle.startswith(data[start:]):
            start = data.find(needle[0], start + 1)
        return start if start >= 0 else len(data)
