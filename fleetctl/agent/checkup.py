"""Collect the facts about a host that `doctor` checks."""

from __future__ import annotations

import os
import sys

from . import procs
from .records import remove, write_atomically

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .messages import HostFacts


def examine(state_folder: str) -> HostFacts:
    folder = state_folder
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    disk, logind, user = os.statvfs(folder), _logind_settings(), os.environ.get("USER", "")
    only, spared = logind.get("KillOnlyUsers", "").split(), logind.get("KillExcludeUsers", "root").split()
    lingers = os.path.exists(f"/var/lib/systemd/linger/{user}")
    return {
        "python": sys.version.split()[0],
        "folder": folder,
        "write_error": _try_to_write(folder),
        "free_mib": disk.f_bavail * disk.f_frsize >> 20,
        "killed_at_logout": user not in spared and (user in only if only else _is_on(logind, "KillUserProcesses")),
        "loses_shared_memory": _is_on(logind, "RemoveIPC") and os.getuid() >= 1000 and not lingers,
    }


def _try_to_write(folder: str) -> str | None:
    """Write a small file and return the error, if any. A full quota can be detected only by writing."""
    path = f"{folder}/.fleetctl-check-{os.urandom(4).hex()}"
    try:
        write_atomically(path, b"x" * 8192)
    except OSError as error:
        return error.strerror
    remove(path)
    return None


def _is_on(settings: dict[str, str], key: str) -> bool:
    return settings.get(key, "").lower() in ("yes", "true", "on", "1")


def _logind_settings() -> dict[str, str]:
    if not os.path.isdir("/run/systemd/system"):
        return {}
    paths = ["/etc/systemd/logind.conf"]
    for folder in ("/usr/lib", "/run", "/etc"):
        extra = f"{folder}/systemd/logind.conf.d"
        paths += [f"{extra}/{name}" for name in sorted(os.listdir(extra))] if os.path.isdir(extra) else []
    lines = (line.partition("=") for path in paths for line in procs.read(path).decode(errors="replace").splitlines())
    return {"RemoveIPC": "yes", **{key.strip(): value.strip() for key, _, value in lines}}
