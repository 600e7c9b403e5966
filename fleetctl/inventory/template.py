"""Filling in placeholders such as {host}. In a command, a value is always text and never code, quoted or not."""

import re
import shlex
from collections.abc import Mapping

_NAME = r"[A-Za-z_][A-Za-z0-9_]*(?:\.[A-Za-z_][A-Za-z0-9_]*)?"
_PLACEHOLDER = re.compile(rf"(?<!\$)(?:\{{\{{({_NAME})\}}\}}|\{{({_NAME})\}})")
_NEEDS_NO_QUOTING = re.compile(r"[A-Za-z0-9_@%+:,./\0-]+")
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*(\\|['"]?)([\w.-]+)['"]?""")
_CLOSES = {"'": "'", '"': '"', "(": ")", "`": "`", "#": "\n"}
Value = str | tuple[str, ...]
"""In a command, each item of a tuple becomes a separate argument."""


def _joined(value: Value) -> str:
    return value if isinstance(value, str) else " ".join(value)


def placeholders(template: str) -> list[str]:
    return [match[2] for match in _PLACEHOLDER.finditer(template) if match[2]]


def fill(template: str, values: Mapping[str, Value]) -> str:
    """Fill in a path or an environment variable. No shell reads these, so nothing is quoted."""
    return _PLACEHOLDER.sub(lambda match: _joined(values[match[2]]) if match[2] else f"{{{match[1]}}}", template)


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

    for match in _PLACEHOLDER.finditer(template):
        inside, before = quoting.advance_to(match.start()), template[done : match.start()]
        value = values[match[2]] if match[2] else None
        if value is None:
            text = f"{{{match[1]}}}"
        else:
            text = " ".join(reference(part, inside) for part in ([value] if isinstance(value, str) else value))
            if inside not in ("'", "<<'"):
                # In $HOME{name}, the value must not become part of the variable's name.
                before = re.sub(r"(?<!\\)\$([A-Za-z_]\w*)$", r"${\1}", before)
        pieces += [before, text]
        done = match.end()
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
