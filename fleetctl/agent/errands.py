"""The requests that have nothing to do with counting: files, setup, commands and checks.

Each imports what it needs, so that a plain count pays for none of it.
"""

from __future__ import annotations

import os

from . import RequestError
from .environment import host_path
from .records import Records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .link import Link
    from .locks import Locks
    from .transfer import Receiver


class Errands:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.records = Records()
        self.receiver: Receiver | None = None
        self._locks: Locks | None = None
        self._found: list[tuple[str, int]] = []

    @property
    def locks(self) -> Locks:
        from .locks import Locks

        self._locks = self._locks or Locks(self.records.folder)
        return self._locks

    def do_checkup(self) -> Json:
        from .checkup import examine

        return examine(self.records.folder)

    def do_run(self, order: Json) -> Json:
        from .command import run

        return run(self.link, order)

    def do_is_folder(self, path: str) -> bool:
        return os.path.isdir(host_path(path))

    def do_compare(self, folder: str | None, files: list[Json]) -> list[int]:
        from .transfer import differs

        base = host_path(folder)
        return [place for place, file in enumerate(files) if differs(self.link, f"{base}/{file['name']}", file)]

    def do_put(self, folder: str | None, pieces: list[Json]) -> None:
        from .transfer import Receiver

        self.receiver = self.receiver or Receiver(self.link)
        for piece in pieces:
            self.receiver.put(f"{host_path(folder)}/{piece['name']}", piece)
            self.link.pause(0)

    def do_find(self, pattern: str) -> list[Json]:
        from .transfer import MAX_FILES, find_files

        self._found = []
        offers: list[Json] = []
        for path, name in find_files(self.link, host_path(pattern)):
            if len(offers) == MAX_FILES:
                raise RequestError("files", f"{pattern} is more than {MAX_FILES:,} files", "pack them with tar first")
            info = os.stat(path)
            self._found.append((path, info.st_size))
            facts = {
                "size": info.st_size,
                "mtime_s": max(0, int(info.st_mtime)),
                "executable": bool(info.st_mode & 0o100),
            }
            # Bytes that are no text could not be told apart once the controller has cleaned the name.
            shown = "".join(c if c.isprintable() else "".join(f"%{b:02X}" for b in os.fsencode(c)) for c in name)
            offers.append({"name": shown, **facts})
        return offers

    def do_get(self, places: list[int]) -> None:
        from .transfer import read_chunks

        for place in places:
            for data in filter(None, read_chunks(*self._found[place])):
                self.link.send("event", {"place": place, "data": data})
                self.link.pause(0)
            self.link.send("event", {"place": place, "data": None})

    def do_make_folder(self, workdir: str | None) -> None:
        from .setups import make_folder

        make_folder(workdir)

    def do_is_set_up(self, order: Json) -> bool:
        from .setups import is_done

        return is_done(order)

    def do_set_up(self, order: Json, wait_s: float) -> Json:
        from .setups import ensure

        self.do_make_folder(order["workdir"])
        return ensure(self.link, self.locks, order, wait_s)

    def do_nothing(self) -> None:
        """Its arrival ends a watch, and its answer shows that we are here."""

    def do_forget_tasks(self, keys: list[str]) -> None:
        from .tasks import forget

        forget(self.locks, keys)

    def do_claim(self, name: str, owner: str | None) -> None:
        from .tasks import set_claim

        set_claim(name, owner)

    def do_missing(self, workdir: str | None, paths: list[str]) -> list[int]:
        from .tasks import missing

        return missing(self.link, workdir, paths)

    def do_read_rows(self, workdir: str | None, path: str) -> Json:
        from .tasks import read_rows

        return {"data": read_rows(workdir, path)}

    def do_mark(self, workdir: str | None, stem: str, ending: str | None, text: str) -> None:
        from .tasks import mark

        mark(workdir, stem, ending, text)
