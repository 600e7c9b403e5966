"""Rates and the load of hosts, measured on real workers."""

import pytest

from fleetctl import Fleet, UsageError, inventory
from fleetctl.session import fanout
from fleetctl.session.controller import Controller
from fleetctl.session.selection import Selection
from fleetctl.session.session import open_session
from tests.driver import pool
from tests.lab import until

PROGRESS = r"processed (\d+)"


def rates(report):
    return {worker["name"]: worker["per_hour"] for worker in report["hosts"][0]["workers"]}


async def test_a_count_has_the_counter_its_time_and_the_room_on_the_host(lab, ctl):
    host = lab.add()
    command = r"printf 'processed 1,200\n\rprocessed 1.25k shards'; exec python3 worker.py --every 999 --children 2"
    ctl.write(host, encode={**pool(per_gpu=1, progress=r"processed (\d+)"), "command": command})
    ctl("top-up")
    async with Controller(inventory.load(None)) as controller, open_session(controller, Selection(())) as session:
        await fanout.on_each_host(session, fanout.observe)
    snapshot = session.visits[0].snapshot
    (worker,) = snapshot.workers
    assert worker.count == 1250 and worker.launched_at - 1 < worker.counted_at <= snapshot.clock_s
    assert 2 < worker.rss_mib < 50
    assert 0 < snapshot.cores <= int(host.run("nproc")) and 0 < snapshot.free_memory_mib < snapshot.total_memory_mib


async def test_a_stalled_workers_rate_falls_to_zero_and_a_new_pattern_applies_to_the_past(lab, ctl):
    host = lab.add()
    keys = pool(command="seq -f 'done %g' 50001 50100; sleep 1000", per_gpu=1)
    ctl.write(host, encode=keys | {"progress": r"pid (\d+)"})
    assert ctl.json("top-up")["notes"] == []
    report = ctl.json("ps")
    assert rates(report) == {"nc-048a": None} and "matches no number" in report["notes"][0]

    ctl.write(host, encode=keys | {"progress": r"done (\d+)"})
    until(lambda: rates(ctl.json("ps", "--window", "2s")) == {"nc-048a": 0})
    async with Fleet() as fleet:
        (worker,) = (await fleet.ps(window=3600)).hosts[0].workers
        assert 0.5 < worker.per_hour / 3600 * worker.age_s / 99 < 1.5
        assert (await fleet.ps(window="2s")).summary[0].per_hour == 0
        with pytest.raises(UsageError, match="not a duration"):
            await fleet.ps(window=-1)
    assert "at least 1s" in ctl("ps", "--window", "0.1", status=2).stderr
    (timeline,) = host.state("timelines/*")
    assert b"done" not in timeline.read_bytes()


def test_adopted_workers_get_the_best_rate_that_their_logs_allow(lab, ctl):
    host = lab.add()
    host.run("seq -f 'processed %g' 1 100000 >/tmp/shared")
    for letter, log in zip("abcd", ("/tmp/own", "/dev/null", ">/tmp/shared", ">/tmp/shared"), strict=True):
        host.by_hand(f"python3 -u worker.py --worker-id nc-048{letter} --every 0.05", log=log)
    ctl.write(host, encode=pool(per_gpu=4, progress=PROGRESS))
    until(lambda: "processed 30 " in host.path("/tmp/own").read_text())
    report = ctl.json("top-up", "--dry-run")
    assert [name for name, rate in rates(report).items() if rate] == ["nc-048a"]
    assert "nc-048b: in the pool encode, the output goes to no file" in report["notes"][0]
    assert "nc-048c, nc-048d: in the pool encode, several workers write to one log" in report["notes"][1]
    assert host.state("timelines/*") == []


def test_on_a_full_disk_the_rate_is_unknown_and_then_returns(lab, ctl):
    host = lab.add(late="mount -t tmpfs -o size=1m tmpfs /root")
    ctl.write(host, encode=pool("--every 0.005", per_gpu=1, progress=PROGRESS))
    ctl("top-up")
    host.run("cat /dev/zero >/root/filler || true")
    report = until(lambda: (found := ctl.json("ps"))["notes"] and found)
    assert rates(report) == {"nc-048a": None} and "free some space" in report["notes"][0]
    host.run("rm /root/filler")
    assert until(lambda: rates(ctl.json("ps"))["nc-048a"]) <= 3600 / 0.005 * 1.5


CONTAINER = """
mount -t tmpfs tmpfs /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir cpu memory
echo 50000 100000 | tee cpu.max >cpu/cpu.max
echo 8388608000 | tee memory.max >memory/memory.limit_in_bytes
echo 8283750400 | tee memory.current >memory/memory.usage_in_bytes
cd /
"""


def test_hosts_are_ranked_with_their_load_and_what_limits_them(lab, ctl):
    hot, capped = lab.add("nc-001"), lab.add("nc-002", nvml=False)
    cramped = lab.add("nc-003", late=CONTAINER)
    hot.path("/run/lab/sensors-0").write_text("91 350 0x20")
    capped.path("/run/lab/sensors-0").write_text("60 230 0x4")
    cramped.path("/run/lab/sensors-0").write_text("")
    for host, units in ((hot, 100), (capped, 1000), (cramped, 1000)):
        host.path("/srv/app/counts").write_text(f"processed 50000\nprocessed {50_000 + units}\n")
    entries = [host.entry | {"usd_per_hour": price} for host, price in ((hot, 1), (capped, 2), (cramped, 0.25))]
    keys = pool(command="cat counts; exec python3 worker.py --every 999", per_gpu=1, progress=PROGRESS)
    ctl.write(*entries, encode=keys)
    ctl("top-up")

    def settled():
        hosts = ctl.json("ps", "--by", "host")["hosts"]
        ages = [host["workers"][0]["age_s"] for host in hosts]
        return min(ages) > max(2, 0.8 * max(ages)) and all(host["gpus"][0]["util"] for host in hosts) and hosts

    hosts = until(settled)
    assert [(host["name"], host["limit"], bool(host["behind"])) for host in hosts] == [
        ("nc-003", "memory", False),
        ("nc-002", "power", False),
        ("nc-001", "heat", True),
    ]
    sensors = [(host["gpus"][0]["power_w"], host["gpus"][0]["temp_c"]) for host in hosts]
    assert sensors == [(None, None), (78, 60), (106.8, 91)]
    assert (hosts[0]["cpu"]["cores"], hosts[0]["memory"]) == (0.5, {"total_mib": 8000, "used_mib": 7900})
    assert 0 <= hosts[1]["cpu"]["used"] <= hosts[1]["cpu"]["cores"]
    (rate,) = hosts[0]["rates"]
    assert rate["pool"] == "encode" and rate["per_usd"] == pytest.approx(4 * rate["per_hour"])
    rows = ctl("ps", "--by", "host").stdout.splitlines()
    assert rows[1].startswith("nc-003") and "91 C  heat, " in rows[3] and rows[3].endswith("% behind")
    assert "table of its own" in ctl("ps", "--by", "host", "--long", status=2).stderr


def test_a_driver_that_lacks_some_fields_still_gives_the_others(lab, ctl):
    host = lab.add(nvml=False)
    host.run("mount -t tmpfs tmpfs /usr/local/bin")
    host.path("/usr/local/bin/nvidia-smi").write_text(
        "#!/bin/sh\nfor field in mig.mode.current clocks_throttle_reasons.active; do\n"
        '  case "$*" in *$field*) echo "Field \\"$field\\" is not a valid field to query."; exit 2;; esac\n'
        'done\nexec /run/tools/bin/nvidia-smi "$@"\n'
    )
    host.path("/usr/local/bin/nvidia-smi").chmod(0o755)
    ctl.write(host, encode=pool())
    (gpu,) = ctl.json("gpus")["hosts"][0]["gpus"]
    assert (gpu["model"], gpu["power_w"], gpu["temp_c"]) == ("RTX 4090", 30, 35)
