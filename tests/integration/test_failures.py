"""Each failure names its cause and its fix, exits 1, and costs only its own host."""

import asyncio
import socket

import pytest

from fleetctl import Fleet
from fleetctl.pools import apply, reconcile
from tests.driver import SHORT_TIMEOUT_S, acted, codes, pool, states, steps
from tests.lab import RTX_4090, until
from tests.lab.provider import KEY, vast_row


def test_a_dead_host_is_unknown_and_the_rest_are_filled(lab, ctl):
    good, dead = lab.add_many(["nc-001", "nc-002"])
    dead.halt()
    ctl.write(good, dead, encode=pool())
    said = ctl("top-up", status=1).stderr
    assert "connection refused" in said and "nc-002" in said and "fix: check that the host is up" in said
    assert len(good.workers()) == 2
    report = ctl.json("ps", status=1)
    assert [report["hosts"][1][key] for key in ("state", "gpus", "workers", "drained")] == ["unreachable", *[None] * 3]
    assert report["summary"][0]["hosts"] == 1
    assert "matches nc-002a, but some hosts could not be read" in ctl("stop", "nc-002a", status=1).stderr


def test_a_silent_host_holds_nobody_up(lab, ctl):
    good = lab.add()
    with socket.create_server(("127.0.0.1", 0), backlog=128) as mute:
        port = mute.getsockname()[1]
        mutes = [{"name": f"mute{n}", "address": "127.0.0.1", "port": port, "timeout": "10m"} for n in range(100)]
        ctl.write(*mutes, good, encode=pool())
        run = ctl.start("top-up")
        until(lambda: len(good.workers()) == 2)
        assert run.poll() is None
        ctl.write(mutes[0] | {"timeout": 1}, good, encode=pool())
        assert "no answer in 1 s" in ctl("top-up", status=1).stderr


def test_a_changed_host_key_gets_no_secret_until_it_is_forgotten(lab, ctl):
    good, changed = lab.add_many(["nc-001", "nc-002"])
    ctl.env["TOKEN"] = "FAKE-SECRET"
    ctl.write(good, changed, encode=pool(secrets=["TOKEN"]))
    ctl("ps")
    changed.reboot(new_key=True)
    said = ctl("top-up", status=1).stderr
    assert "host key has changed" in said and "fleetctl hosts --forget-key nc-002" in said
    assert (len(good.workers()), changed.workers()) == (2, [])
    assert "Accepted" not in changed.sshd_log()
    ctl("hosts", "--forget-key", "nc-002")
    assert acted(ctl.json("top-up"), "start") == ["nc-002a", "nc-002b"]


@pytest.mark.parametrize("nvml", [True, False], ids=["nvml", "nvidia-smi"])
@pytest.mark.heavy
def test_a_hung_driver_starts_nothing_and_leaves_no_reader_behind(lab, ctl, nvml):
    good, hung = lab.add("nc-001"), lab.add("nc-002", nvml=nvml)
    ctl.write(hung, encode=pool(per_gpu=1))
    ctl("top-up")
    until(lambda: any(hung.path("/run/lab/claims").iterdir()))
    hung.set_card(0, health="hang")
    ctl.write(good, hung.entry | {"timeout": SHORT_TIMEOUT_S}, encode=pool())
    report = ctl.json("top-up", status=1)
    assert codes(report) == [("nc-002", "gpu_driver")]
    assert "not responding" in report["errors"][0]["message"] and "reboot" in report["errors"][0]["fix"]
    assert (report["hosts"][1]["state"], report["hosts"][1]["gpus"]) == ("up", None)
    assert states(report)["nc-002a"] == "running"
    assert (len(good.workers()), len(hung.workers())) == (2, 1)
    until(lambda: not [p for p in hung.processes() if "fleetctl-gpus" in p.argv[0] or "nvidia-smi" in " ".join(p.argv)])


@pytest.mark.parametrize("nvml", [True, False], ids=["nvml", "nvidia-smi"])
def test_a_driver_mismatch_is_no_empty_host(lab, ctl, nvml):
    host = lab.add(nvml=nvml)
    host.set_card(0, health="mismatch")
    ctl.write(host, encode=pool())
    report = ctl.json("top-up", status=1)
    assert "version mismatch" in report["errors"][0]["message"] and "reboot" in report["errors"][0]["fix"]
    assert (report["hosts"][0]["gpus"], report["summary"][0]["target"], host.workers()) == (None, None, [])


@pytest.mark.parametrize("nvml", [True, False], ids=["nvml", "nvidia-smi"])
def test_cards_beside_a_lost_one_are_used_and_pinned_by_uuid(lab, ctl, nvml):
    host = lab.add(gpus=[RTX_4090] * 5, nvml=nvml)
    for index, change in enumerate(
        [{"health": "lost"}, {"mode": "mig"}, {"mode": "prohibited"}, {"mode": "exclusive"}]
    ):
        host.set_card(index, **change)
    ctl.write(host, encode=pool())
    report = ctl.json("top-up", status=1)
    uuids = [line.split("|")[1] for line in host.cards()]
    assert host.layout() == {uuids[3]: ["nc-048a"], uuids[4]: ["nc-048b", "nc-048c"]}
    assert codes(report) == [("nc-048", "gpu_fault")]
    reasons = [step["reason"] for step in steps(report, "hold")]
    assert [word in why for word, why in zip(["faulty", "MIG", "Prohibited", "exclusive"], reasons, strict=True)] == [
        True
    ] * 4
    assert [gpu["total_mib"] for gpu in report["hosts"][0]["gpus"]] == [None, *[24564] * 4]


def test_a_missing_secret_holds_only_its_pool(lab, ctl):
    host = lab.add()
    ctl.write(host, pools={"needy": pool("--needy", secrets=["DATABASE_URL"]), "free": pool("--free")})
    said = ctl("top-up", status=1).stderr
    assert "DATABASE_URL was not found (keyring: none is available here; file: not set; env: not set)" in said
    assert "fleetctl secret set DATABASE_URL --store file" in said
    assert [worker.argv[-1] for worker in host.workers()] == ["--free"] * 2
    assert host.layout() == {"0": ["nc-048a", "nc-048b"]}


def test_a_failed_listing_is_no_empty_fleet(lab, ctl, provider):
    own, rented = lab.add_many(["nc-001", "nc-002"])
    provider.serve_vast([vast_row(rented)])
    ctl.write(own, sources=[{"type": "vast", "url": provider.url}], encode=pool())
    said = ctl("top-up", status=1, env={"VAST_API_KEY": KEY + "-stale"}).stderr
    assert (
        "the API key was refused (HTTP 404: Invalid user key)" in said and "correct the variable VAST_API_KEY" in said
    )
    assert (len(own.workers()), rented.workers()) == (2, [])
    # The worker may be on a host that the listing would have named, so this is no usage error.
    ctl("stop", "nc-002a", status=1, env={"VAST_API_KEY": "wrong"})


@pytest.mark.parametrize(
    ("command", "status", "last_words"),
    [
        ("pyhton3 worker.py", 127, "pyhton3: command not found"),
        ("nohup python3 worker.py &", 0, "must stay in the foreground"),
        ("python3 wroker.py", 2, "can't open file"),
        ("python3 worker.py --vram 99999", 1, "CUDA out of memory"),
    ],
)
def test_a_mistyped_command_is_a_failed_start_with_the_end_of_its_log(lab, ctl, command, status, last_words):
    host = lab.add()
    ctl.write(host, encode=pool(command=command, settle="1m"))
    done = ctl("top-up", status=1)
    assert f"exited with status {status}" in done.stderr and last_words in done.stderr
    assert ("PATH was /" in done.stderr) is (status == 127)
    assert "2 failed to start" in done.stdout
    ctl.write(host, encode=pool())
    # A keeper that happens to be in the middle of a retry is left alone, and replaced by a later top-up.
    until(lambda: ctl("top-up", status=None) and host.layout() == {"0": ["nc-048a", "nc-048b"]})


def test_a_bad_inventory_gives_file_and_line_before_any_connection(lab, ctl):
    host = lab.add()
    text = f"hosts: ['127.0.0.1:{host.port}']\npools:\n  encode:\n    command: x\n    per_gpus: 4\n"
    (ctl.folder / "inventory.yaml").write_text(text)
    said = ctl("top-up", status=2).stderr
    assert "inventory.yaml:5: unknown key `per_gpus`" in said and "did you mean `per_gpu`?" in said
    assert codes(ctl.json("top-up", status=2)) == [(None, "inventory")]
    assert "Connection" not in host.sshd_log()


def test_a_missing_workdir_and_a_host_without_gpus_are_shortfalls(lab, ctl):
    bare, cpu = lab.add("nc-001"), lab.add("nc-002", gpus=[])
    bare.run("rm -r /srv/app")
    ctl.write(bare, cpu, encode=pool())
    assert codes(ctl.json("top-up", status=1)) == [("nc-001", "no_workdir"), ("nc-002", "no_gpu")]


def test_on_a_full_disk_nothing_starts_and_workers_can_still_be_seen_and_stopped(lab, ctl):
    host = lab.add(late="mount -t tmpfs -o size=1m tmpfs /root")
    ctl.write(host, encode=pool("--every 0.01", per_gpu=1))
    ctl("top-up")
    pid = until(lambda: host.worker("nc-048a")).pid
    host.run("rm -r /root/.cache; cat /dev/zero >/root/filler || true")
    ctl.write(host, encode=pool("--every 0.01", per_gpu=2))
    assert codes(ctl.json("top-up", status=1)) == [("nc-048", "disk_full")]
    assert [worker.pid for worker in host.workers()] == [pid]
    assert "processed" in ctl("logs", "nc-048a").stdout
    assert states(ctl.json("stop", "nc-048a")) == {"nc-048a": "stopped"}
    assert host.workers() == []


def test_a_record_of_a_newer_format_is_refused(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(per_gpu=1))
    ctl("top-up")
    record = host.state("workers/nc-048a.json")[0]
    record.write_text(record.read_text().replace('"version": 1', '"version": 2'))
    ctl.write(host, encode=pool())
    assert "format 2" in ctl("top-up", status=1).stderr
    assert len(host.workers()) == 1


async def test_a_bug_that_one_host_brings_out_costs_only_that_host(lab, ctl, monkeypatch):
    hosts = lab.add_many(["nc-001", "nc-002"])
    ctl.write(*hosts, encode=pool())
    plan = reconcile.plan

    def faulty(pools, host, *more):
        return {}["FAKE-SECRET"] if host.name == "nc-001" else plan(pools, host, *more)

    monkeypatch.setattr(reconcile, "plan", faulty)
    async with Fleet() as fleet:
        report = (await fleet.top_up()).to_dict()
    assert codes(report) == [("nc-001", "internal")] and "FAKE-SECRET" not in str(report)
    assert "KeyError at test_failures.py" in report["errors"][0]["message"]
    assert acted(report, "start") == ["nc-002a", "nc-002b"]


async def test_a_start_is_awaited_behind_other_staggered_starts_and_fails_if_it_never_begins(lab, ctl, monkeypatch):
    host = lab.add()
    keys = {"per_gpu": 1, "stop_timeout": 1}
    ctl.write(host, pools={"slow": pool(stagger=10, **keys | {"per_gpu": 2}), "next": pool("--x", stagger=0.1, **keys)})
    monkeypatch.setattr(apply, "_SPARE_WAIT_S", 5)
    ctl.start("top-up", "--pool", "slow")
    until(lambda: len(host.keepers()) == 2)
    async with Fleet() as fleet:
        report = (await fleet.top_up(pool="next")).to_dict()
        assert (codes(report), states(report)["nc-048c"]) == ([], "running")

    ctl.write(host, pools={"next": pool("--x", stagger=2, **keys | {"per_gpu": 3})})
    async with Fleet() as fleet:
        topping_up = asyncio.create_task(fleet.top_up())
        keeper = await asyncio.to_thread(until, lambda: host.keepers().get("nc-048e"))
        host.kill(keeper, signal_name="STOP")
        (error,) = [error for error in (await topping_up).to_dict()["errors"] if error["code"] == "start_failed"]
    assert (error["worker"], error["message"]) == ("nc-048e", "a worker's command has not begun to run")
