"""What a long queue costs: refilling a GPU, `jobs`, `submit` and an idle scheduler, beside a queue of one job."""

import asyncio
import itertools
import os
import statistics
import time
from pathlib import Path
from unittest import mock

from bench.rig import median, raised
from fleetctl import Fleet
from tests.driver import kill_schedulers, schedulers
from tests.lab import until

JOBS = 1000
_STAMPED = "date +%s.%N >>~/stamps; sleep 0.3; date +%s.%N >>~/stamps"
_GATE = "touch ~/begun; until rm ~/go; do sleep 0.2; done 2>/dev/null"
_IDLE_S = 20


def long_queue(rounds):
    with raised(1, 0.08) as rig:
        state = rig.folder / ".local/state/fleetctl"
        try:
            _compare(rig, state, rounds)
        finally:
            kill_schedulers(state)


def _compare(rig, state, rounds):
    (host,), tasks = rig.hosts, 5 * rounds + 1
    (rig.folder / "project").mkdir()
    (rig.folder / "project/train.py").write_text("pass\n")
    rig.write(jobs={"declared": {"command": _STAMPED, "shards": tasks}})

    def submit(command, times=1, **options):
        async def each():
            async with Fleet(rig.folder / "inventory.yaml") as fleet:
                for _ in range(times):
                    await fleet.submit(command, folder=rig.folder / "project", **options)

        with mock.patch.dict(os.environ, rig.env, clear=True):
            asyncio.run(each())

    def hold_the_gpu():
        submit(_GATE, priority=1)
        until(host.path("/root/begun").exists)
        host.path("/root/begun").unlink()

    def gap_s():
        stamps = host.path("/root/stamps")
        until(lambda: stamps.exists() and len(stamps.read_text().split()) >= 2 * tasks, 10 * tasks)
        times = list(map(float, stamps.read_text().split()))
        stamps.unlink()
        return statistics.median([began - ended for ended, began in itertools.pairwise(times)][1::2])

    def refill_s(command, times, **options):
        """The GPU is held before and after, so that the jobs behind stay where they are."""
        submit(command, times, priority=1, **options)
        submit(_GATE, priority=1)
        host.path("/root/go").touch()
        found = gap_s()
        until(host.path("/root/begun").exists)
        host.path("/root/begun").unlink()
        return found

    def measure():
        ps, jobs, submitted = [], [], []
        for _ in range(rounds):
            ps.append(rig.fleetctl("ps"))
            jobs.append(rig.fleetctl("jobs"))
        (pid,) = schedulers(state)
        time.sleep(3)
        before_s = _cpu_s(pid)
        time.sleep(_IDLE_S)
        idle = (_cpu_s(pid) - before_s) / _IDLE_S
        for number in range(rounds):
            submitted.append(rig.fleetctl("submit", "--name", f"s{number}", "--", "true", folder="project"))
            rig.fleetctl("cancel", f"s{number}")
            rig.fleetctl("jobs", "--forget", f"s{number}")
        in_a_sweep = refill_s(f"{_STAMPED} # {{n}}", 1, each={"n": range(tasks)})
        between_jobs = refill_s(_STAMPED, tasks)
        times = (in_a_sweep, between_jobs, median(jobs), median(submitted), median(ps))
        return " | ".join([*(f"{seconds:.2f}" for seconds in times), f"{100 * idle:.2f} %"])

    rig.fleetctl("run", "declared")
    print(f"\n`run` in a terminal refills a GPU in {gap_s():.2f} s, at 80 ms")
    print("| Jobs waiting | Refill in a sweep | From one job to the next | `jobs` | `submit` | `ps` | Idle CPU |")
    hold_the_gpu()
    submit("true")
    print(f"| 1 | {measure()} |")
    submit("true", JOBS - 1)
    print(f"| {JOBS:,} | {measure()} |")


def _cpu_s(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
