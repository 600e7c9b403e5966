"""The folder, shell and environment that a command runs in."""

from __future__ import annotations

import os

from . import procs

_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin", "/usr/games")
# They describe a connection that the worker will outlive, or a launch that it is no part of.
_DROPPED = ("SSH_AUTH_SOCK", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "FLEETCTL_WORKER", procs.LAUNCH_MARK)


def host_path(path: str | None, base: str | None = None) -> str:
    """A path of the inventory's as an absolute one: relative to `base`, else to the home."""
    return os.path.normpath(os.path.join(base or os.path.expanduser("~"), os.path.expanduser(path or ".")))


def inherited(container_env: bool) -> dict[str, str]:
    """The login's environment, over the container's if that is wanted: sshd drops an image's ENV."""
    environ = dict(os.environ)
    if container_env and procs.in_container():
        image = procs.environ_of(1)
        login = environ.get("PATH", "").split(":")
        # What the login's rc files added comes first, then the image's order.
        folders = [f for f in login if f not in _SYSTEM_PATH] + image.get("PATH", "").split(":") + login
        environ = {**image, **environ, "PATH": ":".join(filter(None, dict.fromkeys(folders)))}
    return {name: value for name, value in environ.items() if name not in _DROPPED}


def shell_command(script: str, environ: dict[str, str]) -> list[str]:
    for folder in [*environ.get("PATH", "").split(":"), "/bin", "/usr/bin"]:
        if folder.startswith("/") and os.access(f"{folder}/bash", os.X_OK):
            return [f"{folder}/bash", "--norc", "-c", script]
    return ["/bin/sh", "-c", script]
