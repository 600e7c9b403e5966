"""The files that `submit` freezes: a folder's code, without its secrets, environments and caches."""

import functools
import heapq
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from fleetctl import files
from fleetctl.errors import UsageError
from fleetctl.model import LocalFile
from fleetctl.remote.git_files import PLACEHOLDERS, Found, Walker, identity_of, personal_rules
from fleetctl.remote.manifest import hashed, is_private, private_identities, unreadable
from fleetctl.remote.secret_files import has_secret_name, holding_keys
from fleetctl.text import count, encodable, plain, some

MAX_BYTES = 200 * 10**6
MAX_FILES = 20_000
_CACHE_NAMES = frozenset(
    {".cache", ".hg", ".hypothesis", ".ipynb_checkpoints", ".mypy_cache", ".nox", ".pixi", ".pytest_cache"}
    | {".ruff_cache", ".svn", ".tox", "node_modules"}
)
_CACHE_SIGNS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
"""What a virtual environment, a conda environment and a cache hold, whatever they are called."""
_USE_WORKDIR = "use --workdir DIR to run in a folder that is already on the hosts"


def take(
    folder: Path, private: Collection[Path], note: Callable[[str], None], outputs: Mapping[str, str] | None = None
) -> list[LocalFile]:
    """What git tracks or would add under `folder`, named relative to it, in the order of the names.

    `outputs` has the paths or globs in it to leave out, each with its name for a note.
    """
    folder = Path(os.path.realpath(folder))
    _refuse_home(folder)
    try:
        found = _list(folder, note, _Outputs(outputs or {}))
        withheld = private_identities(private)
        own = {file[0] for file in found if is_private(file, withheld)}
        left_out = own | _named_as_secrets(found)
        kept = [file for file in found if file[0] not in left_out]
        _refuse_too_much(folder, kept, too_many=len(found) > MAX_FILES)
        left_out |= holding_keys(kept, str(folder))
    except OSError as error:
        raise unreadable(f"{error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise unreadable(f"a .gitignore in {folder}: {error}") from None
    if left_out - own:  # No task would miss the inventory, or a key for the hosts.
        names = plain(encodable(some(sorted(left_out), 12)))
        note(f"Left out as private: {names}. Tasks get their secrets through `secrets` in `queue.defaults`.")
    return hashed(sorted(file for file in kept if file[0] not in left_out), "snapshot", str(folder))


def _refuse_home(folder: Path) -> None:
    home = Path(os.path.realpath(Path.home()))
    if home.is_relative_to(folder):
        which = "your home folder" if folder == home else "a folder that holds your home folder"
        message = f"submit sends the current folder to the hosts, and {folder} is {which}"
        raise UsageError("snapshot", message, f"change to your project's folder, or {_USE_WORKDIR}")


class _Outputs:
    """Globs are read as `collect` reads them. One that matches every name, such as `*`, leaves nothing out."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._paths = {path: name for path, name in names.items() if not re.search(r"[*?[]", path)}
        self._globs = [(one.split("/"), names[one]) for one in names if one not in self._paths and one.strip("*/")]

    def holding(self, path: str) -> str | None:
        """The name of the output that a file belongs to. A file that is only there to keep its folder has none."""
        parts = path.split("/")
        if not (self._paths or self._globs) or parts[-1] in PLACEHOLDERS:
            return None
        plain_ones = map(self._paths.get, itertools.accumulate(parts, "{}/{}".format))
        globs = (name for pattern, name in self._globs if _is_under(parts, pattern))
        return next(filter(None, itertools.chain(plain_ones, globs)), None)


def _is_under(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not (parts and pattern):
        return not pattern
    if pattern[0] == "**":
        return _is_under(parts, pattern[1:]) or _is_under(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _is_under(parts[1:], pattern[1:])


def _list(folder: Path, note: Callable[[str], None], outputs: _Outputs) -> list[Found]:
    """It stops at one file more than a snapshot may have."""
    own = set(filter(None, map(identity_of, (files.state_folder(), files.cache_folder()))))

    def skips(path: str, tracked: bool) -> bool:
        if identity_of(path) in own or any(os.path.exists(f"{path}/{sign}") for sign in _CACHE_SIGNS):
            return True
        return not tracked and os.path.basename(path) in _CACHE_NAMES

    def is_input(file: Found) -> bool:
        if output := outputs.holding(file[0]):
            note(f"{plain(output)} is not sent to the hosts, because the job's outputs are collected there.")
        return output is None

    walker, rules = Walker(folder, note, skips), personal_rules(folder)
    found = list(itertools.islice(filter(is_input, walker.files(folder, "", rules)), MAX_FILES + 1))
    if all(os.path.basename(name) in PLACEHOLDERS for name, _, _ in found):
        whole = list(itertools.islice(filter(is_input, walker.files(folder, "", rules, unignore=True)), MAX_FILES + 1))
        if len(whole) > len(found):
            note("Git ignores this folder as a whole. It is sent all the same, less what other patterns ignore.")
            return whole
    return found


def _named_as_secrets(found: Sequence[Found]) -> set[str]:
    """A link, to the file or to a folder above it, does not hide the file's own name."""
    real_folder = functools.cache(os.path.realpath)

    def has_secret_target(path: str) -> bool:
        parent = os.path.dirname(path)
        return (os.path.islink(path) or real_folder(parent) != parent) and has_secret_name(os.path.realpath(path))

    return {name for name, path, _ in found if has_secret_name(name) or has_secret_target(path)}


def _size(size: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return count(size, "byte")


def _refuse_too_much(folder: Path, found: Sequence[Found], too_many: bool) -> None:
    total = sum(info.st_size for _, _, info in found)
    if too_many:
        fullest = Counter(name.partition("/")[0] + "/" if "/" in name else "./" for name, _, _ in found)
        where = max(fullest, key=fullest.__getitem__, default="./")
        what = f"more than the {MAX_FILES:,} files that submit sends, most of them in {where}"
    elif total > MAX_BYTES:
        what = f"{_size(total)}, and submit sends at most {MAX_BYTES // 10**6} MB"
    else:
        return
    largest = heapq.nlargest(5, found, key=lambda file: file[2].st_size)
    sizes = ", ".join(f"{name} ({_size(info.st_size)})" for name, _, info in largest)
    fix = f"list data and outputs in .gitignore (and `git rm --cached` those that git tracks), or {_USE_WORKDIR}"
    raise UsageError("snapshot", plain(encodable(f"{folder} holds {what}; the largest files are {sizes}")), fix)
