"""ps and top-up beside the peers, and the costs that should not grow."""

import asyncio
import json
import os
import re
import shutil
import statistics
import sys
import time
from unittest import mock

from bench.rig import described, median, raised
from fleetctl import Fleet
from tests.driver import pool
from tests.lab import until

PEERS = ("script", "clustershell", "parallel-ssh", "pyinfra", "ansible")
HEADER = "| Tool | Wall s (range) | CPU s | Peak MB | Wall / floor |\n| --- | --- | --- | --- | --- |"


def _once(rig, work, tool):
    if tool.startswith("fleetctl"):
        if tool.endswith("first contact"):
            for host in rig.hosts:
                shutil.rmtree(host.folder / "root/.cache", ignore_errors=True)
        sample = rig.fleetctl("ps" if work == "ps" else "top-up", "--json")
        assert [host["gpus"][0]["model"] for host in json.loads(sample.output)["hosts"]] == ["RTX 4090"] * len(
            rig.hosts
        )
    else:
        sample = rig.peer(work, tool)
        assert sample.output.count("RTX 4090") == len(rig.hosts), sample.output[-2000:]
    for host in rig.hosts if work == "fill" else ():
        until(lambda host=host: len(host.workers()) == 4)
        host.kill(*host.keepers().values(), *(worker.pid for worker in host.workers()))
        for path in (*host.state("workers/*"), *(host.folder / "lab/claims").iterdir()):
            path.unlink()
    return sample


def compare(size, rtt_s, rounds, peers):
    tools = ["floor", "fleetctl, first contact", "fleetctl", *peers]
    with raised(size, rtt_s) as rig:
        rig.write(encode=pool(per_gpu=4, settle=0))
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


def scale(rounds):
    # Here 1,000 hosts share the controller's cores, and some miss the default timeout.
    with raised(1000) as rig:
        rig.write(timeout="5m", encode=pool())
        rig.fleetctl("ps")
        print()
        for size in (100, 1000):
            rig.write(list(rig.ports)[:size], timeout="5m", encode=pool())
            limited = ["bash", "-c", 'ulimit -Sn 256; exec "$0" -m fleetctl ps --json', sys.executable]
            samples = [rig.measure(*limited) for _ in range(rounds)]
            assert all(json.loads(sample.output)["summary"][0]["gpus"] == size for sample in samples)
            cpu_ms = median(samples, "cpu_s") / size * 1000
            peak_mb = median(samples, "peak_mb")
            print(f"ps, {size} hosts: {median(samples):.1f} s, {cpu_ms:.1f} ms of CPU a host, {peak_mb:.0f} MB")
