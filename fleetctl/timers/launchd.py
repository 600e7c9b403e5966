"""A LaunchAgent of the logged-in user. Unlike a cron job on macOS, it can reach the login keychain."""

import os
import plistlib
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.text import excerpt

_TRIAL_S = 600.0


def _domain() -> str:
    return f"gui/{os.getuid()}"


def _launchctl(*arguments: str | Path) -> bytes:
    done = subprocess.run(["launchctl", *arguments], capture_output=True)
    if done.returncode:
        fix = "run this in a terminal of the Mac's own desktop session"
        raise FleetError("cron", f"launchctl refused the LaunchAgent: {excerpt(done.stderr)}", fix)
    return done.stdout


def _unload(label: str) -> None:
    # This fails harmlessly if the LaunchAgent is not loaded.
    subprocess.run(["launchctl", "bootout", f"{_domain()}/{label}"], capture_output=True)


def _job(label: str, argv: Sequence[str], env: Mapping[str, str]) -> dict[str, object]:
    return {
        "Label": label,
        "ProgramArguments": list(argv),
        "EnvironmentVariables": dict(env),
        "LimitLoadToSessionType": "Aqua",
    }


def _await_exit(pid: int) -> None:
    deadline = time.monotonic() + _TRIAL_S
    while time.monotonic() < deadline:
        try:
            os.kill(pid, 0)
        except (ProcessLookupError, PermissionError):
            return
        time.sleep(0.1)
    fix = "answer any dialog that macOS shows, and try again"
    raise FleetError("cron", f"the trial under launchd did not end in {_TRIAL_S / 60:g} minutes", fix)


class LaunchAgent:
    name = "launchd"

    def __init__(self, inventory_id: str) -> None:
        self._label = f"fleetctl.rebalance.{inventory_id}"
        self.path = Path(f"~/Library/LaunchAgents/{self._label}.plist").expanduser()

    def bare_environment(self) -> dict[str, str]:
        """The environment that launchd gives a job."""
        env = {name: os.environ[name] for name in ("HOME", "USER", "LOGNAME", "TMPDIR") if name in os.environ}
        env["PATH"] = "/usr/bin:/bin:/usr/sbin:/sbin"
        # launchd passes on only the SSH agent that it runs itself.
        if "launchd" in (agent := os.environ.get("SSH_AUTH_SOCK", "")):
            env["SSH_AUTH_SOCK"] = agent
        return env

    def entry(self, argv: Sequence[str], env: Mapping[str, str], every_s: float) -> str:
        schedule = {"StartInterval": max(1, round(every_s)), "RunAtLoad": True}
        return plistlib.dumps(_job(self._label, argv, env) | schedule).decode()

    def try_out(self, argv: Sequence[str], env: Mapping[str, str]) -> tuple[bytes, bytes]:
        """Run a command once as a temporary LaunchAgent, with `env` added. Returns its stdout and stderr.

        A child of this process would have the terminal's permissions for folders, the keychain and the local network.
        """
        label = f"{self._label}.trial{os.getpid()}"
        with tempfile.TemporaryDirectory(prefix="fleetctl-") as folder:
            plist, stdout, stderr = (Path(folder, name) for name in (f"{label}.plist", "stdout", "stderr"))
            streams = {"StandardOutPath": str(stdout), "StandardErrorPath": str(stderr)}
            files.write_private(plist, plistlib.dumps(_job(label, argv, env) | streams).decode())
            stdout.touch()
            stderr.touch()
            try:
                _launchctl("bootstrap", _domain(), plist)
                pids = re.findall(rb"\d+", _launchctl("kickstart", "-p", f"{_domain()}/{label}"))
                if not pids:
                    raise FleetError("cron", "launchctl did not start the trial", "use `fleetctl rebalance --every`")
                _await_exit(int(pids[-1]))
            finally:
                _unload(label)
            return stdout.read_bytes(), stderr.read_bytes()

    def warning(self) -> str | None:
        """Why an installed entry would not run. launchd is always running."""
        return None

    def installed(self) -> str | None:
        return files.read_generated(self.path) if self.path.exists() else None

    def replace(self, entry: str | None) -> None:
        _unload(self._label)
        if entry is None:
            self.path.unlink(missing_ok=True)
            return
        files.write_private(self.path, entry)
        try:
            _launchctl("bootstrap", _domain(), self.path)
        except FleetError:
            self.path.unlink()
            raise
