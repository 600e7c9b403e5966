"""Work out which script or module a command line runs, both for a pool's command and for a live process."""

from __future__ import annotations

import os
import re

WORKER, ANY = "\x01", "\x02"
"""In the description of a command, these stand for the worker's name and for any other value that varies."""

_PYTHON = re.compile(r"(python|pypy)[\d.]*[a-z]?")
_INTERPRETERS = {"bash", "sh", "dash", "zsh", "node", "ruby", "perl", "julia", "Rscript"}
# These launchers start several copies of the script, which together are one worker.
_LAUNCHERS = {
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
    "accelerate",
    "accelerate.commands.launch",
    "deepspeed",
    "mpirun",
    "mpiexec",
}


def is_runner(word: str) -> bool:
    name = os.path.basename(word)
    return name in _INTERPRETERS or name in _LAUNCHERS or bool(_PYTHON.fullmatch(name))


def program(argv: list[str]) -> tuple[str, str, list[str]] | None:
    """Return ("script", path, arguments) or ("module", name, arguments), or None for the likes of `vim worker.py`."""
    name = os.path.basename(argv[0])
    if name in _LAUNCHERS:
        return _launched(argv[1:])
    if not is_runner(name):
        return ("script", argv[0], argv[1:]) if "/" in argv[0] else None
    python = name not in _INTERPRETERS
    words = iter(argv[1:])
    for word in words:
        kind = "script"
        if word.startswith("--"):
            continue
        if word.startswith("-"):
            option = re.match(r"-[^cmWX]*([cmWX])(.*)" if python else r"-[^co]*([co])(.*)", word)
            if option is None:
                continue
            if option[1] == "c":
                return None
            word = option[2] or next(words, "")
            if option[1] != "m":
                continue
            kind = "module"
        return _launched(list(words)) if os.path.basename(word) in _LAUNCHERS else (kind, word, list(words))
    return None


def _launched(words: list[str]) -> tuple[str, str, list[str]] | None:
    for position, word in enumerate(words):
        if word in ("-m", "--module") and words[position + 1 :]:
            return "module", words[position + 1], words[position + 2 :]
        if word.endswith(".py"):
            return "script", word, words[position + 1 :]
    return None
