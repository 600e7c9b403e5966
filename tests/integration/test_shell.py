"""`shell`, in a real terminal."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import termios
import urllib.request

import pytest

from fleetctl import files
from tests.driver import FLEETCTL, pool, steps
from tests.lab import A100, RTX_4090, reserve_port, until


class Terminal:
    def __init__(self, *command):
        self.ours, theirs = os.openpty()
        termios.tcsetwinsize(self.ours, (24, 80))
        self.screen = ""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        os.close(theirs)

    def shows(self, text):
        """Wait for the text, and forget what came before its end."""
        while text not in self.screen:
            assert select.select([self.ours], [], [], 60)[0], f"no {text!r} in {self.screen!r}"
            try:
                self.screen += os.read(self.ours, 4096).decode(errors="replace")
            except OSError:
                pytest.fail(f"it ended with no {text!r} in {self.screen!r}")
        assert "Traceback" not in self.screen
        self.screen = self.screen.partition(text)[2]

    def type(self, keys):
        os.write(self.ours, keys.encode())

    def has_gpus(self, indices):
        self.shows(f"holds GPU {indices} of")
        self.type("echo cards=$CUDA_VISIBLE_DEVICES.\n")
        self.shows(f"cards={indices}.")

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)


@pytest.fixture
def terminal():
    with contextlib.ExitStack() as stack:
        yield lambda *command: stack.enter_context(contextlib.closing(Terminal(*command)))


def holders(ctl):
    return {(host["name"], *task["gpus"]): task["name"] for host in ctl.json("ps")["hosts"] for task in host["tasks"]}


def notices():
    return list(files.state_folder().glob("locks/notices-*/*"))


def serves_a_page(shell, local, remote):
    shell.type(f"cd /tmp; echo hello >page; python3 -m http.server -b 127.0.0.1 {remote}\n")
    shell.shows("Serving HTTP")
    with urllib.request.urlopen(f"http://127.0.0.1:{local}/page", timeout=30) as page:
        assert page.read() == b"hello\n"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", local))
    shell.type("\x03")
    shell.shows("Keyboard interrupt")


@pytest.fixture
def ports():
    with reserve_port() as local, reserve_port() as remote:
        yield local.getsockname()[1], remote.getsockname()[1]


def test_a_shell_holds_its_gpu_and_hands_over_in_order(lab, ctl, terminal, ports):
    host = lab.add(gpus=(RTX_4090, A100))
    job = {"command": "touch ~/ran", "gpu": "A100", "vram": "1GB"}
    sharing = {"command": "true", "gpu": "A100", "when_busy": "share", "per_gpu": 2}
    ctl.write(host, jobs={"j": job, "shell": sharing}, encode=pool(per_gpu=1))
    assert "would open a shell on GPU 1 of nc-048" in ctl("shell", "--gpu", "A100", "--dry-run").stdout
    first = terminal(FLEETCTL, "shell", "--gpu", "A100", "--forward", "{}:{}".format(*ports))
    first.has_gpus("1")
    name = f"shell-{first.process.pid}"
    assert holders(ctl) == {("nc-048", 1): name} and name in ctl("gpus").stdout
    termios.tcsetwinsize(first.ours, (31, 113))
    first.type("until [ $(stty size | tr -d ' ') = 31113 ]; do sleep 0.05; done; stty size\n")
    first.shows("31 113")
    assert "is in use" in ctl("shell", "--forward", ports[0], status=1).stderr

    # However long it has been idle, a task that needs only a little memory gets none.
    (record,) = host.state("tasks/shell@*")
    record.write_text(record.read_text().replace('"since": 1', '"since": '))
    for other in ("j", "shell"):
        assert "would start" not in ctl("run", other, "--dry-run").stdout
    report = ctl.json("rebalance")
    assert host.layout() == {"0": ["nc-048a"]} and f"taken by {name}" in steps(report, "hold")[0]["reason"]

    waiting = []
    for more in ((), (), ("--priority", "1")):
        waiting.append(terminal(FLEETCTL, "shell", "--gpu", "A100", *more))
        waiting[-1].shows(f"nc-048: GPU 1: it is taken by {name}" if len(waiting) == 1 else "Waiting for GPUs")
    second, interrupted, urgent = waiting
    interrupted.type("\x03")
    assert interrupted.process.wait(30) == 130 and len(notices()) == 3
    first.type("exit 7\n")
    assert first.process.wait(30) == 7
    urgent.has_gpus("1")
    assert holders(ctl) == {("nc-048", 1): f"shell-{urgent.process.pid}"}
    urgent.type("exit\n")
    second.has_gpus("1")
    second.type("exit\n")
    assert second.process.wait(30) == 0
    until(lambda: not host.state("tasks/*"))
    assert not notices()


@pytest.mark.parametrize("via", ["asyncssh", "openssh"])
def test_it_counts_against_max_gpus_and_ends_with_its_client_or_connection(lab, ctl, terminal, relay, ports, via):
    ctl.via = via
    one, two = lab.add_many(["nc-001", "nc-002"])
    link = relay(two)
    ctl.write(one, two.entry | {"port": link.ports[0]}, queue={"max_gpus": 1, "defaults": {"hosts": ["nc-002"]}})
    # The terminal outlives the client, so ssh is left running when that is killed.
    killed = terminal("sh", "-c", '"$0" shell nc-001 --vram 1GB; exec sleep infinity', FLEETCTL)
    killed.has_gpus("0")
    killed.type("sleep 1234\n")
    until(lambda: ["sleep", "1234"] in [process.argv for process in one.processes()])
    cut = terminal(FLEETCTL, "shell", "--forward", "{}:{}".format(*ports))
    cut.shows("nc-002: GPU 0: ")
    cut.shows("max_gpus")
    os.kill(int(holders(ctl)["nc-001", 0].removeprefix("shell-")), signal.SIGKILL)
    until(lambda: not any("FLEETCTL_LAUNCH" in process.env for process in one.processes()))
    until(lambda: not one.state("tasks/*"))
    cut.has_gpus("0")
    assert list(holders(ctl)) == [("nc-002", 0)]
    serves_a_page(cut, *ports)
    link.cut()
    assert cut.process.wait(30) == 255
    until(lambda: not two.state("tasks/*"))


def test_what_could_never_work_is_refused_at_once(lab, ctl):
    host = lab.add()
    ctl.write(host, queue={"max_gpus": 2})
    for words, status, message in (
        ("--gpu-count 3", 2, "`queue.max_gpus` is 2"),
        ("--gpu-count 2", 1, "no host can give the shell its GPUs: nc-048"),
        ("--gpu H100", 1, "4090"),
        ("nc-049", 2, "did you mean nc-048"),
        ("--vram much", 2, "takes a size"),
        ("--priority 99999999999", 2, "--priority"),
        ("--forward 0.0.0.0:80:80", 2, "is not a port"),
        ("--forward 8001:1 --forward 8001:2", 2, "twice"),
    ):
        assert message in ctl("shell", *words.split(), status=status).stderr
    assert ctl("shell", "-q", input="echo $CUDA_VISIBLE_DEVICES; exit 3", status=3).stdout.endswith("0\n")
    host.reboot(new_key=True)
    assert "host key" in ctl("shell", status=1).stderr
    assert not notices()


def test_a_shell_on_this_machine(lab, terminal, ports):
    host = lab.add(with_fleetctl=True, gpus=(RTX_4090, RTX_4090))
    (host.folder / "tmp/inventory.yaml").write_text("hosts: [local]\n")
    arguments = ("shell", "--gpu-count", "2", "--forward", "{}:{}".format(*ports))
    shell = terminal(*host.fleetctl(*arguments, env=["SHELL=/bin/bash"], through=["setsid", "--ctty", "--wait"]))
    shell.has_gpus("0,1")
    serves_a_page(shell, *ports)
    assert host.state("tasks/shell@*")
    shell.type("exit 5\n")
    assert shell.process.wait(30) == 5
    until(lambda: not host.state("tasks/*"))
