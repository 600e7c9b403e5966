"""Listing the controller's files that a host should have, each with its digest."""

import glob
import itertools
import os
import re
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from fleetctl.errors import FleetError
from fleetctl.files import home_as_tilde
from fleetctl.model import LocalFile
from fleetctl.remote.git_files import NEVER_SENT, Found, Identity, Walker, identity_of
from fleetctl.secrets.stores import default_file
from fleetctl.store.digests import cached_digests
from fleetctl.text import encodable, plain, some

Note = Callable[[str], None]
_LIKELY_SECRET = re.compile(r"\.env(\.(?!example|sample|template|dist).+)?|id_(rsa|dsa|ecdsa|ed25519)(_sk)?")


def unreadable(what: str) -> FleetError:
    return FleetError("files", f"cannot read {what}", "correct the path, or the file")


def _find(top: Path, name: str, walk: Callable[[Path, str], Iterator[Found]]) -> list[Found]:
    """One file, or the files that `walk` finds in a folder."""
    from fleetctl.agent.transfer import MAX_FILES

    try:
        info = top.stat()
        if stat.S_ISREG(info.st_mode):
            return [(name, str(top), info)]
        if not stat.S_ISDIR(info.st_mode):
            raise FleetError("files", f"{top} is not a regular file", "name a file or a folder")
        found = list(itertools.islice(walk(top, "" if name == "." else f"{name}/"), MAX_FILES + 1))
    except OSError as error:
        raise unreadable(f"{error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise unreadable(f"a .gitignore in {top}: {error}") from None
    if len(found) > MAX_FILES:
        raise FleetError("files", f"{top} holds more than {MAX_FILES:,} files", "put data in .gitignore, or use tar")
    return found


def private_identities(private: Collection[Path]) -> set[Identity]:
    # The inventory may lie in the config folder, beside the secrets.
    return set(filter(None, map(identity_of, [*private, default_file()])))


def is_private(file: Found, withheld: Collection[Identity]) -> bool:
    return (file[2].st_dev, file[2].st_ino) in withheld


def _likely_secrets(found: Sequence[Found]) -> list[Found]:
    return [file for file in found if _LIKELY_SECRET.fullmatch(file[0].rpartition("/")[2])]


def names_of(found: Sequence[Found]) -> str:
    return plain(encodable(some([file[0] for file in found])))


def hashed(found: Sequence[Found], *cache_names: str) -> list[LocalFile]:
    try:
        with cached_digests(*cache_names) as digests:
            return [
                LocalFile(name, path, info.st_size, info.st_mode & 0o777 | 0o600, digests.of(path, info))
                for name, path, info in found
            ]
    except OSError as error:
        raise unreadable(f"{error.filename}: {error.strerror}") from None


def files_to_push(top: Path, name: str, project: Path, private: Collection[Path], note: Note) -> list[LocalFile]:
    """A file that is to be called `name`, or the files of a folder that is, without `private` ones and `.env`.

    A folder that git ignores as a whole is sent as a whole, since it was asked for by name.
    """
    walker, withheld = Walker(project, note), private_identities(private)

    def walk(folder: Path, prefix: str) -> Iterator[Found]:
        return (walker.all_files if walker.is_ignored(folder) else walker.files)(folder, prefix)

    found = _find(top, name, walk)
    if top.is_dir():
        if left := [file for file in found if is_private(file, withheld) or os.path.basename(file[0]) == ".env"]:
            note(f"Left out as private: {names_of(left)}. To send such a file, push it by its own name.")
            found = [file for file in found if file not in left]
        if risky := _likely_secrets(found):
            note(f"The folder includes {names_of(risky)}, which may hold secrets. What git ignores stays behind.")
    return hashed(found, str(top))


def _expand(entry: str, project: Path, private: Collection[Identity]) -> list[Path]:
    """The paths that an entry of `files` names. A glob leaves out the same files that a folder would."""
    entry = os.path.expanduser(home_as_tilde(entry))
    matches = [] if os.path.exists(project / entry) else glob.glob(entry, root_dir=project, recursive=True)
    if not matches:
        return [Path(os.path.normpath(project / entry))]
    paths = (project / match for match in matches if set(Path(match).parts).isdisjoint(NEVER_SENT))
    return sorted(Path(os.path.normpath(path)) for path in paths if identity_of(path) not in private)


def _is_all_ignored(top: Path, walker: Walker) -> bool:
    try:
        return walker.is_ignored(top) and any(walker.all_files(top, ""))
    except OSError:
        return False


def collect(
    entries: Sequence[str], project: Path, private: Collection[Path], note: Note = lambda _: None
) -> list[LocalFile]:
    """A program's `files`. Each keeps its path relative to the inventory; one from outside keeps only its last part."""
    walker, withheld = Walker(project, note), private_identities(private)

    def walk(folder: Path, prefix: str) -> Iterator[Found]:
        return (file for file in walker.files(folder, prefix) if not is_private(file, withheld))

    found: dict[str, Found] = {}
    named = {os.path.normpath(project / os.path.expanduser(entry)) for entry in entries}
    for entry in entries:
        for top in _expand(entry, project, withheld):
            name = str(top.relative_to(project)) if top.is_relative_to(project) else top.name
            files = _find(top, name, walk)
            if not files and str(top) in named and _is_all_ignored(top, walker):
                note(f"`files` names {name}, which git ignores, so none of it is sent. To send it, write `{name}/**`.")
            for file in files:
                if found.setdefault(file[0], file)[1] != file[1]:
                    raise FleetError("files", f"two of the `files` would both become {file[0]}", "rename one")
    ordered = [found[name] for name in sorted(found)]
    if risky := [file for file in _likely_secrets(ordered) if file[1] not in named]:
        note(f"`files` sends {names_of(risky)}, which may hold secrets. Have git ignore it, or list it by name.")
    return hashed(ordered, str(project), *entries)
