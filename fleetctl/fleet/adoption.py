"""Describing a pool's command to the agent, so that it can recognise the workers that others started."""

import collections
import functools
import os
import re
import shlex
from typing import Any, NamedTuple

from fleetctl.agent.adopt import ANY, WORKER
from fleetctl.agent.programs import is_runner
from fleetctl.agent.programs import program as program_of
from fleetctl.inventory.pool import Pool
from fleetctl.inventory.program import Program
from fleetctl.inventory.template import fill
from fleetctl.model import Host

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# Each runs the command that follows it.
_WRAPPERS = {"exec", "env", "nohup", "nice", "ionice", "setsid", "stdbuf", "time", "timeout", "taskset", "numactl"}
_WRAPPERS |= {"uv", "conda", "mamba", "micromamba", "poetry", "pipenv", "pdm", "pixi", "do", "then"}


class Reading(NamedTuple):
    script: str | None = None
    module: str | None = None
    arguments: tuple[str, ...] = ()
    folder: str = "."
    """Where the command has gone, by `cd`, when it runs the script."""
    variables: tuple[tuple[str, str], ...] = ()
    program: str | None = None
    """The first word, where that must be on the PATH."""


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
def read_command(command: str) -> Reading:
    """The script or module that a command runs. Of several, the one that is given the worker's name, else the last."""
    folder, variables, readings = ".", {}, list[Reading]()
    commands = _simple_commands(command)
    for words in commands:
        words = words[1:] if words[0] == "export" else words
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            variables[assignment[1]], words = assignment[2], words[1:]
        if words[:1] == ["cd"]:
            target = _home(words[1] if words[1:] else "~")
            folder = target if target.startswith("~") else os.path.join(folder, target)
            continue
        first = words[0] if len(commands) == 1 and words and is_runner(words[0]) and "/" not in words[0] else None
        if words and os.path.basename(words[0]) in _WRAPPERS:
            variables.update((match[1], match[2]) for match in map(_ASSIGNMENT.fullmatch, words) if match)
            runners = [place for place, word in enumerate(words) if is_runner(word)]
            scripts = [place for place, word in enumerate(words) if place and re.search(r"^\.?/|\.py$|^-m$", word)]
            words = words[runners[0] :] if runners else ["python", *words[scripts[0] :]] if scripts else []
        if runs := program_of(words) if words else None:
            kind, target, arguments = runs
            script, module = (_home(target), None) if kind == "script" else (None, target)
            path_first = None if "PATH" in variables else first
            readings.append(Reading(script, module, tuple(arguments), folder, tuple(variables.items()), path_first))
    named = [reading for reading in readings if any(WORKER in word for word in reading.arguments)]
    # With no script there is still a place for the name, which a pool that adopts by pattern can use.
    plain = next((words[1:] for words in commands if any(WORKER in word for word in words[1:])), [])
    return (named or readings or [Reading(arguments=tuple(plain), variables=tuple(variables.items()))])[-1]


def _home(path: str) -> str:
    return re.sub(r"^\$(?:HOME\b|\{HOME\})", "~", path)


def host_values(program: Program, host: Host) -> dict[str, str]:
    """The placeholders that have one value on a host."""
    return {"host": host.name, "pool": program.name, **program.constants}


def workdir_of(program: Program, host: Host) -> str | None:
    return program.workdir and _home(fill(program.workdir, host_values(program, host)))


def reading_of(pool: Program, host: Host) -> tuple[Reading, dict[str, str]]:
    """The pool's command, and the variables that carry a worker's name."""
    marks = collections.defaultdict(lambda: ANY, {**pool.constants, "worker": WORKER, "pool": pool.name})
    if "{host}" in pool.command:
        marks["host"] = host.name
    reading = read_command(fill(pool.command, marks))
    variables = {**{name: fill(value, marks) for name, value in pool.env.items()}, **dict(reading.variables)}
    return reading, {name: value for name, value in variables.items() if WORKER in value}


def describe(pool: Pool, host: Host) -> dict[str, Any]:
    reading, name_env = reading_of(pool, host)
    return {
        "name": pool.name,
        "workdir": workdir_of(pool, host),
        "folder": reading.folder,
        "script": reading.script if pool.adopt is True else None,
        "module": reading.module if pool.adopt is True else None,
        "pattern": pool.adopt if isinstance(pool.adopt, str) else None,
        "arguments": reading.arguments,
        "name_env": name_env,
        "gpu_count": 0 if pool.per_host is not None else pool.gpu_count,
        "secrets": pool.secrets,
        "progress": pool.progress,
    }
