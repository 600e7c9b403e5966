"""Problems, grouped by cause, each with its fix."""

from collections.abc import Iterable

from fleetctl.cli.render.lines import Line, hanging
from fleetctl.report import Problem
from fleetctl.text import plain, some


def grouped(problems: Iterable[Problem], width: int | None) -> list[Line]:
    """Show problems with the same code and message once. Each group begins with an empty line."""
    groups: dict[tuple[str, str], list[Problem]] = {}
    for problem in problems:
        groups.setdefault((problem.code, problem.message), []).append(problem)
    lines: list[Line] = []
    for group in groups.values():
        lines += [[], *_group(group, width)]
    return lines


def _group(group: list[Problem], width: int | None) -> list[Line]:
    first = next((problem for problem in group if problem.log), group[0])
    names = list(dict.fromkeys(filter(None, (problem.worker or problem.host for problem in group))))
    lines = hanging([("✗ ", "red")], [(plain(first.message), "bold")], width)
    if names:
        lines += hanging([("  on:  ", "dim")], some(names, 12), width)
    log = list(first.log)
    if log and len(group) > 1:
        lines.append([("  log: ", "dim"), (f"the end of {first.worker or first.host}'s", "dim")])
    elif log:
        lines += hanging([("  log: ", "dim")], [(log.pop(0), "yellow")], width)
    for text in log:
        lines += hanging([("       ", "dim")], [(text, "yellow")], width)
    if first.fix:
        likewise = ", and likewise for the others" if len({problem.fix for problem in group}) > 1 else ""
        # An ssh-keygen or ssh-add command is not wrapped, so that it can be copied whole.
        fix_width = None if "`ssh-" in first.fix else width
        lines += hanging([("  fix: ", "green")], plain(first.fix) + likewise, fix_width)
    return lines


def fatal(problem: Problem) -> list[Line]:
    """The error that ended the command."""
    lines = [[("error: ", "bold red"), (plain(problem.message), "")]]
    if problem.fix:
        lines.append([("  fix: ", "green"), (plain(problem.fix), "")])
    return lines
