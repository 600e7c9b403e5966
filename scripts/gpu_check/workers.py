"""The checks that start CUDA workers, measure them and stop them."""

import json
import shlex
import sys
import time
from pathlib import Path

import readings
from readings import TOLERANCE_MIB
from verdicts import Failure, Unmeasurable

PER_GPU = 2
WORKER_MIB = 256
START_S, MEMORY_S = 120, 10


def patiently(timeout_s, find_faults):
    """Fails with the faults that are still there after this long."""
    deadline = time.monotonic() + timeout_s
    while faults := find_faults():
        if time.monotonic() > deadline:
            raise Failure("; ".join(faults))
        time.sleep(0.2)


def expect_none(faults):
    if faults:
        raise Failure("; ".join(faults))


def listed(numbers):
    return ", ".join(map(str, numbers))


class Trial:
    def __init__(self, sandbox, cards):
        self.sandbox = sandbox
        self.before = {card["index"]: card["used_mib"] for card in cards}
        self.target = PER_GPU * len(cards)
        self.said = {}
        program = [sys.executable, "-IS", str(Path(__file__).with_name("cuda_worker.py")), str(WORKER_MIB)]
        command = shlex.join([*program, sandbox.lifeline.name, *(card["uuid"] for card in cards)])
        pool = {"command": command, "per_gpu": PER_GPU, "adopt": False, "restart": "never", "stop_timeout": 10}
        sandbox.write(pool, gpus=list(self.before))

    def _host(self, *arguments):
        report = self.sandbox.fleetctl(*arguments)
        # A pass may fall short without an error, as when a step holds.
        faults = [": ".join([error["message"], *error["log"][-1:]]) for error in report["errors"]]
        faults += [step["reason"] for host in report["hosts"] for step in host["steps"] if step["ok"] is False]
        expect_none(faults[:1])
        return report["hosts"][0]

    def _silent(self):
        lines = self.sandbox.fleetctl("logs", "gpu-check")["lines"]
        self.said = {line["worker"]: json.loads(line["text"]) for line in lines if line["text"].startswith("{")}
        last = {line["worker"]: line["text"] for line in lines}
        workers = self._host("ps")["workers"]
        expect_none([f"{w['name']} is {w['state']}: {last.get(w['name'])}" for w in workers if w["state"] != "running"])
        return [f"{worker['name']} has not got its memory" for worker in workers if worker["name"] not in self.said]

    def _rises(self):
        if None in self.before.values():
            raise Unmeasurable("the driver does not report these cards' memory")
        now = {card["index"]: card["used_mib"] for card in readings.cards()}
        return {index: now[index] - used for index, used in self.before.items()}

    def top_up(self):
        places = sorted(index for worker in self._host("top-up")["workers"] for index in worker["gpus"])
        if places != sorted([*self.before] * PER_GPU):
            raise Failure(f"the workers are on GPUs {places}")
        patiently(START_S, self._silent)
        return f"{self.target} CUDA workers run, {PER_GPU} on each card (GPU {listed(self.before)})"

    def pinning(self):
        host = self._host("ps")
        uuids = {card["index"]: card["uuid"] for card in host["gpus"]}
        wanted = {worker["name"]: [uuids[index] for index in worker["gpus"]] for worker in host["workers"]}
        seen = {name: said["devices"] for name, said in self.said.items()}
        expect_none([f"{name} sees {seen[name]}, not {wanted[name]}" for name in seen if seen[name] != wanted[name]])
        return "each worker sees one device, with the UUID of the card that fleetctl reports"

    def card_memory(self):
        taken = PER_GPU * WORKER_MIB

        def faults():
            return [f"GPU {i} rose by {mib} MiB, not {taken}" for i, mib in self._rises().items() if mib < taken]

        patiently(MEMORY_S, faults)
        return f"{taken} MiB allocated on each card, whose use rose by {listed(self._rises().values())} MiB"

    def worker_memory(self):
        ours = {worker["name"]: worker["used_mib"] for worker in self._host("ps")["workers"]}
        by_pid = {pid: mib for (_, pid), mib in readings.users().items()}
        drivers = {name: by_pid.get(str(said["pid"])) for name, said in self.said.items()}
        if set(ours.values()) == set(drivers.values()) == {None}:
            raise Unmeasurable("the driver does not name our processes, as in most containers, and fleetctl says null")
        expect_none(
            [
                f"{name} allocated {WORKER_MIB} MiB, fleetctl says {mib} and nvidia-smi {drivers[name]}"
                for name, mib in ours.items()
                if None in (mib, drivers[name]) or mib < WORKER_MIB or abs(mib - drivers[name]) > TOLERANCE_MIB
            ]
        )
        return f"fleetctl reports {listed(ours.values())} MiB, within {TOLERANCE_MIB} MiB of nvidia-smi"

    def second_top_up(self):
        host = self._host("top-up")
        expect_none([f"it started {step['worker']}" for step in host["steps"] if step["action"] == "start"])
        running = [worker["name"] for worker in host["workers"] if worker["state"] == "running"]
        if sorted(running) != sorted(self.said):
            raise Failure(f"now {running} are running")
        return f"it starts nothing, and the same {self.target} run"

    def stop(self):
        self._host("stop", "--all")
        expect_none([f"{name} still runs" for name, said in self.said.items() if alive(said["pid"])])
        return "every worker is gone"

    def freed_memory(self):
        def faults():
            return [f"GPU {i} still holds {mib} MiB more" for i, mib in self._rises().items() if mib > TOLERANCE_MIB]

        patiently(MEMORY_S, faults)
        return f"each card is back within {TOLERANCE_MIB} MiB of where it began"


def alive(pid):
    try:
        return b"cuda_worker.py" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


def check(sandbox, cards, verdicts):
    trial = Trial(sandbox, cards)
    if verdicts.check("top-up", trial.top_up):
        verdicts.check("pinning", trial.pinning)
        verdicts.check("card memory", trial.card_memory)
        verdicts.check("worker memory", trial.worker_memory)
        verdicts.check("second top-up", trial.second_top_up)
        verdicts.check("stop", trial.stop)
        verdicts.check("freed memory", trial.freed_memory)
