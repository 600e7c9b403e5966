"""A fleet that looks after itself."""

import asyncio
import json
import signal

from fleetctl import Fleet
from tests.driver import acted, codes, pool, states, steps
from tests.lab import L40S, RTX_4090, until
from tests.lab.provider import KEY, vast_row

NOTIFY = {"command": "cat >>told"}


def pids(host):
    return {worker.option("--worker-id"): worker.pid for worker in host.workers()}


def told(ctl):
    path = ctl.folder / "told"
    return [line for line in path.read_text().splitlines() if line != "fleetctl"] if path.exists() else []


def test_a_target_goes_4_2_4_and_only_the_surplus_is_touched(lab, ctl):
    host = lab.add()
    host.by_hand("python3 worker.py --worker-id nc-048z")
    until(host.workers)
    ctl.write(host, encode=pool("--children 2", per_gpu=4))
    ctl("rebalance")
    until(lambda: len(host.running()) == 10)
    before = pids(host)
    ctl.write(host, encode=pool("--children 2", per_gpu=2))
    assert acted(ctl.json("rebalance", "--dry-run"), "stop") == ["nc-048b", "nc-048c"]
    assert pids(host) == before
    assert states(ctl.json("rebalance")) == {"nc-048a": "running", "nc-048z": "running"}
    assert len(host.running()) == 4 and list(host.keepers()) == ["nc-048a"]
    ctl.write(host, encode=pool("--children 2", per_gpu=4))
    assert acted(ctl.json("rebalance"), "start") == ["nc-048b", "nc-048c"]
    assert [pids(host)[name] for name in ("nc-048a", "nc-048z")] == [before["nc-048a"], before["nc-048z"]]
    ctl.write(host, encode=pool("--children 2", per_gpu=0))
    ctl("rebalance")
    assert pids(host) == {"nc-048z": before["nc-048z"]}


def test_a_reboot_is_refilled_and_a_persons_stop_and_drain_are_kept(lab, ctl):
    host, drained = lab.add_many(["nc-001", "nc-002"])
    ctl.write(host, drained, encode=pool(per_gpu=3))
    ctl("rebalance")
    ctl("stop", "nc-001b")
    assert ctl.json("drain", "nc-002")["hosts"][0]["drained"]
    assert len(drained.workers()) == 3
    # A clean shutdown sends SIGTERM to everything, and that is nobody's `stop`.
    host.kill(*host.keepers().values(), signal_name="TERM")
    until(lambda: not host.keepers())
    host.reboot()
    drained.reboot()
    report = ctl.json("rebalance")
    assert (acted(report, "start"), states(report)["nc-001b"]) == (["nc-001a", "nc-001c"], "stopped")
    assert ctl("rebalance", "--quiet").output == ""
    assert acted(ctl.json("top-up", "nc-002"), "start") == []
    assert "drained" in ctl("ps").stdout
    ctl("undrain", "nc-002")
    assert "started  nc-002[a-c]" in ctl("rebalance", "--quiet").stdout
    kinds = [event["kind"] for event in ctl.json("events", "nc-002*")["events"]]
    assert kinds == [*["start"] * 3, "drain", "undrain", *["start"] * 3]


def test_a_silent_worker_is_restarted_with_no_controller_and_a_talking_one_is_not(lab, ctl):
    host = lab.add()
    pools = {
        "silent": pool("--every 1000", stall_after=1, per_gpu=1),
        "talking": pool("--every 0.1", stall_after=10, per_gpu=1),
    }
    ctl.write(host, pools=pools)
    ctl("top-up")
    log = host.state("logs/nc-048a.log")[0]
    until(lambda: log.read_text().count("started, pid") >= 3)
    assert "no output for 1 s" in log.read_text()
    assert [bool(worker["restarts"]) for worker in ctl.json("ps")["hosts"][0]["workers"]] == [True, False]


def test_finished_workers_stay_finished_and_the_idle_host_is_told_of_once(lab, ctl):
    host = lab.add()
    command = "echo run >>runs; until [ -e dry ]; do sleep 0.05; done"
    ctl.write(host.entry | {"usd_per_hour": 0.71}, notify=NOTIFY, encode=pool(command=command))
    ctl("rebalance")
    assert told(ctl) == []
    host.path("/srv/app/dry").touch()
    until(lambda: not host.keepers())
    for _ in range(2):
        assert set(states(ctl.json("rebalance")).values()) == {"finished"}
    assert told(ctl) == ["nc-048 is idle: its workers have all finished, and it costs $0.71 an hour"]
    assert host.path("/srv/app/runs").read_text() == "run\n" * 2
    assert "Idle and paid for: 1 GPU, $0.71 an hour (nc-048)" in ctl("ps").stdout


def test_each_change_is_told_once_and_a_failed_delivery_is_tried_again(lab, ctl, provider):
    host = lab.add(gpus=[RTX_4090] * 2)
    ctl.env["ALERT_URL"] = f"{provider.url}/api/webhooks/1/FAKE-SECRET"
    ctl.write(host, notify={"webhook": {"secret": "ALERT_URL"}}, encode=pool(per_gpu=1))

    def delivered(status):
        provider.requests.clear()
        report = ctl.json("rebalance", status=status)
        return report, [json.loads(request.body)["content"].split("\n")[2:-1] for request in provider.requests]

    assert delivered(0)[1] == []
    host.halt()
    assert delivered(1)[1] == [["nc-048 is unreachable: connection refused"]]
    assert delivered(1)[1] == []
    host.boot()
    provider.script = [{"status": 500, "body": ""}]
    report, _ = delivered(1)
    assert (codes(report), len(acted(report, "start"))) == ([(None, "notify")], 2)
    host.set_card(1, health="lost")
    assert delivered(1)[1] == [["nc-048 is back", "nc-048: GPU 1 is faulty: GPU is lost"]]
    assert delivered(1)[1] == []


def test_a_crash_loop_is_told_once_and_its_log_cannot_mention_anyone(lab, ctl):
    host = lab.add()
    command = "echo '<!channel> @everyone ``` [x](y)'; exit 3"
    ctl.write(host, notify=NOTIFY, encode=pool(command=command, settle=60))
    ctl("rebalance", status=1)
    until(lambda: ("nc-048", "crash_loop") in codes(ctl.json("rebalance", status=None)))
    (line,) = told(ctl)
    assert "keeps exiting with status 3" in line and "everyone" in line
    assert not any(mark in line for mark in ("<", "@", "`", "]("))


def test_a_listing_that_fails_or_is_cut_short_stops_nothing(lab, ctl, provider):
    own, rented = lab.add_many(["nc-001", "nc-002"])
    provider.serve_vast([vast_row(rented)])
    ctl.env["VAST_API_KEY"] = KEY
    source = {"type": "vast", "url": provider.url}
    ctl.write(own, sources=[source], notify=NOTIFY, encode=pool())
    ctl("rebalance")
    ctl.write(own, sources=[source], notify=NOTIFY, encode=pool(per_gpu=1))
    for reply in ({"status": 410, "body": "gone"}, {"status": 200, "body": {"instances": [], "total_instances": 1}}):
        provider.script = [reply]
        report = ctl.json("rebalance", status=1)
        assert (codes(report), steps(report, "stop")) == ([(None, "source")], [])
    assert (len(own.workers()), len(rented.workers()), len(told(ctl))) == (2, 2, 1)


def test_an_idle_pass_asks_for_no_secret_and_writes_nothing(lab, ctl):
    host = lab.add()
    (ctl.folder / "data.txt").write_text("x")
    keys = {"secrets": ["TOKEN"], "files": ["data.txt"], "setup": "true", "progress": r"processed (\d+)"}
    stores = [{"command": "echo {name} >>asked; echo value-of-it"}]
    ctl.write(host, secret_stores=stores, notify={"webhook": {"secret": "URL"}}, encode=pool("--every 1000", **keys))
    ctl("rebalance")
    until(lambda: len(list(host.path("/run/lab/claims").iterdir())) == 2)

    def everything():
        paths = [path for top in ("root", "srv", "tmp") for path in (host.folder / top).rglob("*")]
        return {path: path.stat().st_ctime_ns for path in paths}

    before = everything()
    assert ctl("rebalance", "--quiet").output == ""
    assert everything() == before
    assert (ctl.folder / "asked").read_text() == "TOKEN\n"


def test_every_keeps_its_connections_rereads_and_survives_a_bad_edit(lab, ctl):
    first, second = lab.add_many(["nc-001", "nc-002"])
    listed = ctl.folder / "hosts.txt"
    listed.write_text(f"127.0.0.1:{first.port}\n")
    sources = [{"type": "file", "path": "hosts.txt"}]
    ctl.write(sources=sources, encode=pool(per_gpu=1))
    loop = ctl.start("rebalance", "--every", "0.2", "--quiet")
    until(lambda: len(first.workers()) == 1)
    ctl.write(sources=sources, encode=pool(per_gpu=2))
    until(lambda: len(first.workers()) == 2)
    ctl.write(sources=sources, encode=pool(per_gpus=0))
    until(lambda: "the last good inventory stays in use" in loop.output())
    with listed.open("a") as file:
        file.write(f"127.0.0.1:{second.port}\n")
    until(lambda: len(second.workers()) == 2)
    assert first.sshd_log().count("Accepted") == 1
    first.reboot()
    until(lambda: len(first.workers()) == 2)
    loop.send_signal(signal.SIGINT)
    assert loop.wait() == 130 and "Traceback" not in loop.output()


def test_a_tick_is_skipped_while_the_last_one_runs(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(settle="10m"))
    slow = ctl.start("rebalance", "--quiet")
    until(host.workers)
    assert ctl("rebalance", "--quiet").output == ""
    assert (slow.poll(), host.sshd_log().count("Accepted")) == (None, 1)


def test_groups_of_cards_fixed_ports_and_a_colleagues_card(lab, ctl):
    host = lab.add(gpus=[RTX_4090] * 6)
    host.set_card(3, used=9000)
    ctl.write(host, encode=pool("--port {port} --on {devices}", per_gpu=1, gpu_count=2, port=8000, free_below="2 GB"))
    report = ctl.json("rebalance")
    assert "others hold 8.79 GiB" in steps(report, "hold")[0]["reason"]
    until(lambda: host.layout() == {"0,1": ["nc-048a"], "4,5": ["nc-048b"]})
    ctl("stop", "nc-048a")
    host.set_card(3, used=0)
    ctl("top-up")
    until(lambda: len(host.workers()) == 3)
    ports = {worker.option("--worker-id"): worker.option("--port") for worker in host.workers()}
    assert ports == {"nc-048a": "8000", "nc-048b": "8001", "nc-048c": "8002"}
    assert {worker.option("--on") for worker in host.workers()} == {"0,1"}


def test_throughput_and_units_per_dollar_by_model(lab, ctl):
    fast, slow = lab.add("nc-001"), lab.add("nc-002", gpus=[L40S])
    fast.path("/srv/app/counts").write_text("processed 5,000 shards\nprocessed 8,000 shards\nprocessed 8")
    slow.path("/srv/app/counts").write_text("processed 0 shards\nprocessed 1000 shards\n")
    keys = {"command": "cat counts; sleep 1000", "per_gpu": 1, "progress": r"processed ([\d,]+)"}
    ctl.write(fast.entry | {"usd_per_hour": 0.5}, slow.entry | {"usd_per_hour": 2}, encode=pool(**keys))
    ctl("top-up")
    report = until(lambda: (found := ctl.json("ps"))["hosts"][0]["workers"][0]["age_s"] > 3 and found)
    for host, row, units in zip(report["hosts"], reversed(report["summary"]), (3000, 1000), strict=True):
        age_s = host["workers"][0]["age_s"]
        assert age_s - 1 < units / row["per_hour"] * 3600 < age_s + 1
        assert abs(row["per_usd"] - row["per_hour"] / host["usd_per_hour"]) < 0.1
    assert "UNITS/$" in ctl("ps").stdout


def test_a_backlog_holds_starts_at_0_and_wakes_finished_workers(lab, ctl):
    host, left = lab.add(), ctl.folder / "left"
    ctl.write(
        host, notify=NOTIFY, encode=pool(command="test -e done || exec sleep 600", backlog={"command": "cat left"})
    )
    left.write_text("0\n")
    report = ctl.json("rebalance")
    assert (states(report), report["summary"][0]["eta_s"], told(ctl)) == ({}, 0, [])
    ctl("top-up", "--quiet")
    ctl("stop", "--all")
    host.run("touch /srv/app/done")
    assert states(ctl.json("top-up", "nc-048a"))["nc-048a"] == "finished"
    left.write_text("ERR no such key\n")
    report = ctl.json("rebalance", status=1)
    assert (codes(report), acted(report, "start"), report["summary"][0]["backlog"]) == ([(None, "backlog")], [], None)
    assert sum("ERR no such key" in line for line in told(ctl)) == 1
    left.write_text("1,200\n")

    async def two_passes():
        async with Fleet(ctl.folder / "inventory.yaml") as fleet:
            return [(await fleet.rebalance()).to_dict() for _ in range(2)]

    assert [acted(report, "start") for report in asyncio.run(two_passes())] == [["nc-048a"], []]
    assert "Backlog of encode: 1,200" in ctl("ps").stdout
