"""`logs`: print the lines of workers' logs as they arrive."""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import AsyncGenerator

import click

from fleetctl.cli.context import with_controller
from fleetctl.cli.invocation import Names, current
from fleetctl.cli.output import print_listing
from fleetctl.cli.render import problems
from fleetctl.cli.render.lines import Line
from fleetctl.cli.render.screen import Screen
from fleetctl.commands.logs import logs
from fleetctl.report import LogLine, Problem
from fleetctl.session.selection import Selection


def print_logs(
    selectors: Names, pool: Names, gpu: Names, follow: bool, lines: int, grep: str | None, failed: bool
) -> int:
    as_json = current().as_json
    if not (selectors or pool or gpu):
        raise click.UsageError("Say whose logs: a worker, a host, a job, or a glob such as '*'.")
    if follow and as_json:
        raise click.UsageError("--json prints one document, so it cannot --follow.")
    return with_controller(
        lambda controller: _print_stream(
            logs(controller, Selection(selectors, pool, gpu), lines, follow, grep, failed),
            selectors,
            as_json,
            failed and not grep and lines > 0,
        )
    )


async def _print_stream(
    stream: AsyncGenerator[LogLine | Problem], selectors: Names, as_json: bool, tell_if_empty: bool
) -> int:
    """Print each line after its worker's name, unless that worker was the only one asked for."""
    screen, errors = Screen(), Screen(stderr=True)
    palette = itertools.cycle(("cyan", "green", "magenta", "yellow", "blue"))
    colours: dict[str, str] = collections.defaultdict(lambda: next(palette))
    kept: list[LogLine] = []
    failures: list[Problem] = []
    flush: asyncio.Handle | None = None
    async with contextlib.aclosing(stream):
        async for item in stream:
            if isinstance(item, Problem):
                failures.append(item)
                if not as_json:
                    errors.show(problems.grouped([item], errors.width)[1:])
            elif as_json:
                kept.append(item)
            else:
                line: Line = [(item.text, "")]
                if selectors != (item.worker,):
                    line.insert(0, (f"{item.worker} | ", colours[item.worker]))
                screen.write(line)
                # Flush when the stream pauses, which is once for each batch of lines.
                if flush:
                    flush.cancel()
                flush = asyncio.get_running_loop().call_soon(screen.flush)
    if as_json:
        print_listing(failures, lines=kept)
    elif tell_if_empty and not (flush or failures):
        click.echo("No task has failed.", err=True)
    return 1 if failures else 0
