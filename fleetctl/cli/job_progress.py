"""Shows on stderr how a job is going, and what it is waiting for."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator

import click

from fleetctl.cli.output import unread_output_ignored
from fleetctl.cli.render.jobs import progress_lines
from fleetctl.jobs.progress import Progress


class WaitNotice:
    """Prints why no GPU is free, and prints it again whenever the reasons change."""

    def __init__(self, heading: str = "Waiting for GPUs:") -> None:
        self._heading = heading
        self._last: list[str] = []

    def __call__(self, reasons: list[str]) -> None:
        # Only cosmetic: memory figures change at every poll, and would repeat the notice each time.
        without_sizes = [re.sub(r"[\d.]+ [MG]iB", "", reason) for reason in reasons]
        if without_sizes and without_sizes != self._last:
            with unread_output_ignored():
                click.echo("\n  ".join([self._heading, *reasons]), err=True)
        self._last = without_sizes


@contextlib.contextmanager
def progress_display(quiet: bool, heading: str = "Waiting for GPUs:") -> Iterator[Callable[[Progress], None] | None]:
    """Yield the callback for a job's progress: a live bar on a terminal, or else only notices of waiting."""
    if quiet:
        yield None
        return
    if not sys.stderr.isatty():
        notice = WaitNotice(heading)
        yield lambda progress: notice([] if progress.counts.get("running") else progress.waiting_for)
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)

    def draw(progress: Progress) -> None:
        with unread_output_ignored():
            live.start()  # Starting any earlier would draw over a prompt for a passphrase.
            live.update(Text("\n").join(Text.assemble(*line) for line in progress_lines(progress)), refresh=True)

    try:
        yield draw
    finally:
        with unread_output_ignored():
            live.stop()
