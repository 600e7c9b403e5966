"""A lab for one benchmark, and measuring a command on it."""

import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tests.driver import FLEETCTL, ROOT, Driver
from tests.lab import Lab, build_tools
from tests.lab.relay import Relay


class Sample(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float
    output: str


def busy_s():
    """The CPU time of the whole machine, less that of the benchmark's own process."""
    with open("/proc/stat") as file:
        user, nice, system = map(int, file.readline().split()[1:4])
    own = resource.getrusage(resource.RUSAGE_SELF)
    return (user + nice + system) / 100 - own.ru_utime - own.ru_stime


def median(samples, field="wall_s"):
    return statistics.median(getattr(sample, field) for sample in samples)


def described(samples):
    walls = [sample.wall_s for sample in samples]
    spread = f"{median(samples):.2f} ({min(walls):.2f} to {max(walls):.2f})"
    return f"{spread} | {median(samples, 'cpu_s'):.2f} | {median(samples, 'peak_mb'):.0f}"


class Rig:
    def __init__(self, folder, hosts, ports, relay):
        self.folder, self.hosts, self.ports, self.relay = folder, hosts, ports, relay
        self.env = {"HOME": str(folder), "PATH": f"{ROOT}/.venv-peers/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}
        (folder / "ports.json").write_text(json.dumps(ports))
        known = (f"[127.0.0.1]:{ports[host.name]} {host.public_key}\n" for host in hosts)
        (folder / "known_hosts").write_text("".join(known))
        aliases = "".join(f"Host {name}\n HostName 127.0.0.1\n Port {port}\n" for name, port in ports.items())
        shared = f"Host *\n User root\n IdentityFile {folder}/id_ed25519\n UserKnownHostsFile {folder}/known_hosts\n"
        (folder / "ssh_config").write_text(aliases + shared)

    def write(self, names=None, timeout=None, **sections):
        Driver(self.folder, "id_ed25519").write(
            *(names or self.ports), ssh={"config": "ssh_config", "timeout": timeout}, **sections
        )

    def measure(self, *command, exit_status=0, folder="."):
        """CPU includes the command's children, and peak memory is that of its largest process."""
        with tempfile.TemporaryFile("w+") as output:
            began = time.monotonic()
            # Through /usr/bin/time, since a fork of this large process would begin with its peak.
            timed = ["/usr/bin/time", "--quiet", "-f", "%M", "-o", self.folder / "peak", *command]
            process = subprocess.Popen(
                timed, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=self.folder / folder, env=self.env
            )
            _, status, usage = os.wait4(process.pid, 0)
            wall_s, process.returncode = time.monotonic() - began, status
            output.seek(0)
            said = output.read()
        assert os.waitstatus_to_exitcode(status) == exit_status, said[-2000:]
        return Sample(
            wall_s, usage.ru_utime + usage.ru_stime, int((self.folder / "peak").read_text()) * 1024 / 1e6, said
        )

    def fleetctl(self, *arguments, **options):
        return self.measure(FLEETCTL, "-i", self.folder / "inventory.yaml", *arguments, **options)

    def peer(self, work, tool):
        python = sys.executable if tool == "floor" else ROOT / ".venv-peers/bin/python"
        return self.measure(python, "-P", ROOT / "bench/peer.py", self.folder, work, tool)


@contextlib.contextmanager
def raised(size, rtt_s=0.0, **options):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fleetctl-bench-")))
        lab = stack.enter_context(contextlib.closing(Lab(folder, build_tools(folder / "tools"))))
        names = [f"nc-{number:04}" for number in range(size)]
        hosts = [host for start in range(0, size, 50) for host in lab.add_many(names[start : start + 50], **options)]
        ports = [host.port for host in hosts]
        relay = stack.enter_context(contextlib.closing(Relay(ports, rtt_s))) if rtt_s else None
        yield Rig(folder, hosts, dict(zip(names, relay.ports if relay else ports, strict=True)), relay)
