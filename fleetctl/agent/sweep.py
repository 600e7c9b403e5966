"""Remove old files from fleetctl's own folders, and count them. The controller uses this for its folder too.

It never follows or removes a link, and never removes a folder.
"""

from __future__ import annotations

import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    from .messages import Swept

MAX_PATHS = 1000
MAX_FAILURES = 10


class Sweep:
    def __init__(self, before: float, dry_run: bool) -> None:
        """A file is old if it was last written `before` this time."""
        self.before = before
        self.dry_run = dry_run
        self.result: Swept = {"logs": 0, "records": 0, "revisions": 0, "freed_bytes": 0, "paths": [], "failures": []}

    def names_in(self, folder: str) -> list[str]:
        try:
            return [] if os.path.islink(folder) else sorted(os.listdir(folder))
        except FileNotFoundError:
            return []
        except OSError as error:
            self.fail(f"cannot list {folder}: {error.strerror}")
            return []

    def remove(self, kind: Literal["logs", "records", "revisions"], path: str) -> bool:
        """Remove the file if it is a plain and old one. Returns whether it is removed, or would be in a dry run."""
        try:
            info = os.lstat(path)
            if not stat.S_ISREG(info.st_mode) or info.st_mtime >= self.before:
                return False
            if not self.dry_run:
                os.unlink(path)
        except FileNotFoundError:
            return False
        except OSError as error:
            self.fail(f"cannot remove {path}: {error.strerror}")
            return False
        self.result[kind] += 1
        self.result["freed_bytes"] += info.st_size if info.st_nlink == 1 else 0
        if len(self.result["paths"]) < MAX_PATHS:
            self.result["paths"].append(printable(path))
        return True

    def fail(self, message: str) -> None:
        if len(self.result["failures"]) < MAX_FAILURES:
            self.result["failures"].append(printable(message))


def printable(text: str) -> str:
    """A file's name may have bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()
