"""What the agent takes from `os`, `signal`, `select`, `fcntl`, `socket` and `ctypes`, and its `open`, on the model."""

import contextlib
import functools
import os
import posixpath
import signal
from types import MappingProxyType, SimpleNamespace

from tests.sim import kernel, programs
from tests.sim.clock import Time
from tests.sim.kernel import HOME, UID, End, Inode, MemoryFile, OpenFile, Process, Reader, Writer

_FOLDER = SimpleNamespace(st_uid=UID, st_mode=0o040700)
_FIXED = {"/etc/machine-id": b"0123abcd\n", "/proc/self/mounts": b"/dev/root / ext4 rw 0 0\n"}
_normpath = functools.cache(posixpath.normpath)


def _absent(path):
    return FileNotFoundError(2, "No such file or directory", path)


def _end(number):
    kernel.current.check()
    return kernel.current.descriptors[number]


def _process(path):
    who = path.split("/")[2]
    process = kernel.current if who == "self" else kernel.current.machine.processes.get(int(who))
    if process is None:
        raise _absent(path)
    return process


def _content(path):
    machine = kernel.current.machine
    if path in machine.files:
        return machine.files[path]
    if path in _FIXED:
        return _FIXED[path]
    if not path.startswith("/proc/") or path in ("/proc/meminfo", "/proc/stat", "/proc/self/cgroup"):
        raise _absent(path)
    if path.endswith("/boot_id"):
        return f"{machine.name}-{machine.boots}\n".encode()
    process, what = _process(path), path.rpartition("/")[2]
    if path.endswith("/fd/0"):
        return process.descriptors[0].inode if process.alive else b""
    if what == "stat":
        return process.stat()
    if what == "io":
        return b"rchar: 0\nwchar: 0\n"
    words = process.argv if what == "cmdline" else map("=".join, process.env.items())
    return "\0".join(words).encode() if process.alive else b""


class Reading:
    def __init__(self, content):
        self.inode, self.data = (content, content.data) if isinstance(content, Inode) else (None, content)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def read(self, size=None):
        data = self.data[:size]
        self.data = self.data[len(data) :]
        return data

    readall = read

    def seek(self, offset):
        self.data = self.data[offset:]

    def fileno(self):
        return self.inode


class Writing:
    def __init__(self, number):
        self.number = number

    def __enter__(self):
        return self

    def __exit__(self, *_):
        Os.close(self.number)

    def write(self, data):
        Os.write(self.number, data)

    def fileno(self):
        return self.number


class Naming(Reading):
    def write(self, name):
        kernel.current.name = name
        kernel.current.changed()


def open_file(target, mode, buffering=None):
    if mode == "rb":
        kernel.current.machine.observer.read_file(kernel.current, target)
        return Reading(_content(target))
    if target == "/proc/self/comm":
        return Naming(b"")
    return Writing(target if isinstance(target, int) else Os.open(target, os.O_RDWR))


def fork(run):
    """The child shares Python's objects with its parent, which reads none that the child changes."""
    parent = kernel.current
    parent.step()
    child = Process(parent.machine, "fork", parent, run)
    parent.machine.observer.forked(parent, child, run.__name__)
    return child.pid


class Path:
    join, dirname, basename = map(functools.cache, (posixpath.join, posixpath.dirname, posixpath.basename))
    isabs, normpath, realpath = posixpath.isabs, _normpath, _normpath
    commonpath, relpath = posixpath.commonpath, posixpath.relpath

    def expanduser(path):
        return HOME + path[1:] if path.startswith("~") else path

    def isdir(path):
        return path in kernel.current.machine.folders

    def isfile(path):
        return path in kernel.current.machine.files

    def exists(path):
        return Path.isfile(path) or Path.isdir(path)

    lexists = exists


class Os:
    path, environ, devnull = Path, MappingProxyType({"HOME": HOME, "PATH": "/bin"}), os.devnull
    fsencode, fsdecode = os.fsencode, os.fsdecode
    WIFSIGNALED, WTERMSIG, WEXITSTATUS = os.WIFSIGNALED, os.WTERMSIG, os.WEXITSTATUS

    def sysconf(_):
        return 100

    def uname():
        return SimpleNamespace(nodename=kernel.current.machine.name)

    def sched_getaffinity(_):
        return {0, 1}

    def getuid():
        return UID

    def getpid():
        return kernel.current.pid

    def urandom(size):
        return kernel.current.machine.chance.randbytes(size)

    def access(path, _):
        return path == "/bin/bash"

    def get_exec_path():
        return []

    def readlink(path):
        return {"pid": "pid:[4026531836]", "cwd": _process(path).cwd}.get(path.rpartition("/")[2], "pipe:[1]")

    def listdir(path):
        machine = kernel.current.machine
        if path.startswith("/proc"):
            return list(map(str, machine.processes if path == "/proc" else kernel.current.descriptors))
        if path not in machine.folders:
            raise _absent(path)
        return list(machine.folders[path])

    def walk(top, onerror):
        """The folders that are walked here hold only files."""
        yield top, [], Os.listdir(top)

    def stat(path):
        if path.startswith("/proc/"):
            return SimpleNamespace(st_uid=_process(path).uid)
        return _FOLDER if Path.isdir(path) else _content(path)

    lstat = stat

    def fstat(number):
        return number if isinstance(number, Inode) else _end(number).inode

    def makedirs(path, mode=0o777, exist_ok=True):
        machine = kernel.current.machine
        if path not in machine.folders and machine.disk_full:
            raise OSError(28, "No space left on device", path)
        if path not in machine.folders:
            machine.check_writable(path)
            parent, _, name = path.rpartition("/")
            Os.makedirs(parent)
            machine.folders[path] = machine.folders[parent][name] = {}

    def open(path, flags, mode=0o777):
        me, machine = kernel.current, kernel.current.machine
        if path == os.devnull:
            return me.hold(End())
        if path == "/dev/shm":
            return me.hold(MemoryFile(Inode(next(machine.inodes))))
        me.check()
        if path not in machine.files:
            if not flags & os.O_CREAT or Path.dirname(path) not in machine.folders:
                raise _absent(path)
            machine.check_writable(path)
            machine.create(path)
        if flags & (os.O_WRONLY | os.O_RDWR):
            machine.check_writable(path)
        if flags & os.O_TRUNC:
            machine.files[path].data = b""
        return me.hold(OpenFile(machine, machine.files[path], flags & os.O_APPEND))

    def replace(source, target):
        machine = kernel.current.machine
        kernel.current.step()
        inode = _remove(source)
        machine.observer.replaced(kernel.current, target, machine.files.get(target), inode)
        folder, _, name = target.rpartition("/")
        machine.files[target] = machine.folders[folder][name] = inode

    def utime(path, times):
        _content(path).st_mtime = times[1]

    def unlink(path):
        kernel.current.step()
        _remove(path)

    def pipe():
        kernel.current.check()
        reader = Reader()
        return kernel.current.hold(reader), kernel.current.hold(Writer(reader))

    def pipe2(_):
        return Os.pipe()

    def set_blocking(number, blocking):
        _end(number).blocking = blocking

    def read(number, size):
        reader = _end(number)
        while not (reader.data or reader.ended):
            if not reader.blocking:
                raise BlockingIOError
            _await([reader], None)
        data, reader.data = reader.data[:size], reader.data[size:]
        return data

    def pread(number, size, offset):
        return _end(number).inode.data[offset : offset + size]

    def write(number, data):
        kernel.current.step()
        _end(number).write(bytes(data))
        return len(data)

    def pwrite(number, data, offset):
        file = _end(number)
        file.offset = offset
        file.write(data)

    def close(number):
        kernel.current.check()
        if number not in kernel.current.descriptors:
            raise OSError(9, "Bad file descriptor")
        kernel.current.close(number)

    def dup2(number, copy):
        kernel.current.hold(_end(number), copy)

    def setsid():
        kernel.current.session = kernel.current.pid
        kernel.current.changed()

    def chdir(path):
        if path != "/" and not Path.isdir(path):
            raise _absent(path)
        kernel.current.cwd = path

    def execve(program, argv, env):
        me = kernel.current
        me.step()
        for number in [number for number in me.descriptors if number > 2]:
            me.close(number)
        me.caught, me.wakeup, me.forked = set(), None, False
        programs.become(me, programs.parse(" ".join(argv)), env)

    def _exit(status):
        kernel.current.end(status << 8)
        kernel.current.check()

    def waitpid(pid, flags):
        children = kernel.current.children()
        if not children:
            raise ChildProcessError
        for child in children:
            if not child.alive:
                del child.machine.processes[child.pid]
                return child.pid, child.status
        return 0, 0

    def pidfd_open(pid):
        handle = End()
        handle.process = _process(f"/proc/{pid}")
        return kernel.current.hold(handle)

    def kill(pid, number):
        _send(_process(f"/proc/{pid}"), number)

    def killpg(pid, number):
        for process in [process for process in kernel.current.machine.processes.values() if process.session == pid]:
            _send(process, number)


for _name in dir(os):
    if _name.startswith("O_") or _name in ("WNOHANG", "X_OK"):
        setattr(Os, _name, getattr(os, _name))


def _remove(path):
    machine, (folder, _, name) = kernel.current.machine, path.rpartition("/")
    machine.check_writable(path)
    if path not in machine.files:
        raise _absent(path)
    del machine.folders[folder][name]
    return machine.files.pop(path)


def _send(process, number):
    kernel.current.check()
    if process.alive:
        process.machine.observer.signalled(kernel.current, process, number)
        process.signal(number)


def _await(readers, seconds):
    for reader in readers:
        reader.waiting = kernel.current
    kernel.current.wait(seconds)
    for reader in readers:
        reader.waiting = None


class Signal:
    Signals = signal.Signals
    SIG_DFL, SIG_BLOCK, SIG_UNBLOCK, SIG_SETMASK = range(4)
    ITIMER_PROF = 2

    def signal(number, handler):
        (kernel.current.caught.add if handler else kernel.current.caught.discard)(number)

    def set_wakeup_fd(number, warn_on_full_buffer):
        kernel.current.wakeup = _end(number)

    def alarm(seconds):
        kernel.current.check()
        kernel.current.alarm(seconds)

    def setitimer(which, seconds):
        """Computing takes no time here, so a limit on processor time is never reached."""

    def pthread_sigmask(how, numbers):
        me, numbers = kernel.current, set(numbers)
        me.blocked = {Signal.SIG_BLOCK: me.blocked | numbers, Signal.SIG_UNBLOCK: me.blocked - numbers}.get(
            how, numbers
        )
        for number in sorted(me.pending - me.blocked):
            me.pending.remove(number)
            me.signal(number)
        me.check()

    def pidfd_send_signal(handle, number):
        kernel.current.step()
        _send(_end(handle).process, number)


for _signal in signal.Signals:
    setattr(Signal, _signal.name, _signal.value)


class Select:
    def select(numbers, _, __, seconds):
        readers = [_end(number) for number in numbers]
        if seconds != 0 and not any(reader.data or reader.ended for reader in readers):
            _await(readers, seconds and max(seconds, kernel.current.machine.slack_s))
        return [number for number, end in zip(numbers, readers, strict=True) if end.data or end.ended], [], []


class Fcntl:
    LOCK_EX, LOCK_NB = 2, 4

    def flock(number, _):
        kernel.current.step()
        file = _end(number)
        if file.inode.locker not in (None, file):
            raise BlockingIOError
        file.inode.locker = file


class Ctypes:
    c_ulong = int

    def CDLL(_):
        return SimpleNamespace(prctl=lambda *_: setattr(kernel.current, "subreaper", True))


class Socket:
    def socket():
        """Every port is free."""
        return contextlib.nullcontext(SimpleNamespace(bind=lambda _: None))


MODULES = {"os": Os, "signal": Signal, "select": Select, "fcntl": Fcntl, "ctypes": Ctypes, "time": Time}
MODULES["socket"] = Socket
