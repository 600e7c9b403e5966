"""Managing one marked line in the user's crontab, and leaving all other lines exactly as they are."""

import contextlib
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from fleetctl import shell
from fleetctl.errors import FleetError, UsageError
from fleetctl.text import excerpt

_MAX_COMMAND_BYTES = 990
_DAEMONS = {b"cron", b"crond", b"cronie", b"dcron", b"fcron", b"bcron-sched"}
_SYSTEMD_CRON = "/lib/systemd/system-generators/systemd-crontab-generator"
"""It turns crontabs into systemd's timers, so it has no daemon."""


def times(every_s: float) -> str:
    """The five time fields for an interval. It must divide an hour or a day, since `*/7` would run unevenly."""
    minutes, hours = every_s / 60, every_s / 3600
    if minutes == 1:
        return "* * * * *"
    if minutes in (2, 3, 4, 5, 6, 10, 12, 15, 20, 30):
        return f"*/{minutes:g} * * * *"
    if hours == 1:
        return "0 * * * *"
    if hours in (2, 3, 4, 6, 8, 12):
        return f"0 */{hours:g} * * *"
    if hours == 24:
        return "0 0 * * *"
    fix = "use minutes that divide an hour or hours that divide a day, or run `fleetctl rebalance --every`"
    raise UsageError("usage", f"cron cannot run something evenly every {every_s:g} s", fix)


def _crontab(argument: str, text: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["crontab", argument], input=text, capture_output=True, env={**os.environ, "LC_ALL": "C"})
    except OSError:
        fix = "install cron, or keep `fleetctl rebalance --every 5m` running"
        raise FleetError("cron", "there is no crontab program here", fix) from None


def run_detached(argv: Sequence[str], env: Mapping[str, str]) -> tuple[bytes, bytes]:
    """Run a command with no terminal, so that it cannot prompt for a passphrase. Returns its stdout and stderr."""
    done = subprocess.run(argv, env=env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True)
    return done.stdout, done.stderr


def _process_names() -> dict[str, bytes]:
    names = {}
    for path in Path("/proc").glob("[0-9]*/comm"):
        with contextlib.suppress(OSError):
            if path.with_name("stat").read_bytes().rpartition(b") ")[2][:1] != b"Z":
                names[path.parent.name] = path.read_bytes().strip()
    return names


class Crontab:
    name = "cron"

    def __init__(self, inventory_id: str) -> None:
        self._marker = f" # fleetctl:{inventory_id}"

    def bare_environment(self) -> dict[str, str]:
        """The environment that cron gives a job."""
        user = shell.user_name()
        return {"HOME": os.path.expanduser(f"~{user}"), "LOGNAME": user, "PATH": "/usr/bin:/bin", "SHELL": "/bin/sh"}

    def try_out(self, argv: Sequence[str], env: Mapping[str, str]) -> tuple[bytes, bytes]:
        """Run a command once as the timer would, with `env` added. Returns its stdout and stderr."""
        return run_detached(argv, {**self.bare_environment(), **env})

    def warning(self) -> str | None:
        """Why an installed entry would not run."""
        names = _process_names()
        # If process 1 is hidden, so are root's other processes, and nothing can be said.
        if "1" not in names or _DAEMONS & set(names.values()) or os.path.exists(_SYSTEMD_CRON):
            return None
        return (
            "No cron daemon is running, so no pass will run. Start one (`service cron start`), "
            "or keep `fleetctl rebalance --every 5m` running instead."
        )

    def entry(self, argv: Sequence[str], env: Mapping[str, str], every_s: float) -> str:
        settings = ["/usr/bin/env", *(f"{name}={value}" for name, value in env.items())] if env else []
        command = shlex.join([*settings, *argv])
        # Cron implementations treat backslashes differently, and none allows a line break.
        if "\\" in command or not command.isprintable():
            message = "a crontab cannot hold a backslash or a line break in a path"
            raise UsageError("usage", message, "rename the folder")
        command = command.replace("%", "\\%") + self._marker
        if len(os.fsencode(command)) > _MAX_COMMAND_BYTES:
            fix = "use shorter paths or fewer selectors"
            raise UsageError("usage", "the line would be longer than cron allows", fix)
        return f"{times(every_s)} {command}"

    def _lines(self) -> list[bytes]:
        listed = _crontab("-l")
        # Only these errors mean that the crontab is empty. Treating another as empty would erase the user's lines.
        if listed.returncode and b"no crontab" not in listed.stderr and b"No such file" not in listed.stderr:
            raise FleetError("cron", f"the crontab cannot be read: {excerpt(listed.stderr)}", "run `crontab -l`")
        return [line + b"\n" for line in listed.stdout.removesuffix(b"\n").split(b"\n")] if listed.stdout else []

    def _is_ours(self, line: bytes) -> bool:
        return line.rstrip().endswith(self._marker.encode()) and not line.lstrip().startswith(b"#")

    def installed(self) -> str | None:
        return next((os.fsdecode(line).strip() for line in self._lines() if self._is_ours(line)), None)

    def replace(self, entry: str | None) -> None:
        lines = self._lines()
        index = next((index for index, line in enumerate(lines) if self._is_ours(line)), len(lines))
        kept = [line for line in lines if not self._is_ours(line)]
        if entry:
            kept.insert(index, os.fsencode(entry) + b"\n")
        written = _crontab("-", b"".join(kept))
        if written.returncode:
            raise FleetError("cron", f"crontab refused the change: {excerpt(written.stderr)}", "run `crontab -e`")
