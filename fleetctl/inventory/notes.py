"""Notes on text that stays as it is written, although its writer may have meant a placeholder, a range or a path.

Each of these can be what was meant, so none is an error.
"""

import re
from collections.abc import Collection, Iterator, Sequence

from fleetctl.files import home_as_tilde
from fleetctl.inventory.expansion import split_variable
from fleetctl.inventory.job import Job
from fleetctl.inventory.pool import PLACEHOLDERS, Pool
from fleetctl.inventory.program import Program
from fleetctl.inventory.ranges import is_range
from fleetctl.inventory.rows import Row
from fleetctl.inventory.selectors import idle_exclusions
from fleetctl.inventory.template import NAME, is_filled_at, placeholders
from fleetctl.model import Host
from fleetctl.text import excerpt

_MOST_NOTES = 10
_NEARLY_A_PLACEHOLDER = re.compile(rf"(?<![${{])\{{ ?({NAME})(?:[:!+*/%\[][^{{}}\s]{{0,20}}| )?\}}")
_NEARLY_A_RANGE = re.compile(
    r"(\d+) ?(?:-|:|\u2013|\u2026|\.\.\.|to) ?(\d+)|range\(.*\)"
    r"|[-\w.{}]*[\w}] ?\.\.[=<]? ?[-\w{][-\w.{}]*"
)
_VARIABLE = re.compile(r"(?<![\\$])\$(?:[A-Z_][A-Z0-9_]+\b|\{[A-Za-z_][^{}]{0,40}\})")


def notes_on_program(program: Program, first_row: Row | None = None) -> list[str]:
    """`first_row` stands for a job's file of rows, if that has been read."""
    found = [*_on_placeholders(program, first_row or ()), *_on_variables(program)]
    found += _on_values(program, first_row or {}) if isinstance(program, Job) else ()
    return [f"In {program.name}, {note}" for note in list(dict.fromkeys(found))[:_MOST_NOTES]]


def notes_on_exclusions(program: Program, hosts: Sequence[Host]) -> list[str]:
    """Rentals come and go, so an exclusion that matches none of them may be right."""
    idle = dict.fromkeys(idle_exclusions(program.all_selectors, hosts))
    return [f"In {program.name}, the exclusion !{selector} matches no host, so it spares none." for selector in idle]


def _paths(program: Program) -> Iterator[tuple[str, str]]:
    yield from (("workdir", program.workdir or ""), ("log", program.log or ""))
    if isinstance(program, Job):
        yield "markers", program.markers or ""
        if program.expect:
            yield from (("expect", path) for path in (*program.expect.templates, program.expect.rows or ""))


def _variables(program: Program) -> list[tuple[str, str]]:
    overriding = [override.env for override in program.overrides] if isinstance(program, Pool) else []
    return [item for env in (program.env, *overriding) for item in env.items()]


def _on_placeholders(program: Program, columns: Collection[str]) -> Iterator[str]:
    texts = [("command", program.command), ("activate", program.activate or ""), ("setup", program.setup or "")]
    texts += [*_paths(program), *(("env", value) for _, value in _variables(program))]
    known = shared = {*PLACEHOLDERS}
    if isinstance(program, Job):
        known, shared = {*program.own_names(), *program.written_columns, *columns}, {*program.params}
        texts += [("then", program.then.command)] if program.then else []
    for key, text in texts:
        available = shared if key in ("workdir", "setup", "markers") else known
        if key == "then":
            available = {*shared, "task_count"}
        for match in _NEARLY_A_PLACEHOLDER.finditer(text):
            name = match[1]
            if name in known and not is_filled_at(text, match.start(), available):
                if name in available:
                    hint = f"For the value, write {{{name}}}; only a job's numbers take a format, such as :03d or :.2f."
                else:
                    hint = f"There is no one value of {name} there."
                yield f"{match[0]} in `{key}` stays text. {hint}"
            elif name not in known and "-" in name and (meant := [other for other in known if _alike(other, name)]):
                yield f"{match[0]} in `{key}` stays text. For the value, write {{{min(meant)}}}."


def _alike(one: str, other: str) -> bool:
    return re.sub(r"[.-]", "_", one) == re.sub(r"[.-]", "_", other)


def _on_variables(program: Program) -> Iterator[str]:
    for name, value in _variables(program):
        for text in split_variable(name, value)[::2]:
            if match := _VARIABLE.search(text):
                yield f"{match[0]} in the value of {name} stays text. To have it expanded, export {name} in `activate`."
    for key, path in _paths(program):
        if match := _VARIABLE.search(home_as_tilde(path)):
            yield f"{match[0]} in `{key}` stays text. Only a leading ~ or $HOME is expanded there."


def _on_values(job: Job, first_row: Row) -> Iterator[str]:
    written: list[tuple[str, object, bool]] = [(name, value, False) for name, value in job.params.items()]
    if isinstance(job.each, dict):
        written += [(name, value, True) for name, values in job.each.items() for value in values]
    elif isinstance(job.each, tuple):
        written += [(name, value, False) for row in job.each for name, value in row.items()]
    else:
        written += [(name, value, False) for name, value in first_row.items()]
    alone = {name for name, values in job.each.items() if len(values) == 1} if isinstance(job.each, dict) else set()
    for name, value, may_be_range in written:
        if not isinstance(value, str) or (may_be_range and is_range(value, job.params)):
            continue
        if hint := _hint(job, name, value, alone=name in alone):
            yield f"the value `{excerpt(value, 60)}` of {name} stays one piece of text. {hint}"


def _hint(job: Job, name: str, value: str, alone: bool) -> str | None:
    if home_as_tilde(value).startswith("~/") and name in placeholders(job.command, [name]):
        keys = dict.fromkeys(f"`{key}`" for key, path in _paths(job) if name in placeholders(path, [name]))
        places = " and in ".join(["the command", *keys])
        got = f"The command gets `{value.partition('/')[0]}` as a folder's name, unless the program expands it."
        return f"{got} For a path in the home, write ~/{{{name}}} in {places}, and only the rest in the value."
    if name not in job.written_columns:
        return None
    if re.match(r"--?[A-Za-z]\S*\s+\S", value):
        return f"For several arguments, write a list in its place: [{excerpt(', '.join(value.split()), 80)}]."
    near = _NEARLY_A_RANGE.fullmatch(value) if len(value) < 100 else None
    if near and (alone or ".." in value or (near[1] and "-" in value and int(near[1]) < int(near[2]))):
        example = f"{near[1]}..{near[2]}" if near[1] else "0..5 or 0..20..5"
        where = "" if isinstance(job.each, dict) else ", where `each` is a mapping"
        return f"A range of whole numbers is written as {example}{where}."
    if alone and re.fullmatch(r"[-\w.]+(, ?[-\w.]+)+", value):
        return f"For a task for each, write [{excerpt(value, 60)}]."
    if any(used in job.own_names() for used in placeholders(value)):
        return "Placeholders in `each` are filled in only in a range, and only from `params`."
    return None
