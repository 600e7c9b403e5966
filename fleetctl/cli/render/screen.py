"""Writes styled lines to stdout or stderr, using colour and Unicode only where they work."""

import os
import shutil
import sys
from collections.abc import Iterable

from fleetctl.cli.render.lines import SYMBOLS_TO_ASCII, Line
from fleetctl.text import encodable


class Screen:
    def __init__(self, stderr: bool = False) -> None:
        self._file = sys.stderr if stderr else sys.stdout
        self.is_terminal = self._file.isatty()
        self._unicode = "utf" in (self._file.encoding or "").lower()
        coloured = self.is_terminal and os.environ.get("TERM") != "dumb"
        self._coloured = not os.environ.get("NO_COLOR") and (coloured or bool(os.environ.get("FORCE_COLOR")))

    @property
    def width(self) -> int | None:
        """The number of columns, or None in a pipe, where nothing is wrapped or left out."""
        return shutil.get_terminal_size().columns if self.is_terminal or os.environ.get("COLUMNS") else None

    @property
    def height(self) -> int:
        return shutil.get_terminal_size().lines

    def write(self, line: Line) -> None:
        if self._coloured:
            from rich.style import Style

            text = "".join(Style.parse(style).render(piece) if style else piece for piece, style in line)
        else:
            text = "".join(piece for piece, _ in line)
        if not self._unicode:
            text = text.translate(SYMBOLS_TO_ASCII).encode("ascii", "replace").decode()
        self._file.write(encodable(text) + "\n")

    def flush(self) -> None:
        try:
            self._file.flush()
        except BrokenPipeError:
            raise SystemExit(1) from None

    def show(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self.write(line)
        self._file.flush()
