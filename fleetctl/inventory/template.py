"""Filling in placeholders such as {host}. In a command, a value is always text and never code, quoted or not."""

import functools
import re
import shlex
from collections.abc import Callable, Container, Iterator, Mapping
from decimal import Decimal
from typing import NamedTuple

NAME = r"[A-Za-z_][A-Za-z0-9_]*(?:[.-][A-Za-z0-9_]+)*"
LAUNCH_PLACEHOLDERS = ("worker", "host", "gpus", "devices", "gpu_count", "port")
_WORD = r"[A-Za-z_][A-Za-z0-9_]*"
_ALWAYS_A_PLACEHOLDER = re.compile(rf"{_WORD}(?:\.{_WORD})?|rows\.{_WORD}(?:[.-]{_WORD})*")
_FORMAT = r"\+?(?:0[0-9]{1,2}d?|[0-9]{0,2}d|[0-9]{0,3}(?:\.[0-9]{1,2})?[efg])"
_BRACES = re.compile(rf"(?<!\$)(\{{)?\{{({NAME})(?::({_FORMAT}))?\}}(?(1)\}})")
_IN_F_STRING = re.compile(r"""(?:^|[(=,+]|[=,+] )f\\?(?:'[^'\n]*|"[^"\n]*)\Z""", re.MULTILINE)
_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,100}\.?[0-9]{0,100}|\.[0-9]{1,100})(?:[eE][-+]?[0-9]{1,2})?")
_NEEDS_NO_QUOTING = re.compile(r"[A-Za-z0-9_@%+:,./\0-]+")
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*(\\|['"]?)([\w.-]+)['"]?""")
_CLOSES = {"'": "'", '"': '"', "(": ")", "`": "`", "#": "\n"}
Value = str | tuple[str, ...]
"""In a command, each item of a tuple becomes a separate argument."""


class Field(NamedTuple):
    """Text in braces that may be a placeholder."""

    start: int
    end: int
    name: str
    format: str | None
    escaped: bool
    certain: bool
    """Without a value, it is an error. The others, such as {a-b} and {a:03d}, then stay text for another program."""


@functools.lru_cache(maxsize=256)
def fields(template: str) -> tuple[Field, ...]:
    found = []
    for match in _BRACES.finditer(template):
        name, spec = match[2], match[3]
        unformatted = name in (*LAUNCH_PLACEHOLDERS, "pool", "job") or name.startswith("rows.")
        if not spec or not (unformatted or _IN_F_STRING.search(template, 0, match.start())):
            certain = not spec and bool(_ALWAYS_A_PLACEHOLDER.fullmatch(name))
            found.append(Field(match.start(), match.end(), name, spec, bool(match[1]), certain))
    return tuple(found)


def placeholders(template: str, known: Container[str] = ()) -> list[str]:
    """The names that a template needs values for, and those of the `known` names that it uses if they have one."""
    return [field.name for field in fields(template) if not field.escaped and (field.certain or field.name in known)]


def is_filled_at(template: str, start: int, known: Container[str]) -> bool:
    return any(field.start == start and (field.certain or field.name in known) for field in fields(template))


def formatted(value: Value, spec: str) -> str | None:
    """A number in one of Python's formats, or None if the value is no number of that kind."""
    if not isinstance(value, str) or not _NUMBER.fullmatch(value := value.strip()):
        return None
    if spec[-1] in "efg":
        return format(float(value), spec)
    number = Decimal(value)
    return format(int(number), spec) if number == int(number) else None


def _replacements(template: str, values: Mapping[str, Value]) -> Iterator[tuple[Field, Value]]:
    for field in fields(template):
        if not field.certain and field.name not in values:
            continue
        if field.escaped:
            yield field, template[field.start + 1 : field.end - 1]
        elif not field.format:
            yield field, values[field.name]
        elif (number := formatted(values[field.name], field.format)) is not None:
            yield field, number


def joined(value: Value) -> str:
    return value if isinstance(value, str) else " ".join(value)


def fill(template: str, values: Mapping[str, Value], escape: Callable[[str], str] = str) -> str:
    """Fill in a path or an environment variable. No shell reads these, so nothing is quoted."""
    pieces, done = [], 0
    for field, value in _replacements(template, values):
        pieces += [template[done : field.start], escape(joined(value))]
        done = field.end
    return "".join([*pieces, template[done:]])


def fill_command(template: str, values: Mapping[str, Value]) -> str:
    """Fill in a shell command.

    A value that needs quoting is first assigned to a shell variable, and the placeholder becomes a reference to that
    variable. A shell does not run a variable's value as code, so a value stays harmless even if `_Quoting` misreads the
    command.
    """
    quoting = _Quoting(template)
    pieces, done = [], 0
    variables: dict[str, str] = {}

    def reference(value: str, inside: str) -> str:
        if _NEEDS_NO_QUOTING.fullmatch(value):
            return value
        if inside == "<<'":
            # A quoted here-document expands nothing. Indent any line that could be taken for its end marker.
            return re.sub(r"\n(?=\t*[\w.-]+$)", "\n ", value, flags=re.MULTILINE)
        name = variables.setdefault(value, f"_fleetctl_{len(variables)}")
        expansion = "${" + name + "}"
        if inside in ('"', "<<"):
            return expansion
        return f"'\"{expansion}\"'" if inside == "'" else f'"{expansion}"'

    for field, value in _replacements(template, values):
        inside, before = quoting.advance_to(field.start), template[done : field.start]
        if field.escaped:
            text = joined(value)
        else:
            text = " ".join(reference(part, inside) for part in ([value] if isinstance(value, str) else value))
            if inside not in ("'", "<<'"):
                # In $HOME{name}, the value must not become part of the variable's name.
                before = re.sub(r"(?<!\\)\$([A-Za-z_]\w*)$", r"${\1}", before)
        pieces += [before, text]
        done = field.end
    assignments = [f"{name}={shlex.quote(value)}\n" for value, name in variables.items()]
    return "".join([*assignments, *pieces, template[done:]])


class _Quoting:
    """Follows a shell's quoting through a command, far enough to know what surrounds a placeholder."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0
        self._open = ["("]
        self._document: tuple[str, str] | None = None
        """The here-document that is open or starts on the next line: its kind and its end marker."""

    def advance_to(self, end: int) -> str:
        """Scan up to a position, and return the quote, bracket, comment or here-document that encloses it."""
        while self._at < end:
            self._at += self._step(self._text[self._at], self._text[self._at - 1] if self._at else "\n")
        return self._open[-1]

    def _step(self, character: str, previous: str) -> int:
        inside = self._open[-1]
        if inside.startswith("<<") and self._document:
            if previous == "\n" and self._text[self._at :].partition("\n")[0].strip() == self._document[1]:
                self._open.pop()
                self._document = None
        elif character == "\\" and inside not in "'#":
            return 2
        elif character == _CLOSES[inside] and len(self._open) > 1:
            self._open.pop()
        elif inside in "'#":
            pass
        elif character == "`" or (character == "(" and (inside != '"' or previous == "$")):
            self._open.append(character)
        elif inside != '"':
            if character in "'\"" or (character == "#" and previous in " \t\n;&|("):
                self._open.append(character)
            elif character == "\n" and self._document:
                self._open.append(self._document[0])
            elif previous != "<" and (here := _HERE_DOCUMENT.match(self._text, self._at)) and not here[2].isdigit():
                self._document = ("<<'" if here[1] else "<<", here[2])
                return len(here[0])
        return 1
