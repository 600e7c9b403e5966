"""Finding out which script or module a shell command runs, and with which arguments. Nothing is executed."""

import functools
import os
from typing import NamedTuple

from fleetctl.agent.programs import WORKER, is_runner
from fleetctl.agent.programs import program as program_of
from fleetctl.agent.shell_words import ASSIGNMENT, is_wrapper, simple_commands, unwrapped
from fleetctl.files import home_as_tilde


class Invocation(NamedTuple):
    script: str | None = None
    module: str | None = None
    arguments: tuple[str, ...] = ()
    folder: str = "."
    """The folder that the command has changed to, with `cd`, by the time that it runs the script."""
    variables: tuple[tuple[str, str], ...] = ()
    program: str | None = None
    """The command's first word, if that has to be found on the PATH."""


@functools.lru_cache(maxsize=256)
def read_command(command: str) -> Invocation:
    """The script or module that a command runs. Of several, the one that is given the worker's name, else the last."""
    folder, variables, invocations = ".", {}, list[Invocation]()
    commands = simple_commands(command)
    for words in commands:
        words = words[1:] if words[0] == "export" else words
        while words and (assignment := ASSIGNMENT.fullmatch(words[0])):
            variables[assignment[1]], words = assignment[2], words[1:]
        if words[:1] == ["cd"]:
            target = home_as_tilde(words[1] if words[1:] else "~")
            folder = target if target.startswith("~") else os.path.join(folder, target)
            continue
        first = words[0] if len(commands) == 1 and words and is_runner(words[0]) and "/" not in words[0] else None
        if words and is_wrapper(words[0]):
            variables.update((match[1], match[2]) for match in map(ASSIGNMENT.fullmatch, words) if match)
            words = unwrapped(words)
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
