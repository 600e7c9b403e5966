"""Turn a program's output into the lines that a terminal would show, with the last state of each progress bar."""

from __future__ import annotations

import re

MAX_LINE_BYTES = 16_384
_HEIGHT = 100
"""The cursor cannot go back further than this many lines."""
_MOVE = re.compile(rb"\x1b\[([0-9]{0,4})([ABEF])")
_UNFINISHED_MOVE = re.compile(rb"\x1b(\[[0-9]{0,4})?\Z")


def _last_state(row: bytes) -> bytes:
    return row.rstrip(b"\r").rpartition(b"\r")[2][:MAX_LINE_BYTES]


class Terminal:
    """Rows of text and a cursor. Text that follows a carriage return or a move replaces its whole row."""

    def __init__(self, obey_moves: bool = True) -> None:
        """Without `obey_moves`, a line that has ended is never drawn over."""
        self._obey_moves = obey_moves
        self._rows: list[bytes | None] = [None]
        """None is a row with nothing new in it."""
        self._cursor = 0
        self._moved = False
        self._reach = 0
        """How far up from the last row the cursor has been."""
        self._unfinished = b""

    def feed(self, data: bytes) -> None:
        if not self._obey_moves:
            self._print(data)
            return
        data = self._unfinished + data
        unfinished = _UNFINISHED_MOVE.search(data[-6:])
        self._unfinished = unfinished[0] if unfinished else b""
        pieces = _MOVE.split(data[: len(data) - len(self._unfinished)])
        self._print(pieces[0])
        for index in range(1, len(pieces), 3):
            rows, direction, text = pieces[index : index + 3]
            self._move(int(rows or 1) * (-1 if direction in b"AF" else 1))
            self._print(text)

    def _move(self, rows: int) -> None:
        last = len(self._rows) - 1
        depth = min(max(0, last - self._cursor - rows), _HEIGHT)
        self._rows[:0] = [None] * (depth - last)
        self._cursor, self._reach, self._moved = len(self._rows) - 1 - depth, max(self._reach, depth), True

    def _print(self, text: bytes) -> None:
        lines = text.split(b"\n")
        self._write(lines[0])
        for index in range(1, len(lines)):
            if self._cursor == len(self._rows) - 1:
                self._rows += [*lines[index:-1], None]
                self._cursor, self._moved = len(self._rows) - 1, False
                self._write(lines[-1])
                return
            self._cursor, self._moved = self._cursor + 1, True
            self._write(lines[index])

    def _write(self, text: bytes) -> None:
        if text:
            row = (self._rows[self._cursor] or b"") + b"\r" * self._moved + text
            self._rows[self._cursor], self._moved = _last_state(row) + b"\r" * row.endswith(b"\r"), False

    @property
    def has_more(self) -> bool:
        return any(self._rows)

    def take_finished(self) -> list[str]:
        """Remove and return the lines that are not likely to be drawn again."""
        count = max(0, len(self._rows) - 1 - self._reach)
        rows, self._rows, self._cursor = self._rows[:count], self._rows[count:], self._cursor - count
        return _lines(rows)

    def take_all(self) -> list[str]:
        """Return every line that has not been taken in its present state."""
        lines = self.take_finished()
        rows, self._rows = self._rows, [None] * len(self._rows)
        # A bar that has been erased leaves a blank row below the cursor.
        return lines + _lines([row for index, row in enumerate(rows) if index <= self._cursor or (row or b"").strip()])


def _lines(rows: list[bytes | None]) -> list[str]:
    return [_last_state(row).decode(errors="replace") for row in rows if row is not None]


def shown_lines(data: bytes) -> list[str]:
    terminal = Terminal()
    terminal.feed(data)
    return terminal.take_all()
