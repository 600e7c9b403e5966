"""`tune`: ask, show the trials as they go, and draw the curves."""

import contextlib
from collections.abc import Callable, Iterator

import click

from fleetctl.cli.asking import approved
from fleetctl.cli.context import with_controller
from fleetctl.cli.invocation import Names, current
from fleetctl.cli.output import print_report, unread_output_ignored
from fleetctl.cli.render.screen import Screen
from fleetctl.cli.render.tune import progress_line, proposal_lines, results
from fleetctl.commands.tune import Hooks, Proposal, tune
from fleetctl.report import TuneGroup
from fleetctl.session.selection import Selection


def tune_pools(
    selectors: Names,
    pool: Names,
    gpu: Names,
    window_s: float,
    most: int,
    apply: bool,
    yes: bool,
    dry_run: bool,
    quiet: bool,
) -> int:
    stderr = Screen(stderr=True)

    def confirm(proposal: Proposal) -> bool:
        what = "`tune` stops and starts workers"
        return approved(what, lambda width: proposal_lines(proposal, width), yes, dry_run, quiet)

    def on_restoring() -> None:
        on_progress([])
        with unread_output_ignored():
            click.echo("\nRestoring the counts. Ctrl-C again leaves that to the next `rebalance`.", err=True)

    with _progress(stderr, shown=not quiet and (stderr.is_terminal or not current().as_json)) as on_progress:
        selection, hooks = Selection(selectors, pool, gpu), Hooks(confirm, on_progress, on_restoring)
        report = with_controller(lambda controller: tune(controller, selection, window_s, most, apply, dry_run, hooks))
    return print_report(report, lambda _, width: results(report, width, quiet))


@contextlib.contextmanager
def _progress(stderr: Screen, shown: bool) -> Iterator[Callable[[list[TuneGroup]], None]]:
    """A line for each group, redrawn in place on a terminal. Elsewhere a line is printed when its count changes.

    An empty list removes the lines.
    """
    if not shown or not stderr.is_terminal:
        last: dict[int, str] = {}

        def print_changes(groups: list[TuneGroup]) -> None:
            for index, group in enumerate(groups):
                if shown and group.best is None and group.trials and last.get(index) != group.reason:
                    with unread_output_ignored():
                        stderr.show([progress_line(group)])
                    last[index] = group.reason

        yield print_changes
        return
    from rich.console import Console, Group
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    live = Live(console=Console(stderr=True), transient=True)

    def draw(groups: list[TuneGroup]) -> None:
        if not groups:
            live.stop()
            return
        texts = [(group, Text.assemble(*progress_line(group))) for group in groups]
        live.update(Group(*(Text("✓ ") + text if group.best else Spinner("dots", text) for group, text in texts)))
        live.start()  # Starting any earlier would draw over the question.

    try:
        yield draw
    finally:
        live.stop()
