"""What the faults happen to: two rented hosts, their provider, and controllers with small disks of their own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.chaos.sweep import Sweep
from tests.driver import FLEETCTL, Driver
from tests.lab import RTX_4090, Lab, build_tools, keep_mounts_private, reserve_port, unavailable
from tests.lab.provider import KEY, Provider, vast_row
from tests.lab.relay import Relay

SECRET = "FAKE-SECRET-of-the-chaos"


class Site(contextlib.ExitStack):
    """Enter it to raise the hosts. It mounts disks, so its lab and folder must come from `temporary_lab`."""

    def __init__(self, lab, folder, tasks):
        super().__init__()
        self.lab, self.folder = lab, folder
        self.sweep = Sweep(folder / "ledger", tasks)

    def __enter__(self):
        try:
            self.disks = {}
            for name in ("nc-001", "nc-002"):
                # Each home is a small disk that outlasts a reboot, and can be filled.
                disk = self._disk(self.folder / f"disk-{name}")
                mounts = f"mount --bind {disk} /run/host/root\n{self.sweep.mount}"
                self.disks[self.lab.add(name, gpus=[RTX_4090] * 2, early=mounts)] = disk
            self.hosts = list(self.disks)
            self.relay = self.enter_context(contextlib.closing(Relay([host.port for host in self.hosts], 0.01)))
            self.dead_port = self.enter_context(reserve_port()).getsockname()[1]
            self.provider = self.enter_context(contextlib.closing(Provider()))
            self.list_truthfully()
        except BaseException:
            self.close()
            raise
        return self

    def _disk(self, path):
        path.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", path], check=True)
        self.callback(subprocess.run, ["umount", "--lazy", path], check=True)
        return path

    def row(self, host, port=None, **changes):
        """The host as its provider lists it. Its port is the relay's."""
        port = port or self.relay.ports[self.hosts.index(host)]
        return vast_row(host, ports={"22/tcp": [{"HostIp": "0.0.0.0", "HostPort": str(port)}]}, **changes)

    def list_truthfully(self):
        self.provider.serve_vast([self.row(host) for host in self.hosts])

    def controller(self, name, name_from, env, program=(FLEETCTL,), **sections):
        """Its home and its state are on its `disk`. Its project folder and its output are not."""
        work = self.folder / name / "work"
        work.mkdir(parents=True)
        driver = Driver(work, self.lab.key, program)
        driver.disk = self._disk(self.folder / name / "home")
        self.callback(driver.close)
        folders = ("HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME")
        driver.env = {**dict.fromkeys(folders, str(driver.disk)), "TOKEN": SECRET, "VAST_API_KEY": KEY, **env}
        source = {"type": "vast", "url": self.provider.url, "name_from": name_from}
        driver.write(sources=[source], secret_stores=["env"], **sections)
        self.sweep.write_script(work)
        return driver


@contextlib.contextmanager
def temporary_lab():
    """A lab and a folder. The whole process loses this machine's settings, and moves to a new mount namespace."""
    if reason := unavailable():
        sys.exit(reason)
    keep_mounts_private()
    for name in list(os.environ):
        if name.upper().startswith(("FLEETCTL_", "SSH_", "VAST_")) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="fleetctl-chaos-") as name:
        folder = Path(name)
        with contextlib.closing(Lab(folder / "lab", build_tools(folder / "tools"))) as lab:
            yield lab, folder
