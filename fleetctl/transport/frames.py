"""Extracting the agent's messages (frames) from a stream that may also carry login banners and other noise.

A frame is a random token followed by one line of JSON. This module does no I/O.
"""

import json
from typing import Any

from fleetctl.errors import FleetError
from fleetctl.text import plain

MAX_FRAME_BYTES = 32 << 20
MAX_VALUES = 1_500_000
MAX_TEXT_CHARACTERS = 20_000
MAX_NOISE_BYTES = 4 << 20
_KEPT_NOISE_BYTES = 2000


def garbled(what: str) -> FleetError:
    return FleetError("bad_reply", f"the host's reply {what}", "run `fleetctl doctor`, and distrust this host")


def _cleaned(value: Any) -> Any:
    """Remove control characters from all text in a reply. A host may be hostile, and its text reaches terminals."""
    if isinstance(value, str):
        return plain(value[:MAX_TEXT_CHARACTERS])
    if isinstance(value, list):
        return [_cleaned(item) for item in value]
    if isinstance(value, dict):
        # `data` is a piece of a file, and is only ever decoded to bytes.
        return {plain(key): item if key == "data" else _cleaned(item) for key, item in value.items()}
    return value


class Frames:
    def __init__(self, token: str) -> None:
        self._token = token.encode()
        self._line = bytearray()
        self._noise_bytes = 0
        self._noise = b""

    @property
    def noise(self) -> bytes:
        """The beginning and the end of the output that was not part of any frame."""
        return self._noise + self._line[:_KEPT_NOISE_BYTES]

    def feed(self, data: bytes) -> list[tuple[str, Any]]:
        """Add received data, and return the kind and the body of each frame that it completes."""
        frames = []
        *ends, rest = data.split(b"\n")
        for end in ends:
            line = self._line + end
            self._line.clear()
            noise, token, body = line.partition(self._token)
            if noise:
                self._noise_bytes += len(noise)
                self._noise = self._noise[:_KEPT_NOISE_BYTES] + noise[-_KEPT_NOISE_BYTES:] + b"\n"
            if token:
                frames.append(self._decode(body))
        self._line += rest
        if len(self._line) > MAX_FRAME_BYTES:
            raise garbled(f"is larger than {MAX_FRAME_BYTES >> 20} MiB")
        if self._noise_bytes > MAX_NOISE_BYTES:
            raise garbled(f"is drowned in more than {MAX_NOISE_BYTES >> 20} MiB of other output")
        return frames

    @staticmethod
    def _decode(body: bytearray) -> tuple[str, Any]:
        if len(body) > MAX_VALUES and body.count(b",") + body.count(b"[") > MAX_VALUES:
            raise garbled(f"holds more than {MAX_VALUES:,} values")
        try:
            ((kind, value),) = json.loads(body).items()
            return kind, _cleaned(value)
        except (ValueError, AttributeError, RecursionError):
            raise garbled("is damaged") from None
