"""Finding out which script or module a shell command runs, and with which arguments. Nothing is executed."""

import functools
import os
import re
import shlex
from typing import NamedTuple

from fleetctl.agent.adopt import WORKER
from fleetctl.agent.programs import is_runner
from fleetctl.agent.programs import program as program_of
from fleetctl.files import home_as_tilde

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# Each of these runs the command that follows it.
_WRAPPERS = {"exec", "env", "nohup", "nice", "ionice", "setsid", "stdbuf", "time", "timeout", "taskset", "numactl"}
_WRAPPERS |= {"uv", "conda", "mamba", "micromamba", "poetry", "pipenv", "pdm", "pixi", "do", "then"}


class Invocation(NamedTuple):
    script: str | None = None
    module: str | None = None
    arguments: tuple[str, ...] = ()
    folder: str = "."
    """The folder that the command has changed to, with `cd`, by the time that it runs the script."""
    variables: tuple[tuple[str, str], ...] = ()
    program: str | None = None
    """The command's first word, if that has to be found on the PATH."""


def _simple_commands(command: str) -> list[list[str]]:
    text = re.sub(r"(?m)(^|\s)#.*", "", command).replace("\\\n", " ")
    lexer = shlex.shlex(re.sub(r"(?<!\S)\d(?=[<>])", "", text), posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if not word or word.strip("();<>|&\n"):
                commands[-1].append(word)
            elif "<" in word or ">" in word:
                next(lexer, "")  # The file of a redirection.
            else:
                commands.append([])
    except ValueError:
        return []
    return [words for words in commands if words]


@functools.lru_cache(maxsize=256)
def read_command(command: str) -> Invocation:
    """The script or module that a command runs. Of several, the one that is given the worker's name, else the last."""
    folder, variables, invocations = ".", {}, list[Invocation]()
    commands = _simple_commands(command)
    for words in commands:
        words = words[1:] if words[0] == "export" else words
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            variables[assignment[1]], words = assignment[2], words[1:]
        if words[:1] == ["cd"]:
            target = home_as_tilde(words[1] if words[1:] else "~")
            folder = target if target.startswith("~") else os.path.join(folder, target)
            continue
        first = words[0] if len(commands) == 1 and words and is_runner(words[0]) and "/" not in words[0] else None
        if words and os.path.basename(words[0]) in _WRAPPERS:
            variables.update((match[1], match[2]) for match in map(_ASSIGNMENT.fullmatch, words) if match)
            runners = [index for index, word in enumerate(words) if is_runner(word)]
            scripts = [index for index, word in enumerate(words) if index and re.search(r"^\.?/|\.py$|^-m$", word)]
            words = words[runners[0] :] if runners else ["python", *words[scripts[0] :]] if scripts else []
        if runs := program_of(words) if words else None:
            kind, target, arguments = runs
            script, module = (home_as_tilde(target), None) if kind == "script" else (None, target)
            path_first = None if "PATH" in variables else first
            invocations.append(
                Invocation(script, module, tuple(arguments), folder, tuple(variables.items()), path_first)
            )
    named = [invocation for invocation in invocations if any(WORKER in word for word in invocation.arguments)]
    # A command with no script may still have the worker's name among its arguments, which `adopt: PATTERN` can use.
    plain = next((words[1:] for words in commands if any(WORKER in word for word in words[1:])), [])
    return (named or invocations or [Invocation(arguments=tuple(plain), variables=tuple(variables.items()))])[-1]
