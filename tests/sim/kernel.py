"""A small Linux: processes, signals, pipes, files and locks. A process is a greenlet that the event loop resumes.

It is unkind where Linux may be. Pids are reused as soon as they can be, timers fire late, and a process may stall, or
meet a fault, at any call that changes something.
"""

import itertools
import traceback
from signal import SIGALRM, SIGCHLD, SIGCONT, SIGKILL, SIGURG

from greenlet import GreenletExit, getcurrent, greenlet

from tests.sim.clock import Time

UID, HOME = 1000, "/home/me"
current = None
"""The process that is running."""


class End:
    """What a descriptor refers to. Forks share it, and it is released when the last of them closes it."""

    holders = 0
    blocking = True

    def write(self, data):
        pass

    def release(self):
        pass


class Reader(End):
    def __init__(self):
        self.data, self.ended, self.broken, self.waiting = b"", False, False, None

    def feed(self, data):
        """No data is the end of it."""
        self.data += data
        self.ended |= not data
        if self.waiting:
            self.waiting.wake()

    def release(self):
        self.broken = True


class Writer(End):
    def __init__(self, reader):
        self.reader = reader

    def write(self, data):
        if self.reader.broken:
            raise BrokenPipeError(32, "Broken pipe")
        self.reader.feed(data)

    def release(self):
        self.reader.feed(b"")


class Inode:
    st_uid, st_mode, st_nlink = UID, 0o100600, 1

    def __init__(self, number, data=b""):
        self.st_ino, self.data, self.st_mtime, self.locker = number, data, Time.time(), None
        self.st_ctime = self.st_mtime

    def overwrite(self, data):
        self.data, self.st_mtime, self.st_ctime = data, Time.time(), Time.time()

    @property
    def st_size(self):
        return len(self.data)

    @property
    def st_mtime_ns(self):
        return int(self.st_mtime * 1e9)

    st_ctime_ns = st_mtime_ns


class OpenFile(End):
    def __init__(self, machine, inode, append):
        self.machine, self.inode, self.append, self.offset = machine, inode, append, 0

    def write(self, data):
        self.machine.check_writable()
        old = self.inode.data
        start = len(old) if self.append else self.offset
        if self.machine.disk_full and (not old or start + len(data) > 4096):
            raise OSError(28, "No space left on device")
        self.offset = start + len(data)
        self.inode.data, self.inode.st_mtime = old[:start] + data + old[self.offset :], Time.time()
        self.inode.st_ctime = Time.time()
        self.machine.observer.wrote(current, self.inode.data)

    def release(self):
        if self.inode.locker is self:
            self.inode.locker = None


class MemoryFile(End):
    """A file that needs no disk."""

    def __init__(self, inode):
        self.inode = inode

    def write(self, data):
        self.inode.data += data


class Process:
    def __init__(self, machine, role, parent=None, body=None, uid=UID):
        """Without a body it only exists. `role`, `order` and `asked` are for the observer alone."""
        self.machine, self.role, self.parent, self.uid = machine, role, parent, uid
        self.ticks = int(machine.loop.now * 100)
        self.pid = machine.free_pid(self.ticks)
        self.name, self.argv, self.env, self.session = role, [role], {}, self.pid
        self.order = self.asked = self.reading = self.run = None
        self.cwd = parent.cwd if parent else HOME
        self.descriptors, self.caught, self.blocked, self.pending = {}, set(), set(), set()
        self.alive, self.status, self.subreaper, self.forked = True, None, False, bool(parent)
        self.wakeup = self._alarm = self._timer = self._stat = None
        if parent:
            self.name, self.argv, self.env, self.session = parent.name, parent.argv, parent.env, parent.session
            self.order, self.asked, self.reading, self.run = parent.order, parent.asked, parent.reading, parent.run
            self.caught, self.blocked, self.wakeup = set(parent.caught), set(parent.blocked), parent.wakeup
            for number, end in parent.descriptors.items():
                self.hold(end, number)
        machine.processes[self.pid] = self
        self._thread = body and greenlet(lambda: self._live(body), machine.hub)
        self._asleep = bool(body)
        self.wake()

    def __repr__(self):
        return f"{self.role} {self.pid} on {self.machine.name} ({' '.join(self.argv)})"

    def _live(self, body):
        try:
            body()
        except BrokenPipeError:
            pass  # Whoever wanted its answer is gone.
        except Exception:
            self.machine.observer.crashed(self, traceback.format_exc())
        self.end(0)

    def wake(self):
        if self._asleep:
            self._asleep = False
            self.machine.loop.call_soon(self._resume)

    def _resume(self):
        global current
        if self._timer:
            self._timer.cancel()
        self._asleep, self._timer, current = False, None, self
        if self.alive:
            self._thread.switch()
        elif self._thread:
            self._thread.throw()
        current = None

    def wait(self, seconds=None):
        """Until it is woken, or the time is up."""
        self.check()
        if seconds is not None:
            self._timer = self.machine.loop.call_later(seconds, self._time_is_up)
        self._asleep = True
        self.machine.hub.switch()

    def _time_is_up(self):
        if self._asleep:
            self._resume()

    def sleep(self, seconds):
        until = self.machine.loop.now + seconds
        while (left := until - self.machine.loop.now) > 1e-6:
            self.wait(left)

    def check(self):
        """Python runs `finally` blocks where a killed process would not, so those must be able to do nothing."""
        if not self.alive:
            raise GreenletExit

    def step(self):
        """Before a call that changes something."""
        self.check()
        machine = self.machine
        if machine.trap and self.role in ("agent", "keeper", "runner"):
            machine.trap(self)
            self.check()
        if machine.chance.random() < machine.stalls:
            self.sleep(machine.chance.choice((0.001, 0.03, 0.3)))

    def hold(self, end, number=None):
        if number is None:
            number = 3
            while number in self.descriptors:
                number += 1
        end.holders += 1
        if number in self.descriptors:
            self.close(number)
        self.descriptors[number] = end
        return number

    def close(self, number):
        end = self.descriptors.pop(number)
        end.holders -= 1
        if not end.holders:
            end.release()

    def alarm(self, seconds):
        if self._alarm:
            self._alarm.cancel()
        self._alarm = seconds and self.machine.loop.call_later(seconds, self.signal, SIGALRM)

    def signal(self, number):
        if not self.alive:
            return
        if number in self.blocked:
            self.pending.add(number)
        elif number not in self.caught:
            if number not in (SIGCHLD, SIGCONT, SIGURG):
                self.end(number)
        elif self.wakeup:
            self.wakeup.write(bytes([number]))
        else:
            self.pending.add(number)
            self.wake()

    def end(self, status):
        """`status` is as `wait` gives it."""
        if not self.alive:
            return
        self.alive, self.status, self._stat = False, status, None
        self.alarm(0)
        for number in list(self.descriptors):
            self.close(number)
        heir = self.parent
        while heir and not heir.subreaper:
            heir = heir.parent
        for child in self.children():
            child.parent, child._stat = heir, None
            if not child.alive:
                child._notify()
        self._notify()
        self.machine.observer.ended(self)
        self.wake()

    def _notify(self):
        if self.parent:
            self.parent.signal(SIGCHLD)
        else:
            self.machine.processes.pop(self.pid, None)

    def children(self):
        return [process for process in self.machine.processes.values() if process.parent is self]

    def changed(self):
        self._stat = None

    def stat(self):
        if self._stat is None:
            fields = [0] * 50
            fields[:4] = "S" if self.alive else "Z", self.parent.pid if self.parent else 1, 0, self.session
            fields[6], fields[17], fields[19] = 0x40 * self.forked, 1, self.ticks
            self._stat = f"{self.pid} ({self.name}) {' '.join(map(str, fields))}".encode()
        return self._stat


class Machine:
    def __init__(self, name, loop, chance, observer):
        self.name, self.loop, self.chance, self.observer = name, loop, chance, observer
        self.hub = getcurrent()
        self.processes, self.files, self.folders = {}, {}, {"": {}, HOME: {}}
        self.boots, self.up, self.disk_full, self.read_only = 0, True, False, False
        self.stalls, self.slack_s = chance.choice((0, 0.003, 0.03)), chance.choice((0.03, 0.2, 0.4, 0.4))
        self.trap = None
        """Called with an agent, a keeper or a runner, before each of its calls that change something."""
        self.inodes = itertools.count(1)
        self._last_born = {}

    def free_pid(self, ticks):
        pid, sessions = 2, {process.session for process in self.processes.values()}
        while pid in self.processes or pid in sessions or self._last_born.get(pid) == ticks:
            pid += 1
        self._last_born[pid] = ticks
        return pid

    def check_writable(self, path=None):
        if self.read_only:
            raise OSError(30, "Read-only file system", path)

    def create(self, path, data=b""):
        folder, _, name = path.rpartition("/")
        self.files[path] = self.folders[folder][name] = Inode(next(self.inodes), data)

    def living(self, *roles):
        return [process for process in self.processes.values() if process.alive and process.role in roles]

    def halt(self):
        self.up = False
        for process in list(self.processes.values()):
            process.end(SIGKILL)
        self.processes.clear()
