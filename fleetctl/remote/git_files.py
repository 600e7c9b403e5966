"""Walking a folder for the files that git tracks or would add. The folder need not be in a repository."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fleetctl.remote.git_index import git_folders, tracked_paths

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

Rules = list[tuple[str, "GitIgnoreSpec"]]
"""Each with the path of its folder, ending in a slash."""
Found = tuple[str, str, os.stat_result]
"""A file's name on the host, its path here, and its status."""
Identity = tuple[int, int]
"""A file's device and inode, which stay the same under every name and link."""
# Bytecode changes by itself, and would make workers outdated for nothing.
NEVER_SENT = (".git", "__pycache__")
_DRAFT = re.compile(r"\.fleetctl-[0-9a-f]+")
"""A file that `collect` is fetching. It is half written, and gone a moment later."""
PLACEHOLDERS = (".gitignore", ".gitkeep", ".keep")


def identity_of(path: str | Path) -> Identity | None:
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_dev, info.st_ino


def _texts_of(*paths: str) -> list[str]:
    return [Path(path).read_text("utf-8-sig", "replace") for path in paths if os.path.isfile(path)]


def _rules_of(folder: str) -> Rules:
    return _rules_in(folder, _texts_of(f"{folder}/.git/info/exclude", f"{folder}/.gitignore"))


def personal_rules(top: Path) -> Rules:
    """What the user has git ignore under `top` by other means than a .gitignore."""
    config = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")
    repository = next((above for above in (top, *top.parents) if os.path.exists(above / ".git")), top)
    _, git = git_folders(str(repository))
    settings = "\n".join(_texts_of(f"{config}/config", os.path.expanduser("~/.gitconfig"), f"{git}/config"))
    named = re.findall(r'(?im)^\s*excludesfile\s*=\s*"?([^"#;\n]*[^"#;\s])', settings)
    personal = os.path.join(repository, os.path.expanduser(named[-1])) if named else f"{config}/ignore"
    # A worktree has no `info/exclude` of its own, and obeys that of its repository.
    return _rules_in(str(repository), _texts_of(personal, f"{git}/info/exclude"))


def _rules_in(folder: str, texts: list[str]) -> Rules:
    if not texts:
        return []
    from pathspec import GitIgnoreSpec

    return [(os.path.join(folder, ""), GitIgnoreSpec.from_lines(text.splitlines())) for text in texts]


def _ignored(entry: os.DirEntry[str], rules: Rules) -> bool:
    path = entry.path + "/" if entry.is_dir() else entry.path
    # The closest .gitignore with a matching rule wins.
    verdicts = (spec.check_file(path.removeprefix(base)).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _without_sweeping(rules: Rules, folder: str) -> Rules:
    """The rules, less the patterns that ignore a file in this folder whatever it is called."""
    anything = os.path.join(folder, "\x01")
    return [
        (base, type(spec)([one for one in spec.patterns if not one.match_file(anything.removeprefix(base))]))
        for base, spec in rules
    ]


class Walker:
    """Lists folders of one project. It reads each repository's index once."""

    def __init__(
        self, project: Path, note: Callable[[str], None], skips: Callable[[str, bool], bool] = lambda *_: False
    ) -> None:
        """`skips` is given each inner folder's path and whether git tracks a file in it, and may leave it out."""
        self._project = project
        self._note = note
        self._skips = skips
        self._repositories: set[str] = set()
        self._tracked: set[str] = set()
        """The tracked files, and the folders that lead to them."""

    def files(self, top: Path, prefix: str, more: Rules | None = None, unignore: bool = False) -> Iterator[Found]:
        """The files that git tracks or would add. Each one's name is `prefix` and its path under `top`.

        `more` rules give way to the repository's. `unignore` sets aside the patterns that ignore `top` as a whole.
        """
        parents = self._parents(top)
        for parent in parents:
            if os.path.exists(f"{parent}/.git"):
                self._read_index(parent)
        rules = [*(more or ()), *(rule for parent in parents for rule in _rules_of(parent))]
        return self._walk(str(top), prefix, rules, unignore=unignore)

    def all_files(self, top: Path, prefix: str) -> Iterator[Found]:
        """The files, whatever git ignores."""
        return self._walk(str(top), prefix, None)

    def is_ignored(self, top: Path) -> bool:
        """Whether ignore rules cover a whole folder, by its name or by a pattern such as `data/*`."""
        if os.path.exists(top / ".git"):
            return False
        # A new walker has not read the index, so a file that was added by force does not count.
        rules = [rule for parent in self._parents(top) for rule in _rules_of(parent)]
        files = Walker(self._project, self._note)._walk(str(top), "", rules)
        return all(os.path.basename(name) in PLACEHOLDERS for name, _, _ in files)

    def _parents(self, folder: Path) -> list[str]:
        """The folders above, outermost first, up to the top of the repository or the project, whichever is higher."""
        chain = [folder, *folder.parents]
        repository = next((above for above in chain if os.path.exists(above / ".git")), folder)
        height = max(chain.index(repository), chain.index(self._project) if self._project in chain else 0)
        return [str(above) for above in reversed(chain[1 : height + 1])]

    def _read_index(self, repository: str) -> None:
        if repository in self._repositories:
            return
        self._repositories.add(repository)
        try:
            names = tracked_paths(repository)
        except (OSError, ValueError):
            self._note(f"The git index of {repository} cannot be read, so tracked files that are ignored stay behind.")
            return
        base = os.path.join(repository, "")
        self._tracked.update([base + name for name in names])
        for folder in {name.rpartition("/")[0] for name in names}:
            while folder:
                self._tracked.add(base + folder)
                folder = folder.rpartition("/")[0]

    def _walk(
        self,
        folder: str,
        prefix: str,
        rules: Rules | None,
        above: frozenset[Identity | None] = frozenset(),
        only_tracked: bool = False,
        unignore: bool = False,
    ) -> Iterator[Found]:
        """With None for `rules`, nothing is ignored. `only_tracked` is set inside a folder that is ignored."""
        identity = identity_of(folder)
        if identity in above:
            return  # A link has led back to a parent folder.
        entries = {entry.name: entry for entry in os.scandir(folder)}
        if rules is not None and (".git" in entries or ".gitignore" in entries):
            rules = rules + _rules_of(folder)
            if ".git" in entries:
                self._read_index(folder)
        if rules and unignore:
            rules = _without_sweeping(rules, folder)
        for name in sorted(name for name in entries.keys() - NEVER_SENT if not _DRAFT.fullmatch(name)):
            entry = entries[name]
            tracked = entry.path in self._tracked
            if not tracked and (only_tracked or (rules and _ignored(entry, rules))):
                continue
            if entry.is_dir():
                if self._skips(entry.path, tracked):
                    continue
                ignored = only_tracked or bool(tracked and rules and _ignored(entry, rules))
                yield from self._walk(entry.path, f"{prefix}{name}/", rules, above | {identity}, ignored)
            elif entry.is_file():
                yield prefix + name, entry.path, entry.stat()
