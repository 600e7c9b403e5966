"""Placeholders. A value put into a command stays one piece of text, whether it stands bare or inside quotes."""

import re
import shlex
from collections.abc import Mapping

_NAME = r"[A-Za-z_][A-Za-z0-9_]*(?:\.[A-Za-z_][A-Za-z0-9_]*)?"
_PLACEHOLDER = re.compile(rf"(?<!\$)(?:\{{\{{({_NAME})\}}\}}|\{{({_NAME})\}})")
_HARMLESS = re.compile(r"[A-Za-z0-9_@%+:,./\0-]+")
Value = str | tuple[str, ...]
"""Several values are an argument each."""


def _joined(value: Value) -> str:
    return value if isinstance(value, str) else " ".join(value)


def placeholders(template: str) -> list[str]:
    return [match[2] for match in _PLACEHOLDER.finditer(template) if match[2]]


def fill(template: str, values: Mapping[str, Value]) -> str:
    """For paths and variables, which no shell reads."""
    return _PLACEHOLDER.sub(lambda match: _joined(values[match[2]]) if match[2] else f"{{{match[1]}}}", template)


def fill_command(template: str, values: Mapping[str, Value]) -> str:
    shell, pieces, done = _Quoting(), [], 0
    for match in _PLACEHOLDER.finditer(template):
        before = template[done : match.start()]
        shell.advance(before)
        pieces += [before, shell.quote(values[match[2]]) if match[2] else f"{{{match[1]}}}"]
        done = match.end()
    return "".join([*pieces, template[done:]])


class _Quoting:
    """Follows a shell's quoting through a command, far enough to know what surrounds a placeholder."""

    def __init__(self) -> None:
        self.open: list[str] = []
        self.previous = " "

    @property
    def inside(self) -> str:
        return self.open[-1] if self.open else "("

    def advance(self, text: str) -> None:
        characters = iter(text)
        for character in characters:
            inside, previous, self.previous = self.inside, self.previous, character
            if inside in ("'", "#"):
                if character == {"'": "'", "#": "\n"}[inside]:
                    self.open.pop()
            elif character == "\\":
                next(characters, "")
            elif character == "(" and (inside != '"' or previous == "$"):
                self.open.append("(")
            elif self.open and character == {'"': '"', "(": ")"}[inside]:
                self.open.pop()
            elif inside != '"' and (character in "'\"" or (character == "#" and previous in " \t\n;&|(")):
                self.open.append(character)

    def quote(self, value: Value) -> str:
        if not isinstance(value, str):
            return " ".join(map(self.quote, value))
        self.previous = "x"
        if self.inside == "#":
            return value.replace("\n", " ")
        if _HARMLESS.fullmatch(value):
            return value
        quoted = shlex.quote(value)
        # Leave the quotes that we are in, give the value in single quotes, and go back.
        return quoted if self.inside == "(" else self.inside + quoted + self.inside
