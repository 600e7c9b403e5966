"""The faults. Some strike once. Others last for a while, and further faults fall within them."""

import contextlib
import sqlite3
import time

WEIGHTS = {
    "kill_a_controller": 3,
    "kill_an_agent": 3,
    "kill_a_worker": 4,
    "kill_a_keeper": 4,
    "cut_the_connections": 1,
    "reboot": 1,
    "fill_a_hosts_disk": 1,
    "make_a_hosts_disk_read_only": 1.5,
    "list_nothing": 1,
    "list_one_host": 1,
    "list_stale_rows": 1,
    "list_slowly": 1,
    "fill_a_controllers_disk": 1,
    "lock_the_job_store": 1,
    "lock_a_journal": 1,
    "edit_the_jobs_files": 1.5,
}
LASTS_S = (0.5, 2.5)


@contextlib.contextmanager
def full(disk):
    with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 20))
    try:
        yield
    finally:
        (disk / "filler").unlink()


@contextlib.contextmanager
def read_only(host):
    """Linux will not remount a disk that has files open for writing, so a read-only view of it is laid on top."""
    host.run("mkdir -p /run/view && mount -o bind,ro /root /run/view && mount --move /run/view /root")
    try:
        yield
    finally:
        host.run("mount -o remount,bind,rw /root")


@contextlib.contextmanager
def locked(driver, name, wait_s=0.5):
    path = driver.disk / "fleetctl" / name
    with contextlib.closing(sqlite3.connect(f"file:{path}?mode=rw", wait_s, isolation_level=None, uri=True)) as opened:
        opened.execute("BEGIN EXCLUSIVE")
        yield


@contextlib.contextmanager
def listing(site, rows, delay_s=0.0):
    site.provider.serve_vast(rows)
    answer = site.provider.answer
    site.provider.answer = lambda request: time.sleep(delay_s) or answer(request)
    try:
        yield
    finally:
        site.list_truthfully()


class Faults:
    """Each fault takes a host, which it may ignore, and returns False if it found nothing to strike."""

    def __init__(self, site, controllers, observer, chance):
        self.site, self.controllers, self.observer, self.chance = site, controllers, observer, chance
        self._lasting, self._edits = {}, 0
        self.log = []

    def strike(self):
        """Returns the name of the fault, or None if it came to nothing."""
        (name,) = self.chance.choices(list(WEIGHTS), list(WEIGHTS.values()))
        host, began = self.chance.choice(self.site.hosts), time.time()
        if getattr(self, name)(host) is False:
            return None
        self.log.append((began, f"{name} {host.name}"))
        return name

    def _begin(self, subject, fault):
        if subject in self._lasting:
            return False
        stack, name = contextlib.ExitStack(), fault.gen.__name__
        stack.enter_context(fault)
        self._lasting[subject] = time.monotonic() + self.chance.uniform(*LASTS_S), stack, name
        return True

    def end_lasting(self, everything=False):
        for subject, (due, stack, name) in list(self._lasting.items()):
            if everything or time.monotonic() >= due:
                del self._lasting[subject]
                stack.close()
                self.log.append((time.time(), f"the end of {name}"))

    def kill_a_controller(self, _):
        process = self.chance.choice(list(self.controllers.processes.values()))
        running = process.poll() is None
        process.kill()
        return running

    def kill_an_agent(self, host):
        return self._kill_one(host, host.agents())

    def kill_a_worker(self, host):
        return self._kill_one(host, [worker.pid for worker in host.workers()])

    def kill_a_keeper(self, host):
        keepers = host.keepers()
        if not keepers:
            return False
        name = self.chance.choice(sorted(keepers))
        self.observer.excused[name] += 1
        self.log.append((time.time(), f"{name} loses its keeper"))
        worker = host.worker(name)
        host.kill(keepers[name], *([worker.pid] if worker and self.chance.random() < 0.7 else []))
        return True

    def _kill_one(self, host, pids):
        if pids:
            host.kill(self.chance.choice(pids))
        return bool(pids)

    def cut_the_connections(self, _):
        self.site.relay.cut()

    def reboot(self, host):
        with self.observer.turn:
            # Nothing reaches it until its bystanders are seated.
            self.site.relay.silent = True
            host.run("kill -STOP -1")
            keepers = host.keepers()
            self.observer.excused.update(keepers.keys())
            self.log += [(time.time(), f"{name} loses its keeper") for name in keepers]
            bystanders = sorted(self.observer.bystanders[host])[-40:]
            pids = {*bystanders, *keepers.values(), *(worker.pid for worker in host.workers())}
            host.reboot()
            self.observer.seat_bystanders(host, pids)
            self.site.relay.silent = False

    def fill_a_hosts_disk(self, host):
        return self._begin(host, full(self.site.disks[host]))

    def make_a_hosts_disk_read_only(self, host):
        return self._begin(host, read_only(host))

    def list_nothing(self, _):
        return self._begin("listing", listing(self.site, []))

    def list_one_host(self, host):
        return self._begin("listing", listing(self.site, [self.site.row(host)]))

    def list_stale_rows(self, host):
        """As the provider saw them earlier: all still loading, or one with a port that it no longer has."""
        site = self.site
        loading = [site.row(each, actual_status="loading") for each in site.hosts]
        moved = [site.row(each, site.dead_port if each is host else None) for each in site.hosts]
        return self._begin("listing", listing(site, self.chance.choice([loading, moved])))

    def list_slowly(self, _):
        rows = [self.site.row(host) for host in self.site.hosts]
        return self._begin("listing", listing(self.site, rows, delay_s=self.chance.uniform(1, 3)))

    def fill_a_controllers_disk(self, _):
        (driver,) = self.chance.choices(self.controllers.drivers, [3, 1])
        return self._begin(driver, full(driver.disk))

    def lock_the_job_store(self, _):
        return self._lock(self.controllers.drivers[0], "jobs.sqlite")

    def lock_a_journal(self, _):
        return self._lock(self.chance.choice(self.controllers.drivers), "journal.sqlite")

    def _lock(self, driver, name):
        try:
            return self._begin((driver, name), locked(driver, name))
        except sqlite3.OperationalError:
            return False

    def edit_the_jobs_files(self, _):
        """The script is rewritten, or else deleted until the next edit."""
        folder = self.controllers.drivers[0].folder
        self._edits += 1
        if (folder / "task.sh").exists() and self.chance.random() < 0.25:
            (folder / "task.sh").unlink()
        else:
            self.site.sweep.write_script(folder, f"edit-{self._edits}")
