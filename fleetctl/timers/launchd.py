"""A LaunchAgent of the logged-in user. Unlike a cron job on macOS, it can reach the login keychain."""

import os
import plistlib
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from fleetctl import files
from fleetctl.errors import FleetError
from fleetctl.text import excerpt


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
        plist = {
            "Label": self._label,
            "ProgramArguments": list(argv),
            "EnvironmentVariables": dict(env),
            "StartInterval": max(1, round(every_s)),
            "RunAtLoad": True,
            "LimitLoadToSessionType": "Aqua",
        }
        return plistlib.dumps(plist).decode()

    def installed(self) -> str | None:
        return files.read_generated(self.path) if self.path.exists() else None

    def replace(self, entry: str | None) -> None:
        domain = f"gui/{os.getuid()}"
        # This fails harmlessly if the LaunchAgent is not loaded.
        subprocess.run(["launchctl", "bootout", f"{domain}/{self._label}"], capture_output=True)
        if entry is None:
            self.path.unlink(missing_ok=True)
            return
        files.write_private(self.path, entry)
        loaded = subprocess.run(["launchctl", "bootstrap", domain, self.path], capture_output=True)
        if loaded.returncode:
            self.path.unlink()
            fix = "run this in a terminal of the Mac's own desktop session"
            raise FleetError("cron", f"launchctl refused the LaunchAgent: {excerpt(loaded.stderr)}", fix)
