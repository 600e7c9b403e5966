"""Read and signal processes through /proc.

A process's identity is its pid and its start time. The identity is checked just before every signal, so that a reused
pid is never signalled.
"""

from __future__ import annotations

import os
import signal
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

LAUNCH_MARK, POOL_MARK = "FLEETCTL_LAUNCH", "FLEETCTL_POOL"
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PF_EXITING, _PF_FORKNOEXEC = 0x4, 0x40
_FIRST_PID_NAMESPACE = "pid:[4026531836]"


def read(path: str) -> bytes:
    """Return a file's content, or nothing if it cannot be read, since a process can exit at any moment."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def readlink(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


class Process:
    __slots__ = ("dead", "dying", "forked", "handles_sigterm", "name", "parent", "pid", "session", "ticks")

    def __init__(self, pid: int, stat: bytes) -> None:
        # The name may hold spaces and brackets of its own.
        head, _, tail = stat.rpartition(b")")
        fields = tail.split()
        self.pid = pid
        self.name = head.partition(b"(")[2]
        self.parent, self.session, self.ticks = int(fields[1]), int(fields[3]), int(fields[19])
        # A process whose first thread has ended reads as a zombie while its other threads run.
        self.dead = fields[0] in b"ZX" and int(fields[17]) <= 1
        self.forked = bool(int(fields[6]) & _PF_FORKNOEXEC)
        self.dying = bool(int(fields[6]) & _PF_EXITING or int(fields[28]) & 1 << signal.SIGKILL - 1)
        # It has a handler, or it blocks the signal in order to wait for it.
        self.handles_sigterm = bool((int(fields[29]) | int(fields[31])) & 1 << signal.SIGTERM - 1)

    @property
    def identity(self) -> list[int]:
        return [self.pid, self.ticks]

    @property
    def age_s(self) -> float:
        return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - self.ticks / _TICKS_PER_S)

    def is_mine(self) -> bool:
        try:
            return os.stat(f"/proc/{self.pid}").st_uid == os.getuid()
        except OSError:
            return False

    def argv(self) -> list[str]:
        return os.fsdecode(read(f"/proc/{self.pid}/cmdline")).rstrip("\0").split("\0")

    def environ(self) -> dict[str, str]:
        return environ_of(self.pid)


def environ_of(pid: int) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in os.fsdecode(read(f"/proc/{pid}/environ")).split("\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def find(pid: int) -> Process | None:
    stat = read(f"/proc/{pid}/stat")
    process = Process(pid, stat) if stat else None
    return process if process and not process.dead else None


def alive(identity: list[int] | None) -> Process | None:
    process = find(identity[0]) if identity else None
    return process if process and process.identity == identity else None


def send(identity: list[int], number: int) -> None:
    try:
        # With a pidfd, the signal cannot reach another process that reuses the pid after the check.
        handle = os.pidfd_open(identity[0])
    except (AttributeError, OSError):
        handle = None
    try:
        if alive(identity):
            os.kill(identity[0], number) if handle is None else signal.pidfd_send_signal(handle, number)
    except OSError:
        pass
    finally:
        if handle is not None:
            os.close(handle)


class ProcessTable:
    """The live processes at one moment."""

    def __init__(self) -> None:
        found = (find(int(name)) for name in os.listdir("/proc") if name.isdigit())
        self.processes = {process.pid: process for process in found if process}
        self._children: dict[int, list[Process]] = {}
        self._by_launch: dict[str, list[list[int]]] | None = None
        for process in self.processes.values():
            self._children.setdefault(process.parent, []).append(process)

    def tree(self, roots: Iterable[list[int] | None]) -> dict[int, Process]:
        """Return those of the roots that are still alive, and all of their descendants."""
        tops = ((self.processes.get(root[0]), root) for root in roots if root)
        queue = [process for process, root in tops if process and process.identity == root]
        members: dict[int, Process] = {}
        while queue:
            process = queue.pop()
            if process.pid not in members:
                members[process.pid] = process
                queue += self._children.get(process.pid, ())
        return members

    def of_launch(self, launch: str) -> list[list[int]]:
        """Find this user's processes that have the launch id in their environment. This works without a keeper."""
        if self._by_launch is None:
            self._by_launch = {}
            for process in self.processes.values():
                mark = process.is_mine() and process.environ().get(LAUNCH_MARK)
                if mark:
                    self._by_launch.setdefault(mark, []).append(process.identity)
        return self._by_launch.get(launch, [])

    def lineage(self, pid: int) -> list[int]:
        """Return the pids of a process and its ancestors."""
        pids: list[int] = []
        while pid in self.processes and pid not in pids:
            pids.append(pid)
            pid = self.processes[pid].parent
        return pids


def is_agent(argv: list[str]) -> bool:
    """Whether this is the command line of an agent, or of a shell that has started one."""
    return any("r=sys.stdin.buffer;exec(r.read(int(r.readline())))" in word for word in argv)


def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id").decode().strip()


def start_mark() -> str:
    """It changes when the machine or the container is started again. A container keeps its machine's boot id."""
    first = find(1)
    return f"{boot_id()} {first.ticks if first else 0}"


def uptime_s() -> float:
    """A monotonic clock that all processes share, and that goes on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def pid_namespace(pid: int | str = "self") -> str | None:
    return readlink(f"/proc/{pid}/ns/pid")


def in_container() -> bool:
    return pid_namespace() != _FIRST_PID_NAMESPACE or any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))


def fork(run: Callable[[], object]) -> int:
    """Call a function in a child process that exits when it returns. Return the child's pid."""
    child = os.fork()
    if not child:
        try:
            run()
        finally:
            os._exit(0)
    return child


def reap_children() -> None:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        pass


def detach(title: str, keep: Iterable[int]) -> None:
    """Detach a forked process from the connection's session, pipes and locks, and show it as `title` in `ps`."""
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(null, stream)
    for descriptor in {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2, *keep}:
        try:
            os.close(descriptor)
        except OSError:
            pass
    try:
        with open("/proc/self/comm", "w") as comm:
            comm.write(title.split()[0])
        start, end = map(int, read("/proc/self/stat").rpartition(b")")[2].split()[45:47])
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            memory.seek(start)
            memory.write(title.encode()[: end - start - 1].ljust(end - start, b"\0"))
    except (OSError, ValueError):
        pass
