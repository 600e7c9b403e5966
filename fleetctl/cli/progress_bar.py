"""The progress bar that is shown while a command works through the hosts."""

import contextlib
import getpass
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


class ProgressBar:
    """Shows how many hosts are done. It stays hidden unless it has a label and stderr is a terminal."""

    def __init__(self, label: str | None) -> None:
        self._label = label
        self._progress: Progress | None = None
        if label and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = (progress.SpinnerColumn(), "{task.description}", progress.BarColumn(30), "{task.fields[done]}")
            self._progress = progress.Progress(
                *columns, progress.TimeElapsedColumn(), console=Console(stderr=True), transient=True
            )
            self._task = self._progress.add_task("Listing hosts", total=None, done="")

    def update(self, done: int, total: int) -> None:
        if self._progress:
            text = f"{done}/{total}"
            # The total is slightly too high so that rich keeps the spinner and the clock going after the last host.
            self._progress.update(self._task, description=self._label, completed=done, total=total + 0.01, done=text)

    def shown(self) -> contextlib.AbstractContextManager[object]:
        return self._progress or contextlib.nullcontext()

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        if self._progress:
            self._progress.stop()
        try:
            yield
        finally:
            if self._progress:
                self._progress.start()

    def ask_passphrase(self, path: str) -> str | None:
        """Prompt for the passphrase of an SSH key, hiding the bar meanwhile."""
        with self.hidden(), contextlib.suppress(EOFError):
            return getpass.getpass(f"Passphrase for {path}: ")
        return None
