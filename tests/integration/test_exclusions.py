"""`!` in selectors, on OpenSSH hosts."""

import asyncio

from fleetctl import Fleet
from tests.driver import acted, job_of, pool
from tests.integration.test_rollout import pids


def test_excluded_hosts_and_workers_are_spared_and_a_mistyped_exclusion_changes_nothing(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002"])
    ctl.write(*hosts, encode=pool())
    assert acted(ctl.json("top-up", "!nc-002"), "start") == ["nc-001a", "nc-001b"]
    assert "did you mean !nc-002?" in ctl("top-up", "!nc002", status=2).stderr
    assert hosts[1].workers() == []
    ctl("top-up")
    before = pids(*hosts)
    for words in (["stop"], ["restart"], ["drain"]):
        assert "the exclusion !nc-02" in ctl(*words, "!nc-02", status=2).stderr
    ctl("exec", "!nc-02", "--", "touch /srv/app/touched", status=2)
    assert pids(*hosts) == before and not any(host.path("/srv/app/touched").exists() for host in hosts)

    assert acted(ctl.json("stop", "nc-001a", "nc-002a", "!nc-002"), "stop") == ["nc-001a"]
    assert acted(ctl.json("top-up", "!nc-001a"), "start") == []
    assert acted(ctl.json("restart", "!nc-001", "!nc-002b"), "start") == ["nc-002a"]
    assert [name for name, pid in pids(*hosts).items() if before[name] == pid] == ["nc-001b", "nc-002b"]
    assert {event["host"] for event in ctl.json("events", "!nc-001")["events"]} == {"nc-002"}

    async def names():
        async with Fleet(ctl.folder / "inventory.yaml") as fleet:
            return [worker.name for host in (await fleet.ps("!nc-001", "!nc-002a")).hosts for worker in host.workers]

    assert asyncio.run(names()) == ["nc-002b"]


def test_pools_jobs_and_task_logs_take_exclusions(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002"])
    job = {"command": "echo ran {n}", "each": {"n": [1, 2]}, "hosts": ["!nc-002", "!tag:repair"]}
    ctl.write(*hosts, encode=pool(per_gpu=1, hosts=["!nc-001", "!tag:repair"]), jobs={"j": job})
    note = "the exclusion !tag:repair matches no host, so it spares none."
    report = ctl.json("top-up")
    assert acted(report, "start") == ["nc-002a"] and f"In encode, {note}" in report["notes"]
    report = ctl.json("run", "j")
    assert [task["host"] for task in job_of(report)["tasks"]] == ["nc-001"] * 2 and f"In j, {note}" in report["notes"]
    said = ctl("logs", "j", "!j.0").stdout
    assert "ran 2" in said and "ran 1" not in said


def test_nothing_is_changed_by_an_excluded_tag_while_a_source_that_may_give_it_fails(lab, ctl):
    host, other = lab.add(), {"name": "other", "address": "127.0.0.1", "port": 1, "tags": ["prod"]}
    ctl.write(host, other, encode=pool(), sources=[{"type": "command", "command": "false", "tags": ["prod"]}])
    assert "may have the excluded tag:prod" in ctl("top-up", "!tag:prod", status=1).stderr
    assert not host.workers()
    assert [found["name"] for found in ctl.json("ps", "!tag:prod", status=1)["hosts"]] == [host.name]
