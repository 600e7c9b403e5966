"""Printing a stream of log lines."""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import AsyncGenerator

from fleetctl.cli.draw import problems
from fleetctl.cli.draw.screen import Line, Screen
from fleetctl.cli.running import print_listing
from fleetctl.report import LogLine, Problem


async def print_logs(stream: AsyncGenerator[LogLine | Problem], selectors: tuple[str, ...], as_json: bool) -> int:
    """One worker's log comes as it is. Where there may be several, each line begins with its worker's name."""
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
                # Once for each batch of lines, and not for each line.
                if flush:
                    flush.cancel()
                flush = asyncio.get_running_loop().call_soon(screen.flush)
    if as_json:
        print_listing(failures, lines=kept)
    return 1 if failures else 0
