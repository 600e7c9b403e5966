"""What a setup has done to the files that were shipped for it, as `uv sync` does to a lock file.

Such an edit is part of the revision. So it is not overwritten while that setup stands, it does not keep an earlier
revision from being put back, and the setup runs again if the edit is lost.
"""

from __future__ import annotations

import os
import time

from .census import record_and_keeper
from .records import Records, write_failure
from .transfer import differs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json
    from .link import Link
    from .messages import FileFacts

_COARSE_CLOCK_S = 0.02
"""The times of files may lag the clock by a tick."""


class SetupEdits:
    """Those of the last run of a pool's or a job's setup. `revision` is that of the setup that is wanted now."""

    def __init__(self, link: Link, name: str, revision: str | None) -> None:
        self._link, self._notes = link, Records("setup_edits")
        self._record, self._keeper = record_and_keeper(Records("setups"), name) or ({}, None)
        self._wanted = bool(self._record) and self._record["revision"] == revision
        self.has_succeeded = self._wanted and self._record["state"] == "finished"
        note = self._notes.read(name) if self.has_succeeded else None
        self._note: Json = note if note and note["launch"] == self._record["launch"] else {}

    def include(self, path: str) -> bool:
        """Whether the file was last changed while the setup ran."""
        try:
            changed_at = os.stat(path).st_ctime if "ran_at" in self._record else None
        except OSError:
            return False
        ended_at = time.time() if self._keeper else self._record.get("since", 0)
        return changed_at is not None and self._record["turn"] - _COARSE_CLOCK_S <= changed_at <= ended_at

    def shipped(self, path: str) -> bool:
        """Whether the file holds what the setup made of a file that was shipped for it."""
        note = self._notes.read(self._record["name"]) if self.include(path) else None
        return note is not None and note["launch"] == self._record["launch"] and path in note.get("files", ())

    def stand(self, replaced: list[str]) -> bool:
        """Whether the wanted setup is running, or need not run again once these other files have been replaced."""
        lost = self._note.get("void") or any(path in self._note.get("files", ()) for path in replaced)
        return (self.has_succeeded and not lost) or (self._wanted and self._keeper is not None)

    def is_done(self) -> bool:
        """Whether the wanted setup has succeeded, and no file that it edited has been shipped again or is gone."""
        edited = self._note.get("files", {}).items()
        intact = all(os.path.exists(path) and differs(self._link, path, file) for path, file in edited)
        return self.has_succeeded and not self._note.get("void") and intact

    def remember(self, folder: str, files: list[FileFacts]) -> None:
        """Note which files a successful setup has edited, before a worker or a task can change them further."""
        if self.has_succeeded and not self._note:
            paths = {f"{folder}/{file['name']}": file for file in files}
            edited = {path: f for path, f in paths.items() if self.include(path) and differs(self._link, path, f)}
            if edited:
                self._write(files=edited)

    def void(self) -> None:
        """Have the setup run again."""
        if self.has_succeeded:
            self._write(void=True)

    def _write(self, **fields: object) -> None:
        self._note = {"name": self._record["name"], "launch": self._record["launch"], **fields}
        try:
            self._notes.write(self._note)
        except OSError as error:
            raise write_failure(self._notes.path(self._record["name"]), error) from None
