"""ps and top-up beside the peers, and the costs that should not grow."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import shutil
import socket
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import yaml

from bench.rig import described, median, raised
from fleetctl import Fleet
from tests.driver import pool
from tests.lab import until

PEERS = ("script", "clustershell", "parallel-ssh", "pyinfra", "ansible")
KEPT = "fleetctl, kept connections"
HEADER = "| Tool | Wall s (range) | CPU s | Peak MB | Wall / floor |\n| --- | --- | --- | --- | --- |"


def _forget_the_agent(rig):
    for host in rig.hosts:
        shutil.rmtree(host.folder / "root/.cache", ignore_errors=True)


def clear_workers(rig):
    for host in rig.hosts:
        until(lambda host=host: len(host.workers()) == 4)
        host.kill(*host.keepers().values(), *(worker.pid for worker in host.workers()))
        for path in (*host.state("workers/*"), *(host.folder / "lab/claims").iterdir()):
            path.unlink()


def _once(rig, work, tool):
    if tool.startswith("fleetctl"):
        inventory = "kept.yaml" if tool == KEPT else "inventory.yaml"
        if tool == KEPT:
            rig.fleetctl("ps", "-i", inventory)
        if tool.endswith("first contact"):
            _forget_the_agent(rig)
        sample = rig.fleetctl("ps" if work == "ps" else "top-up", "--json", "-i", inventory)
        models = [host["gpus"][0]["model"] for host in json.loads(sample.output)["hosts"]]
        assert models == ["RTX 4090"] * len(rig.hosts)
    else:
        sample = rig.peer(work, tool)
        assert sample.output.count("RTX 4090") == len(rig.hosts), sample.output[-2000:]
    if tool == KEPT:
        rig.fleetctl("disconnect")  # Its agents must not weigh on the next tool.
        until(lambda: not any(host.agents() for host in rig.hosts))
    if work == "fill":
        clear_workers(rig)
    return sample


def compare(size, rtt_s, rounds, peers):
    tools = ["floor", "fleetctl, first contact", "fleetctl", KEPT, *peers]
    with raised(size, rtt_s) as rig:
        rig.write(encode=pool(per_gpu=4, settle=0))
        kept = yaml.safe_load((rig.folder / "inventory.yaml").read_text())
        kept["ssh"]["persist"] = "1m"
        (rig.folder / "kept.yaml").write_text(yaml.safe_dump(kept))
        for work in ("ps", "fill"):
            samples = {tool: [] for tool in tools}
            for tool in tools * rounds:
                samples[tool].append(_once(rig, work, tool))
            print(f"\n{work}, {size} hosts, {rtt_s * 1000:.0f} ms\n\n{HEADER}")
            for tool in sorted(tools, key=lambda tool: median(samples[tool])):
                print(
                    f"| {tool} | {described(samples[tool])} | {median(samples[tool]) / median(samples['floor']):.2f} |"
                )


def warm(rounds):
    async def passes():
        async with Fleet(rig.folder / "inventory.yaml") as fleet:
            assert (await fleet.rebalance()).ok
            ours, floors = [], []
            for _ in range(rounds):
                floors.append(rig.peer("ps", "floor"))
                began = time.monotonic()
                report = await fleet.rebalance()
                ours.append(time.monotonic() - began)
                assert report.summary[0].running == 80 and not any(host.steps for host in report.hosts)
            return statistics.median(ours), median(floors)

    with raised(20, 0.08) as rig, mock.patch.dict(os.environ, rig.env, clear=True):
        rig.write(encode=pool(per_gpu=4))
        ours, floor = asyncio.run(passes())
    print(f"\na warm rebalance, 20 hosts, 80 ms: {ours:.2f} s, {ours / floor:.2f} x the floor's cold pass")


def small_things(rounds):
    with raised(1) as rig:
        (host,) = rig.hosts
        pairs = [
            (rig.fleetctl("--help"), rig.measure(sys.executable, "-c", "import asyncssh")) for _ in range(rounds * 3)
        ]
        ours, theirs = map(median, zip(*pairs, strict=True))
        print(f"\n--help: {ours * 1000:.0f} ms, {ours / theirs:.2f} x importing asyncssh")

        flood = "until [ -e go ]; do sleep 0.1; done; time -p (yes $(printf %099d 0) | head -c 1000000000); sleep 1000"
        rig.env["TOKEN"] = "a-secret-to-look-for"
        rig.write(
            pools={
                "quiet": pool("--every 1000", per_gpu=1),
                "loud": pool(command=flood, per_gpu=1, log="big.log", secrets=["TOKEN"]),
            }
        )
        rig.fleetctl("top-up")
        status = host.path(f"/proc/{host.keepers()[host.name + 'a']}/status")
        before = re.findall(r"ctxt_switches:\s*(\d+)", status.read_text())
        host.path("/srv/app/go").touch()
        took = until(lambda: re.search(r"real (\S+)", host.run("tail -n 3 /srv/app/big.log")), 300)
        assert host.path("/srv/app/big.log").stat().st_size > 10**9
        os.sync()

        def logs(name, fleet):
            # The rest of the fleet is only listed, on loopback, and must not be contacted.
            rig.write(
                [host.name, *({"name": f"x-{n}", "address": "127.0.0.1", "port": host.port} for n in range(fleet - 1))]
            )
            sample = rig.fleetctl("logs", host.name + name)
            assert sample.output
            return sample

        runs = [(logs("a", 1), logs("a", 1000), logs("b", 1)) for _ in range(rounds)]
        base, many, large = map(median, zip(*runs, strict=True))
        print(f"logs: {base:.2f} s; {many / base:.2f} x that among 1,000 hosts; {large / base:.2f} x for a 1 GB log")
        after = re.findall(r"ctxt_switches:\s*(\d+)", status.read_text())
        resident = int(re.search(r"VmRSS:\s*(\d+)", status.read_text())[1]) * 1024 / 1e6
        woken = sum(map(int, after)) - sum(map(int, before))
        print(
            f"a keeper: {resident:.1f} MB resident, {woken} wake-ups meanwhile, {1000 / float(took[1]):.0f} MB/s of log"
        )


def round_trips(rounds):
    """How much longer a command takes on one host, for each second that a round trip does."""
    rtt_s = 1.0
    with raised(1, rtt_s) as rig:
        rig.write(encode=pool(per_gpu=4, settle=0))
        print()
        for work, tool in itertools.product(("ps", "fill"), ("floor", "fleetctl, first contact", "fleetctl")):
            walls = []
            for rig.relay.rtt_s in (0, rtt_s):
                walls.append(median([_once(rig, work, tool) for _ in range(rounds)]))
            print(f"{work}, {tool}: {(walls[1] - walls[0]) / rtt_s:.1f} round trips")


def _idle_s():
    return int(Path("/proc/stat").read_text().split()[4]) / os.sysconf("SC_CLK_TCK")


def scale():
    """`ps` on 1,000 hosts with the default settings, under the soft limit of descriptors that macOS has."""

    def ps(title, entries):
        rig.write(entries, encode=pool())
        idle_s = _idle_s()
        command = 'ulimit -Sn 256; "$0" -m fleetctl ps --json; [ $? -le 1 ]'
        sample = rig.measure("bash", "-c", command, sys.executable)
        states = {host["name"]: host["state"] for host in json.loads(sample.output)["hosts"]}
        missed = sum(state != "up" for name, state in states.items() if name in rig.ports)
        idle = 100 * (_idle_s() - idle_s) / sample.wall_s / os.cpu_count()
        figures = f"{sample.wall_s:.0f} | {missed} | {sample.cpu_s:.1f} | {sample.peak_mb:.0f} | {idle:.0f} %"
        print(f"| {title} | {figures} |")
        until(lambda: not any(host.agents() for host in rig.hosts), 120)

    with raised(1000) as rig, contextlib.ExitStack() as stack:
        names = list(rig.ports)
        # Nothing accepts what these sockets queue, so a connection to one hears nothing.
        silent = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(200)]
        dead = [{"name": f"dead-{n}", "address": "127.0.0.1", "port": port} for n, port in enumerate(silent)]
        print("\n| Hosts | Wall s | Healthy hosts missed | The controller's CPU s | Peak MB | Cores idle |")
        _forget_the_agent(rig)
        ps("1,000, at first contact", names)
        ps("1,000", names)
        ps("800", names[:800])
        ps("200 silent ones, and then those 800", [*dead, *names[:800]])
