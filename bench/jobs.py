"""How soon a job uses a GPU that frees, and what a task costs as the job grows."""

import itertools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from bench.rig import busy_s, raised
from tests.lab import RTX_4090, until


def refill(rounds):
    rtt_s = 0.08
    with raised(1, rtt_s) as rig:
        (host,) = rig.hosts
        stamps = host.path("/root/stamps")
        job = {"command": "date +%s.%N >>stamps; sleep 0.3; date +%s.%N >>stamps", "shards": 5 * rounds + 1}
        rig.write(jobs={"refill": job, "notice": {"command": "date +%s.%N >stamps"}})
        rig.fleetctl("run", "refill")
        gaps = [began - ended for ended, began in itertools.pairwise(map(float, stamps.read_text().split()))][1::2]
        assert len(gaps) == 5 * rounds
        print(f"\na freed slot is refilled in {statistics.median(gaps):.2f} s, at most {max(gaps):.2f} s, at 80 ms")

        waits = []
        for _ in range(rounds):
            host.set_card(0, used=20000)
            with ThreadPoolExecutor(1) as thread:
                run = thread.submit(rig.fleetctl, "run", "notice", "--fresh")
                until(lambda: host.state("jobs/*"))
                time.sleep(random.uniform(1, 3))
                freed = time.time()
                host.set_card(0, used=0)
                run.result()
            waits.append(float(stamps.read_text()) - freed)
        assert min(waits) > 0
        print(f"a GPU that someone else frees is used in {statistics.median(waits):.1f} s, at most {max(waits):.1f} s")


def growth():
    print()
    for size in (1000, 10_000):
        with raised(2, gpus=[RTX_4090] * 8) as rig:
            rig.write(jobs={"j": {"command": "echo {task} >>ran", "shards": size}})
            rig.fleetctl("ps")
            before = busy_s()
            sample = rig.fleetctl("run", "j")
            hosts_s = busy_s() - before - sample.cpu_s
            ran = [int(word) for host in rig.hosts for word in host.path("/root/ran").read_text().split()]
            assert sorted(ran) == list(range(size))
        ours, theirs = (cpu_s / size * 1000 for cpu_s in (sample.cpu_s, hosts_s))
        print(f"{size:,} tasks: {sample.wall_s:.0f} s, {sample.peak_mb:.0f} MB", end="; ")
        print(f"CPU a task: {ours:.1f} ms on the controller, {theirs:.1f} ms on the hosts")
