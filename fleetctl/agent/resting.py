"""The agent on a kept connection. It rests between commands, and forks a new agent for each one.

The resting agent answers no request, so it has no lock, lease, count or secret to pass on. Whatever a command's agent
holds ends with that process, as it does on a connection that is not kept.
"""

from __future__ import annotations

import os
import signal
import sys

from .link import SILENCE_S

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .link import Link

FINISHED = 75
"""The exit status of a fork whose command has said goodbye. After any other, the resting agent leaves too."""
LOGIN_VARIABLE = "FLEETCTL_LOGIN"
"""It brings a checksum of the environment that the login shell gave this agent."""

# These files decide whether a login is allowed, and which groups, limits and variables it gets.
_LOGIN_FILES = (
    "/etc/bash.bashrc /etc/environment /etc/group /etc/nologin /etc/passwd /etc/security/limits.conf "
    "/etc/security/limits.d /etc/ssh/sshd_config /etc/zsh/zshenv ~/.bashrc ~/.config/fish/config.fish ~/.cshrc "
    "~/.pam_environment ~/.ssh/authorized_keys ~/.ssh/environment ~/.ssh/rc ~/.tcshrc ~/.zshenv"
)


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        info = os.stat(os.path.expanduser(path))
    except OSError:
        return None
    return info.st_ino, info.st_size, info.st_mtime_ns


def _stamps() -> list[tuple[int, int, int] | None]:
    return [_stamp(path) for path in (sys.executable, *_LOGIN_FILES.split())]


def _import_ahead() -> None:
    """Import once what each fork would import to count the host and start workers. None of it touches the driver."""
    for name in ("agent.changes", "agent.locks", "agent.nvml"):
        try:
            __import__(name)
        except Exception:
            pass  # A fork that needs the module gets the same error, and deals with it.


def fork_for_each_command(link: Link) -> None:
    """This returns only in a fork, which is to serve one command."""
    at_login = _stamps()
    link.send("ok", os.environ.pop(LOGIN_VARIABLE, ""))
    _import_ahead()
    while True:
        link.receive()
        if _stamps() != at_login:
            raise SystemExit
        child = os.fork()
        if not child:
            signal.alarm(SILENCE_S)  # A fork inherits no alarm.
            link.send("forked", 1)
            return
        signal.alarm(0)
        if os.waitpid(child, 0)[1] != FINISHED << 8:
            raise SystemExit
        link.start_afresh()
        link.send("resting", 1)
