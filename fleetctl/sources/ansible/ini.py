"""Ansible's INI format. configparser cannot read it, because a host's line is split by a shell's rules."""

import ast
import re
import shlex
import warnings

from fleetctl.sources.ansible.connection import NEEDED, Value, Variables
from fleetctl.sources.ansible.groups import Groups
from fleetctl.sources.entries import error_at
from fleetctl.text import lines_of

_SECTION = re.compile(r"\[([^:\]\s]+)(?::(\w+))?\]\s*(?:[#;].*)?")
_LONGEST_LITERAL = 4096


def read_ini(text: str, origin: str) -> Groups:
    groups = Groups(origin)
    defined = set(groups.groups)
    group, kind = "ungrouped", "hosts"
    for number, line in enumerate(map(str.strip, lines_of(text)), 1):
        where = f"{origin}:{number}"
        if not line or line[0] in "#;":
            continue
        if section := _SECTION.fullmatch(line):
            group, kind = section[1], section[2] or "hosts"
            if kind not in ("hosts", "vars", "children"):
                raise error_at(where, f"`:{kind[:40]}` is no kind of section", "write [g], [g:vars] or [g:children]")
            groups.group(group, where)
            if kind != "vars":
                defined.add(group)
        elif line.startswith("[") and line.endswith("]"):
            raise error_at(where, "this is not a section's name", "write [group], without spaces")
        elif kind == "hosts":
            pattern, variables = _host_line(line, where)
            groups.add_hosts(pattern, group, variables, where)
        elif kind == "vars":
            groups.groups[group].variables.update(_variables([line], where))
        elif child := re.fullmatch(r"([^:\]\s]+)\s*(?:#.*)?", line):
            groups.group(child[1], where).parents[group] = where
        else:
            raise error_at(where, "this is not a group's name", "list one group a line under [group:children]")
    for name, member in groups.groups.items():
        if name not in defined:
            raise error_at(member.where, f"there is no group `{name[:80]}`", "correct the name, or add its section")
    return groups


def _host_line(line: str, where: str) -> tuple[str, Variables]:
    try:
        pattern, *pairs = shlex.split(line, comments=True)
    except ValueError:
        raise error_at(where, "a quote on this line is not closed", "close it") from None
    if "=" in pattern:
        raise error_at(where, "a variable stands where a host should", "put it after a host, or under [group:vars]")
    if any(re.search(r"=\{[{%]$", pair) for pair in pairs):
        raise error_at(
            where, "a template with spaces stands without quotes", "put it in quotes, or write its value out"
        )
    return pattern, _variables(pairs, where)


def _variables(pairs: list[str], where: str) -> Variables:
    variables = {}
    for pair in pairs:
        key, equals, value = map(str.strip, pair.partition("="))
        if not equals or not key or re.match(r"ansible_\w+\s*:", key):
            fix = "write key=value, with quotes around a value that has spaces, and begin a comment with #"
            raise error_at(where, "expected key=value", fix)
        if key in NEEDED:
            variables[key] = Value(_literal(value), where)
        elif re.sub(r"[^a-z_]", "", key.lower().replace("-", "_")) in NEEDED and not key[-1].isdigit():
            raise error_at(where, f"Ansible would ignore {key[:60]!r}", "write it in lower case, with underscores")
    return variables


def _literal(text: str) -> str | None:
    """Evaluate a value as a Python literal if possible, as Ansible does. This removes quotes and a trailing comment."""
    if len(text) > _LONGEST_LITERAL or "{{" in text:
        return text
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    if value is None:
        return ""
    if isinstance(value, list | tuple | dict | set):
        return None
    return str(value) if isinstance(value, str) or (isinstance(value, int) and len(text) < 500) else text
