"""The results of exec, push and pull. Hosts with the same result share it."""

import collections
from collections.abc import Sequence

from fleetctl.cli.draw.screen import Line, hanging
from fleetctl.fleet.reaching import Copied, Output
from fleetctl.text import count, plain, some


def outputs(results: Sequence[Output], dry_run: bool, width: int | None) -> list[Line]:
    if dry_run:
        names = [result.host for result in results]
        return hanging([], f"Dry run: would run on {count(len(names), 'host')}: {some(names, 12)}", width)
    groups = collections.defaultdict[tuple[int | None, tuple[str, ...], bool], list[str]](list)
    for result in results:
        groups[result.exit_code, result.lines, bool(result.dropped_bytes)].append(result.host)
    lines: list[Line] = []
    for (status, text, cut), names in sorted(groups.items(), key=lambda group: -len(group[1])):
        ending = "" if status == 0 else ": killed" if status is None else f": exit {status}"
        title = (
            (some(names, 12) if width else ", ".join(names)) + (f" ({len(names)})" if len(names) > 1 else "") + ending
        )
        lines += [[]] if lines else []
        lines += hanging([("── ", "dim")], [(title, "bold" if status == 0 else "bold red")], width)
        lines += [[("(only the last MiB)", "dim")]] if cut else []
        lines += [[(line, "")] for line in text] or [[("(no output)", "dim")]]
    return lines


def copies(results: Sequence[Copied], direction: str, dry_run: bool, width: int | None) -> list[Line]:
    groups = collections.defaultdict[tuple[str, ...], list[Copied]](list)
    for result in sorted(results, key=lambda result: result.host):
        groups[result.files].append(result)
    lines: list[Line] = []
    for names, members in groups.items():
        hosts, size = some([member.host for member in members]), sum(member.bytes for member in members)
        amount = f"{size / 1e6:,.1f} MB" if size >= 100_000 else count(size, "byte")
        what = f"{'Would copy' if dry_run else 'Copied'} {plain(some(names, 3))} {direction} {hosts} ({amount})."
        lines += hanging([], what if names else f"Nothing differs on {hosts}.", width)
    return lines
