"""Runs `fleetctl` commands as forks of a process that has imported it, because imports are most of a command's cost.

A command has its own process, session, arguments, environment, folder, pipes and exit. Only what Python decides as it
starts is shared, so a command that sets any of that is left to the real executable.
"""

import contextlib
import io
import itertools
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

_READ_AT_START = re.compile(r"(PYTHON[A-Z]|LC_|LD_|OPENSSL_).*|LANG|TZ")


def _start_settings(env):
    return {name: value for name, value in env.items() if _READ_AT_START.fullmatch(name)}


def _communicate(stdin, data, sources, timeout_s):
    """Writes the data, and returns the text that each source held once all have ended."""
    deadline, received = time.monotonic() + timeout_s, dict.fromkeys(sources, b"")
    waiting = {file.fileno(): file for file in (stdin, *sources)}
    poll = select.poll()
    for descriptor, file in waiting.items():
        poll.register(descriptor, select.POLLOUT if file is stdin else select.POLLIN)
    while waiting:
        if (left_s := deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"the command has not ended after {timeout_s} s: {list(received.values())}")
        for descriptor, _ in poll.poll(left_s * 1000):
            file = waiting[descriptor]
            if file is stdin:
                try:
                    more = data = data[os.write(descriptor, data[: select.PIPE_BUF]) :]
                except BrokenPipeError:
                    more = b""
            else:
                received[file] += (more := os.read(descriptor, 1 << 20))
            if not more:
                poll.unregister(descriptor)
                waiting.pop(descriptor).close()
    return [io.TextIOWrapper(io.BytesIO(held)).read() for held in received.values()]


class _Server:
    def __init__(self, env):
        self.control, theirs = socket.socketpair()
        with theirs:
            # Python shapes sys.stdin and the others to what it finds at its start, and a command's are pipes.
            self.process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("server.py"), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env=env,
            )

    def close(self):
        self.control.close()
        said = b"".join(self.process.communicate())
        assert (self.process.returncode, said) == (0, b""), said.decode()


class Forker:
    def __init__(self):
        self._settings = _start_settings(os.environ)
        self._servers = {}
        self._lock = threading.Lock()
        # Two servers take turns. Each has its own hash seed, so what depends on the order of a set still varies.
        self._turns = itertools.cycle(range(2))

    def suits(self, env):
        return _start_settings(env) == self._settings

    def _send(self, descriptors):
        # A command must see the mounts and the network of the thread that asks for it.
        namespaces = [os.readlink(f"/proc/thread-self/ns/{kind}") for kind in ("mnt", "net")]
        with self._lock:
            key = (next(self._turns), *namespaces)
            if key not in self._servers:
                self._servers[key] = _Server({**self._settings, "HOME": "/nonexistent", "PATH": os.defpath})
            socket.send_fds(self._servers[key].control, [b"x"], descriptors)

    def run(self, command, input, cwd, env, timeout):
        """Like `subprocess.run` with `capture_output` and `text`."""
        request = {"argv": command, "cwd": cwd, "env": env}
        line, theirs = socket.socketpair()
        (their_in, our_in), (our_out, their_out), (our_err, their_err) = (os.pipe() for _ in range(3))
        handed = [theirs.detach(), their_in, their_out, their_err]
        with line, io.FileIO(our_in, "w") as stdin, io.FileIO(our_out) as out, io.FileIO(our_err) as err:
            try:
                self._send(handed)
            finally:
                for descriptor in handed:
                    os.close(descriptor)
            line.sendall(json.dumps(request, default=os.fspath).encode() + b"\n")
            # Without a buffer, this leaves the exit status that follows to be read below.
            with line.makefile("rb", buffering=0) as replies:
                pid = int(replies.readline())
            try:
                status, stdout, stderr = _communicate(stdin, (input or "").encode(), [line, out, err], timeout)
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                raise
        return subprocess.CompletedProcess(command, int(status), stdout, stderr)

    def close(self):
        with contextlib.ExitStack() as stack:
            for server in self._servers.values():
                stack.callback(server.close)
