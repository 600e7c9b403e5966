"""Where a host's CPU goes in `ps` and `top-up`, beside the floor."""

import statistics
import time

from bench.pools import clear_workers
from bench.rig import busy_s, raised
from tests.driver import pool
from tests.lab import until

HOSTS = 20
_PYTHON = "python3 -Xutf8 -ISc"


def profile(rounds):
    """Each figure is the machine's CPU, less the controller's, until the hosts are quiet again."""
    with raised(HOSTS) as rig:
        rig.write(encode=pool(per_gpu=4, settle=0))
        rig.fleetctl("ps")
        works = {
            "a login that runs `true`": lambda: rig.peer("true", "floor"),
            "the floor's `ps`": lambda: rig.peer("ps", "floor"),
            "a login that starts Python": lambda: rig.peer(f"{_PYTHON} pass", "floor"),
            "the same, with the agent's imports from the standard library": lambda: rig.peer(
                f"{_PYTHON} 'import ctypes, json, os, re, select, signal, string, threading'", "floor"
            ),
            "`fleetctl ps`": lambda: rig.fleetctl("ps"),
            "the floor's `top-up`, with its four workers' own start": lambda: rig.peer("fill", "floor"),
            "`fleetctl top-up`, with the same": lambda: rig.fleetctl("top-up"),
        }
        costs_ms = {name: [] for name in works}
        for name in [*works] * rounds:
            before_s = busy_s()
            sample = works[name]()
            if "top-up" in name:
                until(lambda: all(len(list((host.folder / "lab/claims").iterdir())) == 4 for host in rig.hosts))
            time.sleep(0.3)
            costs_ms[name].append((busy_s() - before_s - sample.cpu_s) * 1000 / HOSTS)
            if "top-up" in name:
                clear_workers(rig)
                time.sleep(0.3)
    print("\n| On a host | CPU ms |")
    for name, samples in costs_ms.items():
        print(f"| {name} | {statistics.median(samples):.0f} |")
