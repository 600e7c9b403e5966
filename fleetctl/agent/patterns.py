"""Match the regular expressions that users write, within a time limit.

A pattern can take hours on unlucky text, and older Pythons cannot interrupt a search. So the matching is done in a
child that holds no lock, and that the kernel ends when its time is up, even if the agent has gone. The limit is in
processor time, so that a busy host does not make a good pattern fail.
"""

from __future__ import annotations

import json
import os
import re
import signal
import time

from . import RequestError, procs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import TypeVar

    from .link import Link

    Result = TypeVar("Result")

LIMIT_S = 1.0
_CHARACTERS_PER_EXTRA_S = 2 << 20
_LONGEST_WAIT_S = 10
"""How long to wait, beyond the limit, for a child that gets no processor time or is stuck on a disk."""
_MOST_FAILURES = 3
_MAX_QUOTED = 60


class PatternError(RequestError):
    """A pattern gave no answer. That is not the same as finding nothing."""


class Pattern:
    """A user's pattern, for one request. After a few failures it is no longer tried, so that they do not add up."""

    def __init__(self, link: Link, key: str, text: str, flags: int = 0) -> None:
        """`key` is what the user knows it by, such as `progress` or `--grep`."""
        self._link = link
        self._name = f"the `{key}` pattern '{text if len(text) <= _MAX_QUOTED else text[: _MAX_QUOTED - 3] + '...'}'"
        # What a leading `.*` cannot match from the start of a line, it cannot match from later in that line either.
        # Trying every position all the same is the usual reason for a slow search.
        self._text = r"(?<![^\n])" + text if re.match(r"\.\*(?![?+])", text) else text
        self._flags = flags
        self._failures = 0

    def select(self, texts: list[str]) -> list[str]:
        """Return the texts in which the pattern is found, or raise PatternError."""
        if not texts:
            return []
        limit_s = LIMIT_S + sum(map(len, texts)) // _CHARACTERS_PER_EXTRA_S
        found = self.apply(lambda regex: [index for index, text in enumerate(texts) if regex.search(text)], limit_s)
        return [texts[index] for index in found]

    def apply(
        self, work: Callable[[re.Pattern[str]], Result], limit_s: float = LIMIT_S, keep: Iterable[int] = ()
    ) -> Result:
        """Call `work` with the compiled pattern, and return its result, or raise PatternError.

        It runs in a child, so its result must fit in JSON, and whatever else it changes in memory is lost. Of the open
        files, it has only the descriptors in `keep`.
        """

        def attempt() -> dict[str, object]:
            try:
                return {"result": work(re.compile(self._text, self._flags))}
            except re.error as error:
                return {"error": error.msg}

        line = self._failures < _MOST_FAILURES and _in_child(self._link, attempt, limit_s, keep)
        if not line:
            self._failures += 1
            fix = "simplify the pattern: begin it with fixed text, and put no repeat inside another, as in (a+)+"
            raise PatternError("slow_pattern", f"{self._name} ran out of time", fix)
        answer = json.loads(line)
        if "error" in answer:
            message = f"this host's Python cannot read {self._name}: {answer['error'][:60]}"
            raise PatternError("bad_pattern", message, "write it without the syntax of newer Pythons, such as *+")
        result: Result = answer["result"]
        return result


def _in_child(link: Link, work: Callable[[], object], limit_s: float, keep: Iterable[int]) -> bytes | None:
    """Return the result of `work` as JSON, or None if it did not finish."""
    reader, writer = os.pipe()

    def match() -> None:
        procs.detach("fleetctl-match", [writer, *keep])
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.setitimer(signal.ITIMER_PROF, limit_s)
        with open(writer, "wb") as pipe:
            pipe.write(json.dumps(work()).encode() + b"\n")

    data, deadline = bytearray(), time.monotonic() + limit_s + _LONGEST_WAIT_S
    try:
        try:
            child = procs.fork(match)
        finally:
            os.close(writer)
        # The pipe ends when the child does, at the latest.
        while not data.endswith(b"\n"):
            if link.pause(deadline - time.monotonic(), reader):
                chunk = os.read(reader, 1 << 16)
                if not chunk:
                    return None
                data += chunk
            elif time.monotonic() >= deadline:
                os.kill(child, signal.SIGKILL)  # The child is not reaped, so its pid cannot be reused.
                return None
        return bytes(data)
    finally:
        os.close(reader)
        procs.reap_children()  # A request that follows a log would otherwise collect zombies without end.
