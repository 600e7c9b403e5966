"""The folder, shell and environment that a command runs in."""

from __future__ import annotations

import os

from . import procs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .messages import CommandSpec

FREE_PORT = "\0"
"""A placeholder in a launch spec's text for a free port, which is chosen on the host."""

_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin", "/usr/games")
# These variables describe the SSH connection or another worker, so a new command must not inherit them.
_DROPPED = ("SSH_AUTH_SOCK", "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "FLEETCTL_WORKER", "FLEETCTL_RESULT")
_MARKS = (procs.LAUNCH_MARK, procs.POOL_MARK)


def host_path(path: str | None, base: str | None = None) -> str:
    """Make a path from the inventory absolute. A relative one starts at `base`, or else at the home directory."""
    return os.path.normpath(os.path.join(base or os.path.expanduser("~"), os.path.expanduser(path or ".")))


def inherited(container_env: bool) -> dict[str, str]:
    """Return the login's environment, optionally on top of the container's, because sshd drops an image's ENV."""
    environ = dict(os.environ)
    if container_env and procs.in_container():
        image = procs.environ_of(1)
        login = environ.get("PATH", "").split(":")
        # Folders added by the login's rc files come first, followed by the image's PATH in its own order.
        folders = [f for f in login if f not in _SYSTEM_PATH] + image.get("PATH", "").split(":") + login
        environ = {**image, **environ, "PATH": ":".join(filter(None, dict.fromkeys(folders)))}
    return {name: value for name, value in environ.items() if name not in _DROPPED + _MARKS}


def expanded(env: dict[str, str | list[str]], environ: dict[str, str]) -> dict[str, str]:
    """Join the values that refer to the home or to an inherited variable."""
    known = {**environ, "~": os.path.expanduser("~")}
    return {name: value if isinstance(value, str) else _joined(value, known) for name, value in env.items()}


def _joined(parts: list[str], known: dict[str, str]) -> str:
    text = parts[0]
    for reference, after in zip(parts[1::2], parts[2::2]):
        value = known.get(reference, "")
        # An empty entry in a search path means the current folder, so an unset variable takes its colon with it.
        if not value and text[-1:] in ("", ":") and after[:1] in ("", ":"):
            text, after = (text, after[1:]) if after else (text[:-1], after)
        text += value + after
    return text


def find_bash(environ: dict[str, str]) -> str | None:
    for folder in [*environ.get("PATH", "").split(":"), "/bin", "/usr/bin"]:
        if folder.startswith("/") and os.access(f"{folder}/bash", os.X_OK):
            return f"{folder}/bash"
    return None


def shell_command(spec: CommandSpec, bash: str | None) -> list[str]:
    if bash is None:
        return ["/bin/sh", "-c", spec["script"]]
    return [bash, "--norc", "-c", (spec["checks"] or spec)["script"]]
