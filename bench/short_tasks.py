"""The CPU that a short task costs, beside GNU parallel over shared SSH connections, and HyperQueue."""

import shutil
import statistics

from bench.rig import busy_s, raised
from tests.driver import ROOT
from tests.lab import RTX_4090, network

TASKS = 400


def _fleetctl(rig):
    return rig.fleetctl("run", "j", "--fresh")


def _parallel(rig):
    """The connections are opened first, so that all tasks share one to each host."""
    ssh = f"ssh -F {rig.folder}/ssh_config -S {rig.folder}/shared-%n"
    names, logins = " ".join(rig.ports), ",".join(f"8/{ssh} {name}" for name in rig.ports)
    script = f"""
        set -e
        trap 'for host in {names}; do {ssh} -O exit $host; done' EXIT
        for host in {names}; do {ssh} -MNf $host; done
        seq 0 {TASKS - 1} | parallel --sshlogin '{logins}' 'echo {{}} >>ran'
    """
    return rig.measure("bash", "-c", script)


def _hyperqueue(rig):
    """Its server listens on every address, and is found by the machine's name."""
    line = f"hostname localhost; exec {ROOT}/.venv-peers/bin/python -P {ROOT}/bench/hyperqueue_peer.py {TASKS}"
    with network.loopback_only():
        return rig.measure("unshare", "--uts", "sh", "-c", line)


def compare(rounds):
    assert shutil.which("parallel"), "install GNU parallel"
    tools = {"fleetctl": _fleetctl, "GNU parallel": _parallel, "HyperQueue, with no SSH": _hyperqueue}
    figures = {name: [] for name in tools}
    with raised(2, gpus=[RTX_4090] * 8) as rig:
        rig.write(jobs={"j": {"command": "echo {task} >>ran", "shards": TASKS}})
        rig.fleetctl("ps")
        for name in [*tools] * rounds:
            before_s = busy_s()
            sample = tools[name](rig)
            figures[name].append((sample.wall_s, (busy_s() - before_s) * 1000 / TASKS, sample.cpu_s * 1000 / TASKS))
            paths = [path for path in (rig.folder / "ran", *(h.path("/root/ran") for h in rig.hosts)) if path.exists()]
            assert sorted(int(word) for path in paths for word in path.read_text().split()) == list(range(TASKS))
            for path in paths:
                path.unlink()
    print("\n| Runner | Wall s | CPU ms a task, in all | Of that, in the command and its children |")
    for name, samples in figures.items():
        print(
            f"| {name} | "
            + " | ".join(f"{statistics.median(column):.1f}" for column in zip(*samples, strict=True))
            + " |"
        )
