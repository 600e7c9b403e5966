"""Split shell text into simple commands, and find the program behind wrappers. Nothing is executed."""

from __future__ import annotations

import os
import re
import shlex

from .programs import is_runner

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# Each of these runs the command that follows it.
WRAPPERS = {"exec", "env", "nohup", "nice", "ionice", "setsid", "stdbuf", "time", "timeout", "taskset", "numactl"}
WRAPPERS |= {"uv", "conda", "mamba", "micromamba", "poetry", "pipenv", "pdm", "pixi", "do", "then"}


def simple_commands(command: str) -> list[list[str]]:
    """Return the words of each command, without redirections. Text with an open quote has no commands."""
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


def is_wrapper(word: str) -> bool:
    return os.path.basename(word) in WRAPPERS


def unwrapped(words: list[str]) -> list[str]:
    """Return the part of a wrapper's command that runs a script or a module, or nothing."""
    runners = [index for index, word in enumerate(words) if is_runner(word)]
    scripts = [index for index, word in enumerate(words) if index and re.search(r"^\.?/|\.py$|^-m$", word)]
    return words[runners[0] :] if runners else ["python", *words[scripts[0] :]] if scripts else []
