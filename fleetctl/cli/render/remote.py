"""The results of exec, push and pull. Hosts with the same result are shown together."""

import collections
from collections.abc import Sequence

from fleetctl.cli.render.lines import Line, hanging, stacked
from fleetctl.commands.copy import Copied
from fleetctl.commands.execute import Output
from fleetctl.report import Report
from fleetctl.text import count, plain, some


def outputs(results: Sequence[Output], dry_run: bool, width: int | None) -> list[Line]:
    if dry_run:
        names = [result.host for result in results]
        return hanging([], f"Dry run: would run on {count(len(names), 'host')}: {some(names, 12)}", width)
    groups: dict[object, list[Output]] = collections.defaultdict(list)
    for result in results:
        groups[result.exit_code, result.lines, bool(result.dropped_bytes)].append(result)
    largest_first = sorted(groups.values(), key=len, reverse=True)
    return stacked(*(_shared_output(group, width) for group in largest_first))


def _shared_output(group: Sequence[Output], width: int | None) -> list[Line]:
    first, names = group[0], [result.host for result in group]
    title = some(names, 12) if width else ", ".join(names)
    if len(names) > 1:
        title += f" ({len(names)})"
    if first.exit_code is None:
        title += ": killed"
    elif first.exit_code:
        title += f": exit {first.exit_code}"
    lines = hanging([("── ", "dim")], [(title, "bold" if first.exit_code == 0 else "bold red")], width)
    if first.dropped_bytes:
        lines.append([("(only the last MiB)", "dim")])
    if not first.lines:
        lines.append([("(no output)", "dim")])
    return lines + [[(text, "")] for text in first.lines]


def copies(results: Sequence[Copied], direction: str, report: Report, width: int | None) -> list[Line]:
    groups: dict[tuple[str, ...], list[Copied]] = collections.defaultdict(list)
    for result in sorted(results, key=lambda result: result.host):
        groups[result.files].append(result)
    lines: list[Line] = []
    for names, members in groups.items():
        hosts, size = some([member.host for member in members]), sum(member.bytes for member in members)
        amount = f"{size / 1e6:,.1f} MB" if size >= 100_000 else count(size, "byte")
        what = f"{'Would copy' if report.dry_run else 'Copied'} {plain(some(names, 3))} {direction} {hosts} ({amount})."
        lines += hanging([], what if names else f"Nothing differs on {hosts}.", width)
    return lines + [line for note in report.notes for line in hanging([], [(plain(note), "yellow")], width)]
