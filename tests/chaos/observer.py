"""Checks the promises from outside, through /proc and files, with no code of the product's."""

import collections
import contextlib
import threading

from tests.chaos.site import SECRET
from tests.lab import until
from tests.lab.provider import KEY

TARGET = 2
COUNTS = (
    "over target",
    "names twice",
    "orphans",
    "tasks lost",
    "tasks repeated",
    "tasks on edited code",
    "starts before the setup",
    "secrets seen",
    "bystanders signalled",
    "controllers crashed",
    "never settled",
)
LIMITS = (("CUDA_VISIBLE_DEVICES", TARGET, "over target"), ("FLEETCTL_WORKER", 1, "names twice"))


def _has_secret(text):
    return SECRET in text or KEY in text


class Observer:
    def __init__(self, site):
        self.site, self.found = site, collections.defaultdict(set)
        self.excused = collections.Counter()
        """By name, how often a task's keeper was killed. With it goes the only word of how the task ended."""
        self.turn = threading.Lock()
        """Whoever reboots a host holds this meanwhile."""
        self.bystanders = {}
        for host in site.hosts:
            self.seat_bystanders(host, [100])

    def seat_bystanders(self, host, pids):
        """After a reboot they take the very pids that the records still name."""

        def seated():
            return {process.pid for process in host.processes() if process.argv == ["sleep", "99999"]}

        seat = "echo $((pid - 1)) >/proc/sys/kernel/ns_last_pid; sleep 99999 >/dev/null 2>&1 &"
        host.run(f"for pid in {' '.join(map(str, sorted(pids)))}; do {seat} done")
        until(lambda: len(seated()) == len(pids))
        self.bystanders[host] = seated()

    @contextlib.contextmanager
    def watching(self):
        finished, errors = threading.Event(), []

        def watch():
            try:
                while not finished.wait(0.05):
                    self.look()
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
        if errors:
            raise errors[0]

    def look(self):
        for host in self.site.hosts:
            with self.turn:
                processes = host.processes()
                missing = self.bystanders[host] - {process.pid for process in processes}
                self.found["bystanders signalled"] |= {(host.name, pid) for pid in missing}
                self.found["secrets seen"] |= {p.argv[0] for p in processes if _has_secret(" ".join(p.argv))}
                # A scan takes time, so only what two in a row agree on was there at one moment.
                first = {worker.pid for worker in host.workers()}
                workers = [worker for worker in host.workers() if worker.pid in first]
            if workers and not (self.site.disks[host] / "pool/built").exists():
                self.found["starts before the setup"].add(host.name)
            for variable, most, count in LIMITS:
                groups = collections.defaultdict(list)
                for worker in (worker for worker in workers if variable in worker.env):
                    groups[worker.env[variable]].append(worker.pid)
                self.found[count] |= {(host.name, *sorted(pids)) for pids in groups.values() if len(pids) > most}

    def read_output(self, said):
        """What a controller printed before it ended."""
        if "Traceback" in said or " failed with " in said:
            self.found["controllers crashed"].add(said[-3000:])
        if _has_secret(said):
            self.found["secrets seen"].add("output")

    def pool_is_full(self):
        return all([len(gpu) for gpu in host.layout().values()] == [TARGET] * 2 for host in self.site.hosts)

    def count_at_the_end(self, controllers_disks):
        self.look()
        for count, tasks in self.site.sweep.audit(self.excused).items():
            self.found[count] |= tasks
        for host in self.site.hosts:
            left = [*host.running(), *(process for process in host.processes() if "task.sh" in process.argv)]
            self.found["orphans"] |= {(host.name, process.pid) for process in left}
        for disk in (*self.site.disks.values(), *controllers_disks):
            files = (path for path in disk.rglob("*") if path.is_file())
            self.found["secrets seen"] |= {path for path in files if _has_secret(path.read_text("latin-1"))}
        return {name: len(self.found[name]) for name in COUNTS}
