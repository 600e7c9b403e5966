"""The options of `ssh`, and leaving no child process behind when a command ends."""

import shlex
import socket
import subprocess
import sys

from tests.lab import reserve_port, until

SLOW_REAPING = """
import atexit, os, time
from fleetctl.cli import main
def waitpid(pid, flags, real=os.waitpid):
    if not flags:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        time.sleep(0.3)
    return real(pid, flags)
def execvpe(*arguments, real=os.execvpe):
    time.sleep(0.6)
    real(*arguments)
os.waitpid, os.execvpe = waitpid, execvpe
atexit.register(time.sleep, 0.6)
main()
"""
"""fleetctl as on a loaded machine, where the thread that reaps a child gets its turn late, and the exit is slow."""


def test_options_after_the_host_go_to_ssh(lab, ctl):
    host = lab.add()
    ctl.write(host, {"name": "here", "address": "local"})
    for words, ending in [
        ("-L 1:localhost:2", "-L 1:localhost:2 -- 127.0.0.1"),
        ("-NL1:localhost:2 -o Compression=yes", "-N -L 1:localhost:2 -o Compression=yes -- 127.0.0.1"),
        ("-t ls -L", "-t -- 127.0.0.1 ls -L"),
        ("-- -L x", "-- 127.0.0.1 -L x"),
    ]:
        assert ctl("ssh", "nc-048", "--dry-run", *shlex.split(words)).stdout.endswith(f" {ending}\n")
    assert "-L requires argument" in ctl("ssh", "nc-048", "-L", status=2).stderr
    assert "leave out -L" in ctl("ssh", "here", "-L", "1:localhost:2", status=2).stderr

    with reserve_port() as held:
        port = held.getsockname()[1]
        ctl.start("ssh", "nc-048", "-N", "-L", f"127.0.0.1:{port}:127.0.0.1:{host.port}")

        def greeting():
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0 and client.recv(7)

        assert until(greeting) == b"SSH-2.0"


def test_a_child_that_is_reaped_late_causes_no_warning(lab, ctl):
    host = lab.add(with_fleetctl=True)
    command = host.fleetctl("run", "--", "sh", "-c", "read children </proc/$$/task/$$/children; echo left=$children")
    module = command.index("fleetctl")
    command[module - 1 : module + 1] = ["-c", SLOW_REAPING]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "left=\n", "")

    ctl.program, ctl.via = (sys.executable, "-c", SLOW_REAPING), "openssh"
    ctl.write(host)
    assert ctl("ps").stderr == ""
