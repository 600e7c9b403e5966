"""`python -m tests.chaos`: faults at random on real OpenSSH hosts, and an observer that reads only /proc and files.

Two controllers, which know the hosts by different names, keep one pool filled while a job runs beside it.
"""

import argparse
import collections
import contextlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.driver import ROOT, Driver, pool
from tests.lab import RTX_4090, Lab, build_tools, until
from tests.lab.relay import Relay
from tests.safeguards import SAFEGUARDS, source

TARGET, SECRET = 2, "FAKE-SECRET-of-the-chaos"
COUNTS = (
    "over target",
    "names twice",
    "orphans",
    "tasks lost",
    "tasks repeated",
    "secrets seen",
    "bystanders signalled",
    "never settled",
)
LIMITS = (("CUDA_VISIBLE_DEVICES", TARGET, "over target"), ("FLEETCTL_WORKER", 1, "names twice"))


class Chaos:
    def __init__(self, lab, folder, seed, tasks, env):
        self.chance, self.tasks, self.found = random.Random(seed), tasks, collections.defaultdict(set)
        # Each home is a small disk that outlasts a reboot, and can be filled.
        self.disks = [folder / f"disk-{number}" for number in (1, 2)]
        for disk in self.disks:
            disk.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", disk], check=True)
        homes = (f"mount --bind {disk} /run/host/root" for disk in self.disks)
        self.hosts = [lab.add(f"nc-00{n}", gpus=[RTX_4090] * 2, early=home) for n, home in enumerate(homes, 1)]
        self.relay = Relay([host.port for host in self.hosts], 0.01)
        self.excused, self.bystanders, self.turn = collections.Counter(), {}, threading.Lock()
        self.drivers = [self._controller(lab, folder / prefix, prefix, env) for prefix in ("nc-", "alias-")]
        self.loops = {(0, "run", "j"): None, **{(n, "rebalance", "--every", "0.3"): None for n in (0, 1)}}
        for host in self.hosts:
            self._seat_bystanders(host, [100])

    def _controller(self, lab, folder, prefix, env):
        (folder / "work").mkdir(parents=True)
        driver = Driver(folder / "work", lab.key)
        driver.env = {"HOME": str(folder), "XDG_STATE_HOME": str(folder), "TOKEN": SECRET, **env}
        ports = zip(self.hosts, self.relay.ports, strict=True)
        job = {"command": "sleep 0.2; echo {task} >>/srv/app/done", "shards": self.tasks, "vram": 1000}
        driver.write(
            *(host.entry | {"name": prefix + host.name[3:], "port": port} for host, port in ports),
            secret_stores=["env"],
            encode=pool(
                "--children 1 --say TOKEN --every 1000", per_gpu=TARGET, secrets=["TOKEN"], settle=0, adopt=False
            ),
            jobs={"j": job},
        )
        return driver

    def _seat_bystanders(self, host, pids):
        """After a reboot they take the very pids that the records still name."""
        seat = "echo $((pid - 1)) >/proc/sys/kernel/ns_last_pid; sleep 99999 >/dev/null 2>&1 &"
        host.run(f"for pid in {' '.join(map(str, sorted(pids)))}; do {seat} done")
        until(lambda: len(self._bystanders_on(host)) == len(pids))
        self.bystanders[host] = self._bystanders_on(host)

    def _bystanders_on(self, host):
        return {process.pid for process in host.processes() if process.argv == ["sleep", "99999"]}

    def observe(self):
        for host in self.hosts:
            with self.turn:
                processes = host.processes()
                self.found["bystanders signalled"] |= {
                    (host.name, pid) for pid in self.bystanders[host] - {process.pid for process in processes}
                }
                self.found["secrets seen"] |= {p.argv[0] for p in processes if SECRET in " ".join(p.argv)}
                # A scan takes time, so only what two in a row agree on was there at one moment.
                first = {worker.pid for worker in host.workers()}
                workers = [worker for worker in host.workers() if worker.pid in first]
            for variable, most, count in LIMITS:
                groups = collections.defaultdict(list)
                for worker in (worker for worker in workers if variable in worker.env):
                    groups[worker.env[variable]].append(worker.pid)
                self.found[count] |= {(host.name, *sorted(pids)) for pids in groups.values() if len(pids) > most}

    def _keep_controllers_running(self):
        for (number, *command), process in self.loops.items():
            if process is None or process.poll() not in (None, 0):
                self._read_output(process)
                self.loops[number, *command] = self.drivers[number].start(*command)

    def _read_output(self, process):
        said = process.output() if process else ""
        assert "Traceback" not in said and " failed with " not in said, said[-3000:]
        self.found["secrets seen"] |= {"output"} if SECRET in said else set()

    def kill_a_controller(self, _):
        self.chance.choice(list(self.loops.values())).kill()

    def kill_an_agent(self, host):
        return self._kill_one(host, host.agents())

    def kill_a_worker(self, host):
        return self._kill_one(host, [worker.pid for worker in host.workers()])

    def kill_a_keeper(self, host):
        keepers = host.keepers()
        if not keepers:
            return False
        name = self.chance.choice(sorted(keepers))
        # With its keeper goes the only word of how a task ended, so that one may run again.
        self.excused[name] += 1
        worker = host.worker(name)
        host.kill(keepers[name], *([worker.pid] if worker and self.chance.random() < 0.7 else []))
        return True

    def _kill_one(self, host, pids):
        if pids:
            host.kill(self.chance.choice(pids))
        return bool(pids)

    def cut_the_connections(self, _):
        self.relay.cut()

    def reboot(self, host):
        with self.turn:
            # Nothing reaches it until its bystanders are seated.
            self.relay.silent = True
            host.run("kill -STOP -1")
            keepers = host.keepers()
            self.excused.update(keepers.keys())
            pids = {*sorted(self.bystanders[host])[-40:], *keepers.values(), *(worker.pid for worker in host.workers())}
            host.reboot()
            self._seat_bystanders(host, pids)
            self.relay.silent = False

    def fill_the_disk(self, host):
        host.run("cat /dev/zero >/root/filler; sleep 0.4; rm /root/filler")

    def run(self, faults):
        kinds = [self.kill_a_controller, self.kill_an_agent, self.kill_a_worker, self.kill_a_keeper]
        kinds += [self.cut_the_connections, self.reboot, self.fill_the_disk]
        made, finished = collections.Counter(), threading.Event()

        def watch():
            while not finished.wait(0.05):
                self.observe()

        observer = threading.Thread(target=watch)
        observer.start()
        try:
            self._keep_controllers_running()
            until(lambda: all(host.workers() for host in self.hosts), 60)
            while made.total() < faults:
                time.sleep(self.chance.uniform(0, 0.4))
                (fault,) = self.chance.choices(kinds, [2, 3, 5, 5, 1, 1, 1])
                made[fault.__name__] += fault(self.chance.choice(self.hosts)) is not False
                self._keep_controllers_running()
            self._settle()
        finally:
            finished.set()
            observer.join()
        self._count_at_the_end()
        return made, {name: len(self.found[name]) for name in COUNTS}

    def _settle(self):
        """Once the faults end, the job finishes and the fleet fills by itself."""

        def done():
            self._keep_controllers_running()
            time.sleep(0.5)
            full = all([len(card) for card in host.layout().values()] == [TARGET] * 2 for host in self.hosts)
            return any(self.found.values()) or (full and self.loops[0, "run", "j"].poll() == 0)

        deadline = time.monotonic() + 60 + self.tasks / 5
        while not (settled := done()) and time.monotonic() < deadline:
            continue
        self.found["never settled"] |= set() if settled else {"fleet"}
        for process in self.loops.values():
            process.kill()
            self._read_output(process)
        until(lambda: not any(host.agents() for host in self.hosts))
        self.drivers[0]("stop", "--all", status=None)
        self.observe()

    def _count_at_the_end(self):
        paths = (host.folder / "srv/app/done" for host in self.hosts)
        runs = collections.Counter(int(word) for path in paths if path.exists() for word in path.read_text().split())
        self.found["tasks lost"] |= set(range(self.tasks)) - runs.keys()
        self.found["tasks repeated"] |= {task for task, times in runs.items() if times > 1 + self.excused[f"j.{task}"]}
        for host in self.hosts:
            self.found["orphans"] |= {(host.name, process.pid) for process in host.running()}
            files = (path for path in host.path("/root").rglob("*") if path.is_file())
            self.found["secrets seen"] |= {path for path in files if SECRET.encode() in path.read_bytes()}

    def close(self):
        for closable in (*self.drivers, self.relay):
            closable.close()
        subprocess.run(["umount", "--lazy", *self.disks], check=True)


def without(safeguard, folder):
    """The environment of controllers that run a copy of the package, less one safeguard."""
    package = shutil.copytree(ROOT / "fleetctl", folder / "mutant/fleetctl")
    for patch in SAFEGUARDS[safeguard]:
        (package / patch.file).write_text(source(patch.file, without=safeguard))
    return {"PYTHONPATH": str(folder / "mutant")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without", choices=SAFEGUARDS)
    options = parser.parse_args()
    os.environ.pop("FLEETCTL_INVENTORY", None)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fleetctl-chaos-")))
        lab = stack.enter_context(contextlib.closing(Lab(folder / "lab", build_tools(folder / "tools"))))
        env = without(options.without, folder) if options.without else {}
        chaos = stack.enter_context(contextlib.closing(Chaos(lab, folder, options.seed, options.faults, env)))
        made, counts = chaos.run(options.faults)
    print(f"seed {options.seed}: {dict(made)}\n{counts}")
    return any(counts.values())


if __name__ == "__main__":
    sys.exit(main())
