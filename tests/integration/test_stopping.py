"""The order in which a worker's processes get SIGTERM."""

from tests.driver import pool, states
from tests.lab import until

TRAIN = """
import multiprocessing, os, signal, sys, time
from concurrent.futures import ProcessPoolExecutor

def save(*_):
    if multiprocessing.parent_process():
        os._exit(1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second signal is fatal.
    time.sleep(0.5)
    print("saving", flush=True)
    time.sleep(0.1)
    with open(name + ".saved", "w") as file:
        file.write(str(helpers.submit(abs, -42).result()))
    print("saved", flush=True)
    os._exit(0)

signal.signal(signal.SIGTERM, save)
if __name__ == "__main__":
    name = sys.argv[1]
    helpers = ProcessPoolExecutor(1, multiprocessing.get_context("spawn" if name == "spawn" else "fork"))
    helpers.submit(abs, 0).result()
    open(name + ".ready", "w").close()
    time.sleep(1e6)
"""
LAUNCHER = """
import signal, subprocess, sys
if sys.argv[1] != "plain":
    signal.signal(signal.SIGTERM, signal.SIG_IGN if sys.argv[1] == "ignore" else lambda *_: None)
for line in subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE, text=True).stdout:
    print(line, end="")
"""
FORKS = """
import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: None)
if os.fork():
    os.wait()
else:
    signal.signal(signal.SIGTERM, lambda *_: open("saved", "w") and os._exit(0))
    open("ready", "w").close()
    time.sleep(1e6)
"""
TRAP = "trap 'sleep 0.5; echo saving; printf 42 >{pool}.saved; echo saved; exit' TERM; touch {pool}.ready; sleep 1000"
COMMANDS = {
    "fork": "python3 train.py {pool}",
    "spawn": "python3 train.py {pool}",
    "tee": "python3 train.py {pool} 2>&1 | cat | tee tee.log",
    "substituted": "exec > >(tee substituted.log); python3 train.py {pool}; touch went-on",
    "loop": "while :; do sh -c 'python3 train.py {pool}; touch went-on'; touch went-on; done",
    "timeout": "timeout 1000 python3 train.py {pool} | tee timeout.log",
    "sidecar": "sleep 1000 & python3 train.py {pool}",
    "launcher": "python3 launcher.py plain python3 train.py {pool}",
    "ignoring": "python3 launcher.py ignore python3 train.py {pool}",
    "deaf": "python3 launcher.py handle python3 train.py {pool}",
    "trap": f"({TRAP}) | tee trap.log",
}


def test_a_program_saves_its_work_before_its_helpers_and_readers_are_ended(lab, ctl):
    host = lab.add()
    folder = host.path("/srv/app")
    (folder / "train.py").write_text(TRAIN)
    (folder / "launcher.py").write_text(LAUNCHER)
    # The timeout is longer than the test may take, so nothing here can be waiting for it, or for half of it.
    keys = {"per_host": 1, "stop_timeout": "1h", "adopt": False}
    ctl.write(host, pools={name: pool(command=command, **keys) for name, command in COMMANDS.items()})
    ctl("top-up")
    until(lambda: len(list(folder.glob("*.ready"))) == len(COMMANDS))
    assert set(states(ctl.json("stop", "--all")).values()) == {"stopped"}
    assert {path.stem: path.read_text() for path in folder.glob("*.saved")} == dict.fromkeys(COMMANDS, "42")
    for name in ("tee", "substituted", "timeout", "trap"):
        assert (folder / f"{name}.log").read_text().startswith("saving\nsaved\n")
    assert not (folder / "went-on").exists()
    assert not [process for process in host.processes() if "FLEETCTL_LAUNCH" in process.env]


def test_a_fork_whose_parent_keeps_the_signal_to_itself_still_gets_it_in_time(lab, ctl):
    host = lab.add()
    host.path("/srv/app/forks.py").write_text(FORKS)
    ctl.write(host, encode=pool(command="python3 forks.py", per_gpu=1, stop_timeout=4))
    ctl("top-up")
    until(host.path("/srv/app/ready").exists)
    assert states(ctl.json("stop", "--all")) == {"nc-048a": "stopped"}
    assert host.path("/srv/app/saved").exists()
