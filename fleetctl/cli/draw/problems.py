"""Problems, grouped by cause, each with its fix."""

from collections.abc import Iterable

from fleetctl.cli.draw.screen import Line, hanging
from fleetctl.report import Problem
from fleetctl.text import plain, some


def grouped(problems: Iterable[Problem], width: int | None) -> list[Line]:
    """Each group begins with an empty line."""
    groups: dict[tuple[str, str], list[Problem]] = {}
    for problem in problems:
        groups.setdefault((problem.code, problem.message), []).append(problem)
    lines: list[Line] = []
    for group in groups.values():
        first = next((problem for problem in group if problem.log), group[0])
        names = list(dict.fromkeys(filter(None, (problem.worker or problem.host for problem in group))))
        lines += [[], *hanging([("✗ ", "red")], [(plain(first.message), "bold")], width)]
        if names:
            lines += hanging([("  on:  ", "dim")], some(names, 12), width)
        if first.log and len(group) > 1:
            lines.append([("  log: ", "dim"), (f"the end of {first.worker or first.host}'s", "dim")])
        for place, text in enumerate(first.log):
            lines += hanging(
                [("  log: " if not place and len(group) == 1 else " " * 7, "dim")], [(text, "yellow")], width
            )
        if first.fix:
            likewise = ", and likewise for the others" if len({problem.fix for problem in group}) > 1 else ""
            # Not wrapped by us, so that a command in it can be copied whole.
            lines += hanging(
                [("  fix: ", "green")], plain(first.fix) + likewise, None if "`ssh-" in first.fix else width
            )
    return lines


def fatal(problem: Problem) -> list[Line]:
    fix: list[Line] = [[("  fix: ", "green"), (plain(problem.fix), "")]] if problem.fix else []
    return [[("error: ", "bold red"), (plain(problem.message), "")], *fix]
