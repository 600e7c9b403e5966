"""Read what the checks in a command report, and put it into words.

The checks write short lines of numbers to a pipe of their own. A note quotes a line as the inventory has it, so it
never holds the value of a variable.
"""

from __future__ import annotations

from .mask import Masker

DESCRIPTOR = 193
"""Where the command finds the pipe. Scripts use the numbers below 10 and round ones such as 200."""
MAX_NOTES = 10
_MAX_QUOTED = 80


class ShellReport:
    """What one run of a command has reported so far."""

    def __init__(self, lines: list[list[str]], secrets: list[str]) -> None:
        self._lines = lines
        self._secrets = secrets
        self._unfinished = b""
        self._jobs: dict[int, str] = {}
        """The background jobs after which no work was done, by pid."""

    def feed(self, chunk: bytes) -> list[str]:
        """Take the next bytes from the pipe, and return the notes that they make."""
        *messages, rest = (self._unfinished + chunk).split(b"\n")
        self._unfinished = rest[:100]
        notes = []
        for message in messages:
            try:
                kind, *numbers = message[:100].split()
                notes.append(self._read(kind, *map(int, numbers)))
            except (ValueError, IndexError, TypeError):
                pass  # The command's own programs inherit the pipe.
        return [note for note in notes if note]

    def _read(self, kind: bytes, line: int = 0, stage_or_pid: int = 0, status: int = 0) -> str | None:
        if kind == b"work":
            self._jobs.clear()
        elif kind == b"job":
            self._jobs[stage_or_pid] = self._describe(line)
            if len(self._jobs) > 1000:
                del self._jobs[next(iter(self._jobs))]
        elif kind in (b"failed", b"sigpipe"):
            stage = f"stage {stage_or_pid} of " if stage_or_pid else ""
            ending = (
                f"exited with status {status}" if kind == b"failed" else "was ended by SIGPIPE, which is no failure"
            )
            return f"{stage}{self._describe(line)} {ending}"[:300]
        return None

    def abandoned_work(self, alive: set[int]) -> str | None:
        """Say why the command has failed, if it ended with nothing to show but a job that is still running."""
        line = next((line for pid, line in self._jobs.items() if pid in alive), None)
        return line and f"it left {line} running in the background; keep the command in the foreground"

    def _describe(self, line: int) -> str:
        where, text = self._lines[line]
        text = Masker(self._secrets).feed(text.encode(errors="replace"), final=True).decode(errors="replace")
        return f"{where} ({text if len(text) <= _MAX_QUOTED else text[: _MAX_QUOTED - 3] + '...'})"
