"""`ps --watch`: the same view, redrawn in place over connections that stay open."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator

from fleetctl.cli.invocation import current
from fleetctl.cli.output import print_json_line
from fleetctl.cli.render import problems, ranking, summary, workers
from fleetctl.cli.render.lines import Line
from fleetctl.cli.render.screen import Screen
from fleetctl.report import Report
from fleetctl.session.controller import Controller

LISTING_TTL_S = 60.0
"""How long a list of hosts is reused before the sources are asked again."""
HISTORY_LENGTH = 10
"""How many readings of utilisation each host's sparkline shows."""


@contextlib.contextmanager
def display(screen: Screen) -> Iterator[Callable[[list[Line]], None]]:
    """Yield a function that shows a frame: in place on a terminal, or below the last one in a pipe."""
    if not screen.is_terminal:
        yield lambda lines: screen.show([*lines, []])
        return
    from rich.live import Live
    from rich.text import Text

    with Live(Text("Connecting...", "dim"), screen=True, auto_refresh=False) as live:
        yield lambda lines: live.update(Text("\n").join(Text.assemble(*line) for line in lines), refresh=True)


def _frame(
    report: Report, screen: Screen, long: bool | None, by_host: bool, history: workers.UtilHistory
) -> list[Line]:
    title: Line = [(f"{time.strftime('%H:%M:%S')}  Ctrl-C ends the watch, and leaves the workers running", "dim")]
    footer = [*summary.summary_table(report, screen.width), *problems.grouped(report.errors, screen.width)]
    rows = (
        ranking.ranking_table(report, screen.width)
        if by_host
        else workers.worker_table(report, screen.width, long, history)
    )
    space = max(6, screen.height - len(footer) - 2)
    if screen.is_terminal and len(rows) > space and not by_host:
        rows = workers.worker_table(report, screen.width, long or False, history, worst_first=True)
    if screen.is_terminal and len(rows) > space:
        more = f"... and {len(rows) - space + 1} more rows" + (
            "" if by_host else "; those that need attention come first"
        )
        rows = [*rows[: space - 1], [(more, "dim")]]
    return [title, *rows, [], *footer]


async def watch_ps(
    controller: Controller,
    read: Callable[[Controller], Awaitable[Report]],
    long: bool | None,
    by_host: bool,
    every_s: float,
) -> int:
    controller.listing_ttl_s = LISTING_TTL_S
    history = collections.defaultdict[str, collections.deque[int | None]](
        lambda: collections.deque(maxlen=HISTORY_LENGTH)
    )
    screen, as_json = Screen(), current().as_json
    with contextlib.nullcontext(print) if as_json else display(screen) as show:
        while True:
            began = time.monotonic()
            report = await read(controller)
            for host in report.hosts:
                history[host.name].append(workers.mean_util(host))
            if as_json:
                print_json_line(report)
            else:
                show(_frame(report, screen, long, by_host, history))
            await asyncio.sleep(every_s - (time.monotonic() - began))
