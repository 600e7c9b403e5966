"""The state of one run of the command line, kept as the `obj` of click's context."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from pathlib import Path

Names = tuple[str, ...]
"""The values of an argument or option that can be repeated."""


class Invocation:
    def __init__(self) -> None:
        self.inventory: str | None = None
        """The value of -i, if it was given."""
        self.loaded_inventory: Path | None = None
        """The path of the inventory that the command loaded."""
        self.as_json = False
        self.window_s: float | None = None
        """The time over which rates are measured, if the command takes --window."""
        self.streaming = False
        """The command prints a JSON document on each line, so no indented error document may follow."""
        self.if_interrupted: str | None = None
        """What to tell a person who presses Ctrl-C."""
        self.without_bar: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        """Hides the progress bar, so that a question can be asked."""


def current() -> Invocation:
    return click.get_current_context().ensure_object(Invocation)
