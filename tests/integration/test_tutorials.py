"""The two tutorials, with their commands, files and output taken from the pages."""

import re
import shutil

import pytest

from tests.driver import FLEETCTL
from tests.integration.test_cron import inside  # noqa: F401  This is a fixture.
from tests.lab import A100, RTX_3090, RTX_4090, until
from tests.lab.provider import KEY, vast_row
from tests.tutorial import Tutorial

# In place of a sleep in a page's script: wait until the test lets it go on.
GATE = 'while not pathlib.Path("/tmp/go").exists(): time.sleep(0.1)'
PYTHON_VERSION = r"3\.\d+\.\d+$"
SWEEP_VARYING = [
    PYTHON_VERSION,
    r"gpu\d +\d(?= +lr=)",  # Where a task runs.
    r"gpu\d +[\d.]+ +[0-9a-f]{10}",  # Its host, duration and revision.
    r"\[fleetctl [\d :-]+\]|pid \d+",
]
NIGHT_VARYING = [
    PYTHON_VERSION,
    r"\d+ +\w+(?= +running$)",  # A worker's PID and age.
    r"processed \d+",
    r"\$\d+\.\d\d|\d+(,\d{3})+|\b[\d.]+[kM]\b",  # Money and work.
    r"^\w{3} +\d+ [\d:]+ +release +encode-\d|(?<=idle for ).*",  # When each rental was stopped.
]


def test_a_sweep_on_lab_servers(lab, ctl, home):
    hosts = [lab.add("gpu1", gpus=[A100] * 2), lab.add("gpu2", gpus=[RTX_4090] * 2)]
    hosts[1].by_hand("CUDA_VISIBLE_DEVICES=0 python3 worker.py --vram 20000 --every 1000", user="other")
    until(lambda: any(claim.read_text() for claim in (hosts[1].folder / "lab/claims").iterdir()))
    (home / ".ssh").mkdir()
    shutil.copy(lab.key, home / ".ssh/id_ed25519")
    aliases = (f"Host {host.name}\n HostName 127.0.0.1\n Port {host.port}\n User dev\n" for host in hosts)
    (home / ".ssh/config").write_text("".join(aliases))
    page = Tutorial("tutorial-sweep.md", ctl, [("train.py", "time.sleep(2)", GATE)], SWEEP_VARYING)

    page.follow(until="fleetctl jobs")
    until(lambda: re.search(r"3 running.*Waiting", ctl("jobs", "lr").stdout, re.S))
    page.follow(until="fleetctl wait")
    for host in hosts:
        host.path("/tmp/go").touch()
    page.follow()


def test_a_night_on_rented_gpus(lab, ctl, home, provider, inside):  # noqa: F811
    hosts = [lab.add("nc-001", gpus=[RTX_4090] * 2), lab.add("nc-002", gpus=[RTX_3090])]
    rows = [
        vast_row(hosts[0], "encode-1", gpu_name="RTX 4090", num_gpus=2, dph_total=0.71),
        vast_row(hosts[1], "encode-2", gpu_name="RTX 3090", num_gpus=1, dph_total=0.19),
    ]
    provider.rent_vast(rows, lambda row: hosts[rows.index(row)].halt())
    ctl.env["VAST_URL"] = provider.url
    (home / ".ssh").mkdir()
    shutil.copy(lab.key, home / ".ssh/id_ed25519")
    shortcuts = [("worker.py", "time.sleep(1)", GATE), ("inventory.yaml", "after: 30m", "after: 1s")]
    page = Tutorial("tutorial-rentals.md", ctl, shortcuts, NIGHT_VARYING)
    # The crontab is a private one. Its daemon is paused, because the test decides when a pass is due.
    inside("sh", "-c", "kill -STOP $(cat /run/test-cron.pid)")

    def follow_with_cron(until=None):
        ctl.program = (*inside.prefix, f"--wd={ctl.folder}", FLEETCTL)
        page.follow(until)
        ctl.program = (FLEETCTL,)

    page.follow(until="fleetctl doctor", input=KEY)
    page.follow(until="fleetctl logs")
    until(lambda: "processed" in ctl("logs", "encode-1a").stdout)
    page.follow(until="fleetctl cron install")
    follow_with_cron(until="fleetctl report")
    assert re.search(rb"^\*/5 .* rebalance --quiet", inside("crontab", "-l"), re.M) and not provider.changes
    for host in hosts:
        host.path("/tmp/go").touch()
    until(lambda: not any(host.workers() for host in hosts))
    until(lambda: ctl("rebalance", "--quiet") and len(provider.changes) == 2, 120)
    assert [work["units"] for work in ctl.json("report")["report"]["pools"]] == [pytest.approx(8 * 600, abs=8)]
    page.follow(until="fleetctl cron remove")
    follow_with_cron()
    assert inside("crontab", "-l") == b""
    assert [len(path.read_text().split()) for path in ctl.folder.glob("results/*/out/*")] == [600] * 8
