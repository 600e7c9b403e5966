"""The facts that `doctor` wants from a host."""

from __future__ import annotations

import os
import sys

from . import procs
from .environment import host_path, inherited

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import Json


def examine(state_folder: str, pools: list[Json]) -> Json:
    folder = state_folder
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    disk = os.statvfs(folder)
    return {
        "python": sys.version.split()[0],
        "folder": folder,
        "writable": os.access(folder, os.W_OK),
        "free_mib": disk.f_bavail * disk.f_frsize >> 20,
        "killed_at_logout": _killed_at_logout(),
        "missing": {pool["name"]: missing for pool in pools for missing in _missing(pool)},
    }


def _missing(pool: Json) -> list[str]:
    """The program or script that a pool's command names and the host lacks."""
    workdir = host_path(pool["workdir"])
    if not os.path.isdir(workdir):
        return []
    path = pool.get("path") or inherited(pool["container_env"]).get("PATH", "")
    program = pool.get("program")
    if program and not any(os.access(f"{folder}/{program}", os.X_OK) for folder in path.split(":")):
        return [program]
    script = pool.get("script") and host_path(pool["script"], host_path(pool["folder"], workdir))
    return [script] if script and not os.path.exists(script) else []


def _killed_at_logout() -> bool:
    if not os.path.isdir("/run/systemd/system"):
        return False
    paths = ["/etc/systemd/logind.conf"]
    for folder in ("/usr/lib", "/run", "/etc"):
        extra = f"{folder}/systemd/logind.conf.d"
        paths += [f"{extra}/{name}" for name in sorted(os.listdir(extra))] if os.path.isdir(extra) else []
    lines = (line.partition("=") for path in paths for line in procs.read(path).decode(errors="replace").splitlines())
    settings = {key.strip(): value.strip() for key, _, value in lines}
    user, only = os.environ.get("USER", ""), settings.get("KillOnlyUsers", "").split()
    if user in settings.get("KillExcludeUsers", "root").split():
        return False
    return user in only if only else settings.get("KillUserProcesses", "").lower() in ("yes", "true", "on", "1")
