"""Read a launcher script to see which programs it hands over to with `exec`. After that, no process shows the script.

Nothing is executed. Assignments, `cd` and the usual ways to find the script's own folder are followed, and whatever
else the shell would work out becomes ANY.
"""

from __future__ import annotations

import os
import re

from .environment import host_path
from .programs import ANY, program

_MAX_BYTES = 1 << 15
_MAX_DEPTH = 3
_SHELL_SCRIPT = re.compile(rb"#![^\n]*\b(ba|da|z|k)?sh\b|(?!#!)")
_KEYWORDS = ("then", "else", "do", "{", "export", "local", "readonly", "declare")
_VARIABLE = re.compile(r"\$(?:(\d|[A-Za-z_]\w*)|\{(\w+)(?::?[-=]([^{}]*)|:?\?[^{}]*)?\}|\{[^{}]*\}|[#?$!@*])")


class Handover:
    """What a launcher becomes. `kind` is script, module or program, and `target` is ANY where it cannot be told."""

    def __init__(self, kind: str, target: str, arguments: list[str]) -> None:
        self.kind = kind
        self.target = target
        self.arguments = arguments
        self.folder = ANY
        self.literals: list[str] = []
        """The arguments that the launcher spells out, which every process that it starts must have."""
        self.variables: dict[str, str] = {}


def _text_of(script: str) -> bytes:
    try:
        if not os.path.isfile(script):
            return b""
        with open(script, "rb") as file:
            data = file.read(_MAX_BYTES)
    except OSError:
        return b""
    return b"" if b"\0" in data else data


def _is_shell(script: str, data: bytes) -> bool:
    return not script.endswith((".py", ".js", ".rb", ".pl", ".jl", ".R")) and bool(_SHELL_SCRIPT.match(data))


def programs_named(script: str) -> set[str]:
    """Return the names of the Python files that a shell script mentions outside its comments."""
    data = _text_of(script) if _is_shell(script, b"") else b""
    text = re.sub(r"(?m)(?<!\S)#.*", "", os.fsdecode(data)) if _is_shell(script, data) else ""
    return {word for word in re.findall(r"[\w.-]+", text) if word.endswith(".py")}


def handovers(script: str, folder: str, arguments: list[str], depth: int = 0) -> list[Handover]:
    """Return what a script may become when it is run in `folder`. Most scripts become nothing else."""
    data = _text_of(script)
    if b"exec" not in data:
        return []
    if not _is_shell(script, data):
        return [Handover("program", ANY, [])] if b"os.exec" in data else []
    found = _read(os.fsdecode(data), script, folder, list(arguments))
    for handover in list(found) if depth < _MAX_DEPTH else ():
        if handover.kind == "script" and handover.target != script:
            for further in handovers(handover.target, handover.folder, handover.arguments, depth + 1):
                further.literals += [word for word in handover.literals if word in further.arguments]
                found.append(further)
    return found


def _read(text: str, script: str, folder: str, arguments: list[str]) -> list[Handover]:
    from .shell_words import ASSIGNMENT, simple_commands

    commands, found = simple_commands(_without_substitutions(text)), []
    if not commands:
        return [Handover("program", ANY, [])]
    variables = {"0": script, "HOME": os.path.expanduser("~"), "PWD": folder}

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2] or ""
        given = arguments[int(name) - 1 : int(name)] if name.isdigit() and name != "0" else []
        known = given[0] if given else variables.get(name)
        return known if known is not None else ANY if match[3] is None else expand(match[3])

    def expand(word: str) -> str:
        return _VARIABLE.sub(value, word)[:4096]

    def fields(word: str) -> list[str]:
        if word in ("$@", "${@}", "$*"):
            return arguments
        # The quotes are gone by now, so a variable is split if the script never has it in quotes.
        return expand(word).split() if _VARIABLE.fullmatch(word) and f'"{word}"' not in text else [expand(word)]

    pushed: list[str] = []
    in_else = False
    for words in commands:
        in_else = words[0] in ("else", "elif") or (in_else and words[0] != "fi")
        while words and (words[0] in _KEYWORDS or ASSIGNMENT.fullmatch(words[0])):
            name, equals, assigned = words.pop(0).partition("=")
            if equals:
                assigned = expand(assigned)
                variables[name] = ANY if in_else and variables.get(name, assigned) != assigned else assigned
        if words[:1] == ["shift"]:
            arguments = arguments[1:]
        elif words[:1] in (["cd"], ["pushd"]):
            here, there = variables["PWD"], expand(words[-1]) if words[1:] else "~"
            pushed += [here] if words[0] == "pushd" else []
            variables.update(PWD=variables.get("OLDPWD", ANY) if there == "-" else _path(there, here), OLDPWD=here)
        elif words[:1] == ["popd"] and pushed:
            variables["PWD"] = pushed.pop()
        elif words[:1] == ["exec"] and words[1:]:
            expanded = [part for word in words for part in fields(word)]
            handover = _handover(expanded, variables["PWD"])
            handover.literals = [w for w in words if w in handover.arguments and not re.search(f"[$*?~{{{ANY}]", w)]
            handover.variables = dict(variables)
            found.append(handover)
    return found


def _handover(words: list[str], folder: str) -> Handover:
    from .shell_words import is_wrapper, unwrapped

    first = words[1] if words[1:] else ANY
    # In `exec vllm serve /models/x`, the path is no script.
    plain = not is_wrapper(first) and not first.startswith("-") and "/" not in first and ANY not in first
    running = words[1:] if plain else unwrapped(words)
    runs = program(running) if running else None
    if runs:
        handover = Handover(runs[0], _path(runs[1], folder) if runs[0] == "script" else runs[1], runs[2])
    else:
        handover = Handover("program", first if plain and not unwrapped(words[:2]) else ANY, words[2:])
    handover.folder = folder
    return handover


def _path(path: str, folder: str) -> str:
    """Make a path absolute. If its folder is unknown, only its last part is kept."""
    if ANY in path or (ANY in folder and not path.startswith(("/", "~"))):
        return f"{ANY}/{os.path.basename(path)}"
    return host_path(path, folder)


def _without_substitutions(text: str) -> str:
    """Rewrite each `$(...)` as the path that it gives, or as ANY. `$(dirname X)` becomes `X/..`."""

    def result(match: re.Match[str]) -> str:
        command = re.sub(r"""["']|\d?&?>\s*\S+|(?<!\S)-[-\w]*""", "", match[1] or match[2] or "")
        words = command.replace("&&", " ").replace(";", " ").split()
        if len(words) == 2 and words[0] in ("dirname", "realpath", "readlink"):
            return words[1] + "/.." * (words[0] == "dirname")
        if words[::2] == ["cd", "pwd"]:
            return words[1]
        return "$PWD" if words == ["pwd"] else ANY

    text = re.sub(r"\$\{BASH_SOURCE(\[0\])?\}|\$BASH_SOURCE\b", "$0", text).replace("${0%/*}", "$0/..")
    for _ in range(4):
        text = re.sub(r"\$\(([^()\n]*)\)|`([^`\n]*)`", result, text)
    # Neither `>(tee log)` nor a subshell that changes its own folder says anything about what the script becomes.
    return re.sub(
        r"(?m)((?:^|[;&|])[ \t]*)\(\s*cd (?:(?!\bexec\b)[^()])*\)", r"\1:", re.sub(r"[<>]\([^()]*\)", "-", text)
    )
