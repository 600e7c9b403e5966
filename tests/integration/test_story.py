"""The main job, from a provider's listing to full GPUs, on real OpenSSH."""

import signal

from fleetctl import Fleet, LogLine
from tests.driver import acted, codes, pool, states, steps
from tests.lab import A100, A6000, L40S, RTX_3090, RTX_4090, until
from tests.lab.provider import KEY, sample, vast_row

TARGETS = {"RTX 4090": 4, "RTX 3090": 3, "L40": 4, "L40S": 4, "RTX A6000": 5, "default": 3}


def names(host, letters):
    return [host + letter for letter in letters]


def test_fills_a_rented_fleet_around_the_workers_it_already_runs(lab, ctl, provider):
    cards = {"nc-048": [RTX_4090] * 2, "nc-049": [RTX_3090], "nc-050": [L40S], "nc-051": [A6000], "nc-052": [A100]}
    hosts = [lab.add(name, gpus=gpus, container=True, cached_agent=False) for name, gpus in cards.items()]
    for host in hosts:
        host.by_hand(f"python3 worker.py --worker-id {host.name} --children 3")
    for host in hosts:
        until(lambda host=host: len(host.running()) == 4)
    loading = sample("vast-v1-page1")["instances"][2] | {"label": "neucodec-nc-060", "id": 60}
    foreign = vast_row(hosts[0], label="someone-elses", id=61)
    provider.serve_vast([*map(vast_row, hosts[:2]), loading], [*map(vast_row, hosts[2:]), foreign])
    source = {"type": "vast", "url": provider.url, "label": "*neucodec*", "name_from": r"nc-\d+"}
    ctl.write(sources=[source], encode=pool("--every 0.1", per_gpu=TARGETS, vram="3 GB", secrets=["DATABASE_URL"]))
    ctl("secret", "set", "DATABASE_URL", "--store", "file", input="postgres://FAKE-SECRET\n")
    ctl("secret", "set", "VAST_API_KEY", "--store", "file", input=KEY)

    planned = ctl.json("top-up", "--dry-run")
    assert planned["dry_run"]
    assert {step["ok"] for step in steps(planned, "start")} == {None}
    assert [len(host.workers()) for host in hosts] == [1] * 5
    assert hosts[0].state("*") == []

    done = ctl.json("top-up")
    assert acted(done, "start") == acted(planned, "start")
    assert steps(done, "start")[0] == {
        "action": "start",
        "pool": "encode",
        "worker": "nc-048b",
        "gpus": [0],
        "reason": "1 of 4 running",
        "ok": True,
    }
    expected = [
        {None: ["nc-048"], "0": names("nc-048", "bcd"), "1": names("nc-048", "efgh")},
        {None: ["nc-049"], "0": names("nc-049", "bc")},
        {None: ["nc-050"], "0": names("nc-050", "bcd")},
        {None: ["nc-051"], "0": names("nc-051", "bcde")},
        {None: ["nc-052"], "0": names("nc-052", "bc")},
    ]
    assert [host.layout() for host in hosts] == expected
    assert [(r["model"], r["gpus"], r["running"], r["target"], r["started"]) for r in done["summary"]] == [
        ("A100-SXM4-80GB", 1, 3, 3, 2),
        ("L40S", 1, 4, 4, 3),
        ("RTX 3090", 1, 3, 3, 2),
        ("RTX 4090", 2, 8, 8, 7),
        ("RTX A6000", 1, 5, 5, 4),
    ]
    assert {host["name"]: host["state"] for host in done["hosts"]} == dict.fromkeys(cards, "up") | {"nc-060": "skipped"}
    assert hosts[0].worker("nc-048b").env["DATABASE_URL"] == "postgres://FAKE-SECRET"

    pids = {worker.pid for worker in hosts[0].workers()}
    assert steps(ctl.json("top-up"), "start") == []
    assert {worker.pid for worker in hosts[0].workers()} == pids
    shown = ctl("ps", env={"COLUMNS": "80"}).stdout
    assert "nc-048a" in shown and "23/23" in shown
    assert max(map(len, shown.splitlines())) <= 80

    assert states(ctl.json("stop", "nc-048b")) == {"nc-048b": "stopped"}
    assert hosts[0].layout()["0"] == names("nc-048", "cd")
    assert acted(ctl.json("top-up"), "start") == ["nc-048b"]
    assert [host.layout() for host in hosts] == expected

    following = ctl.start("logs", "nc-048b", "-f", "-n", "0")
    until(lambda: following.output().count("processed") > 5)
    following.send_signal(signal.SIGINT)
    assert following.wait() == 130
    assert "Traceback" not in following.output()
    assert hosts[0].worker("nc-048b")
    leaks = [
        path
        for path in (ctl.folder.parent / "home").rglob("*")
        if path.is_file() and b"FAKE-SECRET" in path.read_bytes()
    ]
    assert [path.name for path in leaks] == ["secrets.json"]


def test_a_new_controller_under_another_host_name_sees_every_worker(lab, ctl, tmp_path):
    host = lab.add()
    ctl.write(host, encode=pool())
    ctl("top-up")
    ctl.env["HOME"] = str(tmp_path / "new-laptop")
    ctl.write(host.entry | {"name": "renamed"}, encode=pool())
    report = ctl.json("top-up")
    assert states(report) == {"nc-048a": "running", "nc-048b": "running"}
    assert steps(report, "start") == []
    assert "worker nc-048b starting" in ctl("logs", "nc-048b").stdout


def test_one_account_under_two_names_is_filled_once_and_reported(lab, ctl):
    host = lab.add()
    ctl.write(host, host.entry | {"name": "twin", "address": "localhost"}, encode=pool())
    assert [code for _, code in codes(ctl.json("top-up", status=1))] == ["duplicate_host"]
    assert len(host.workers()) == 2


def test_two_hosts_with_one_name_start_nothing(lab, ctl):
    first, second, third = lab.add_many(["nc-001", "nc-002", "nc-003"])
    ctl.write(first, second.entry | {"name": "nc-001"}, third, encode=pool())
    assert codes(ctl.json("top-up", status=1)) == [("nc-001", "duplicate_name")] * 2
    assert [len(host.workers()) for host in lab.hosts] == [0, 0, 2]


def test_selectors_choose_hosts_workers_pools_and_models(lab, ctl):
    first, second = lab.add("nc-001", gpus=[RTX_4090, L40S]), lab.add("box")
    ctl.write(first.entry | {"tags": ["eu"]}, second, pools={"encode": pool(), "side": pool("--vram 0", per_host=1)})
    assert acted(ctl.json("top-up", "tag:eu", "--gpu", "l40s"), "start") == ["nc-001a", "nc-001b"]
    assert first.layout() == {"1": ["nc-001a", "nc-001b"]}
    assert acted(ctl.json("top-up", "b*", "--pool", "side"), "start") == ["box-a"]
    assert second.layout() == {None: ["box-a"]}
    ctl("top-up")
    assert list(ctl.states("nc-001[ab]", "box-c")) == ["nc-001a", "nc-001b", "box-c"]
    assert list(ctl.states("--pool", "side")) == ["nc-001e", "box-a"]

    logins = second.sshd_log().count("Accepted")
    ctl("logs", "nc-001a")
    assert second.sshd_log().count("Accepted") == logins

    for wrong in (["nc-001a", "nc-001z"], ["tag:us"], ["--pool", "encdoe"], ["--gpu", "L40"], []):
        assert "fix:" in ctl("stop", *wrong, status=2).stderr
    assert acted(ctl.json("stop", "--all", "--dry-run"), "stop") == sorted(ctl.states())
    assert len(first.workers()) == 5
    ctl("stop", "--all")
    assert first.running() == second.running() == []
    assert acted(ctl.json("top-up", "nc-001c"), "start") == ["nc-001c"]


async def test_the_api_keeps_one_connection_from_call_to_call(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool())
    progress = []
    async with Fleet(on_progress=lambda *step: progress.append(step)) as fleet:
        report = await fleet.top_up()
        assert (report.ok, report.summary[0].started, progress) == (True, 2, [(0, 1), (1, 1)])
        until(lambda: "starting on" in host.state("logs/nc-048a.log")[0].read_text())
        lines = [line async for line in fleet.logs("nc-048a", grep="starting on")]
        assert lines == [LogLine("nc-048", "nc-048a", "worker nc-048a starting on GPUs [0]")]
        await fleet.stop("nc-048a")
        assert [worker.state for worker in (await fleet.ps()).hosts[0].workers] == ["stopped", "running"]
        assert host.sshd_log().count("Accepted") == 1
        host.reboot()
        assert [worker.state for worker in (await fleet.ps()).hosts[0].workers] == ["stopped", "lost"]
    until(lambda: not host.agents())


def test_watch_redraws_over_one_connection(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool())
    watching = ctl.start("ps", "--watch", "--every", "0.1")
    until(lambda: "0/2" in watching.output())
    ctl("top-up")
    until(lambda: "2/2" in watching.output())
    assert host.sshd_log().count("Accepted") == 2
    watching.send_signal(signal.SIGINT)
    assert watching.wait() == 130


def test_doctor_names_each_fix(lab, ctl, dead_port):
    host = lab.add()
    ctl.write(host, encode=pool())
    assert all(check["ok"] for check in ctl.json("doctor")["checks"])
    pools = {
        "folder": pool(workdir="/srv/nowhere", secrets=["TOKEN"]),
        "script": pool(command="python3 wroker.py"),
        "program": pool(command="python2.5 worker.py"),
        "nobody": pool(hosts=["tag:none"]),
    }
    ctl.write(host, {"name": "gone", "address": "127.0.0.1", "port": dead_port}, pools=pools)
    report = ctl.json("doctor", status=1)
    found = sorted(code for _, code in codes(report))
    assert found == ["no_hosts", "no_program", "no_program", "no_workdir", "secret_missing", "unreachable"]
    assert all(error["fix"] for error in report["errors"])
    assert {check["name"] for check in report["checks"] if not check["ok"]} == {"secrets", "ssh", "commands"}
    assert host.workers() == []
