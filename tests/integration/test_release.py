"""`release` and idle policies on OpenSSH hosts. The provider is a simulated server, which halts a host that it ends."""

import json
import os
import shutil
import subprocess
import time

import pytest

from fleetctl import Fleet, files
from fleetctl.inventory.schema import ProviderSource
from fleetctl.providers.registry import Accounts
from tests.driver import FLEETCTL, codes, pool, steps
from tests.lab import until
from tests.lab.provider import KEY, instance_key, vast_row

FINISHING = pool("--seconds 0 --touch out/{worker}", per_gpu=1)
COLLECT = {"from": "/srv/app/out", "to": "results"}


@pytest.fixture(autouse=True)
def quick_provider(monkeypatch):
    monkeypatch.setenv("VAST_API_KEY", KEY)
    monkeypatch.setattr("fleetctl.providers.client.REQUEST_INTERVAL_S", 0.001)


class Rented:
    def __init__(self, lab, ctl, provider):
        self.lab, self.ctl, self.provider, self.rows, self.hosts = lab, ctl, provider, [], {}
        provider.rent_vast(self.rows, lambda row: self.hosts[row["id"]].halt())

    def add(self, name="nc-048", **options):
        host = self.lab.add(name, **options)
        self.rows.append(vast_row(host))
        self.hosts[self.rows[-1]["id"]] = host
        return host

    def write(self, idle=None, **sections):
        source = {"type": "vast", "url": self.provider.url, "name_from": r"nc-\d+", "idle": idle}
        self.ctl.write(sources=[source], **sections)

    def on_call(self, reply):
        """`reply` gets each request that changes something, and a function that gives the usual reply."""
        usual = self.provider.answer
        self.provider.answer = lambda r: usual(r) if r.method == "GET" else reply(r, lambda: usual(r))


@pytest.fixture
def rented(lab, ctl, provider):
    return Rented(lab, ctl, provider)


async def call(method, *arguments, **options):
    """In this process, where the provider is asked without pauses."""
    async with Fleet() as fleet:
        return await getattr(fleet, method)(*arguments, **options)


def errors(report):
    return [error.code for error in report.errors]


def releases(report):
    return [(step.ok, step.reason) for host in report.hosts for step in host.steps if step.action == "release"]


def test_rebalance_alone_fetches_and_stops_exactly_the_hosts_whose_work_has_ended(rented, ctl, provider):
    kept, done, busy, unreadable = (rented.add(f"nc-0{number}") for number in (47, 48, 49, 50))
    idle = {"after": "1s", "action": "stop", "collect": COLLECT, "keep": 1}
    rented.write(idle, encode={**FINISHING, "hosts": ["nc-04*", "nc-050"]}, notify={"command": "cat >>told"})
    ctl("top-up")
    done.run("head -c 30000000 /dev/urandom >/srv/app/out/large")
    large = done.path("/srv/app/out/large").read_bytes()
    busy.by_hand("python3 worker.py --worker-id colleague --vram 5000 --say other")
    unreadable.set_card(0, health="lost")
    rented.add("nc-051")

    until(lambda: ctl("rebalance", status=1) and provider.changes, 120)
    until(lambda: ctl("rebalance", status=1) and "nc-051" in (ctl.folder / "told").read_text())

    assert provider.changes == [("PUT", "/api/v0/instances/9000048/")]
    fetched = ctl.folder / "results/nc-048-9000048/out"
    assert (fetched / "nc-048a").read_text() == "done\n" and (fetched / "large").read_bytes() == large
    assert [path.name for path in (ctl.folder / "results").iterdir()] == ["nc-048-9000048"]
    assert [e["host"] for e in ctl.json("events")["events"] if e["kind"] == "release"] == ["nc-048"]
    told = (ctl.folder / "told").read_text()
    assert "stopped: idle for" in told and "nothing of ours has run there" in told and kept.name not in told


def test_with_self_stop_a_host_ends_its_own_bill_and_a_kept_one_gets_no_watcher(rented, ctl, provider):
    keys = ({"CONTAINER_ID": f"90000{n}", "CONTAINER_API_KEY": instance_key(f"90000{n}")} for n in (47, 48))
    _, host = (rented.add(f"nc-0{env['CONTAINER_ID'][-2:]}", env=env) for env in keys)
    waiting = pool(command="tail -F /tmp/end 2>/dev/null | head -1", per_gpu=1, strict=False)

    def changed(idle):
        rented.write(idle, encode=waiting)
        return [
            (h["name"], s["reason"])
            for h in ctl.json("rebalance")["hosts"]
            for s in h["steps"]
            if s["action"] == "self_stop"
        ]

    idle = {"after": "2s", "action": "stop", "keep": 1, "self_stop": True}
    assert changed(idle) == [("nc-048", "it stops itself once idle for 2s")]
    assert changed(None) == [("nc-048", "it no longer stops itself")]
    assert len(changed(idle)) == 1 and changed(idle) == [] and not provider.changes
    host.run("yes | head -100 >/tmp/end")
    until(lambda: rented.rows[1]["intended_status"] == "stopped", 90)
    (request,) = (request for request in provider.requests if request.method != "GET")
    assert request.headers["Authorization"] == f"Bearer {instance_key(9000048)}"


def test_in_a_terminal_the_question_stays_readable_and_no_releases_nothing(rented, ctl, provider):
    rented.add()
    rented.write()
    ours, theirs = os.openpty()
    with open(ours, "r+b", buffering=0) as terminal:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        asking = subprocess.Popen([FLEETCTL, "release", "nc-048"], env={**os.environ, "TERM": "xterm"}, **streams)
        os.close(theirs)
        shown = b""
        while not shown.endswith(b"[y/N]: "):
            shown += terminal.read(4096)
        assert b"Listing hosts" not in shown.partition(b"STILL BILLED")[2]
        terminal.write(b"n\n")
        assert asking.wait(60) == 1 and not provider.changes


def test_release_asks_first_refuses_a_host_in_use_and_with_force_stops_its_workers(rented, ctl, provider):
    host = rented.add()
    saving = "trap 'mkdir -p out; echo saved >out/checkpoint; exit' TERM; while sleep 0.1; do :; done"
    rented.write({"collect": COLLECT}, encode=pool(command=saving, per_gpu=1, strict=False))
    ctl("top-up")
    unasked = ctl("release", "nc-048", "--destroy", status=2).stderr
    assert "add --yes" in unasked and "its disk" in unasked and "vast-9000048" in unasked
    ctl("release", "nc-048", "nc-999", "--yes", status=2)
    report = ctl.json("release", "nc-048", "--yes", status=1)
    assert codes(report) == [("nc-048", "in_use")] and report["hosts"][0]["rental"] == {
        "provider": "vast",
        "id": "9000048",
    }
    host.run("mkdir /srv/app/out")
    planned = ctl.json("release", "nc-048", "--force", "--dry-run")
    assert [step["action"] for step in planned["hosts"][0]["steps"]] == ["stop", "collect", "release"]
    assert not provider.changes and ctl.states() == {"nc-048a": "running"}

    report = ctl.json("release", "nc-048", "--force", "--destroy", "--yes")

    assert [(step["ok"], step["reason"]) for step in steps(report, "release")] == [(True, "destroyed: asked for")]
    assert provider.changes == [("DELETE", "/api/v0/instances/9000048/")]
    assert (ctl.folder / "results/nc-048-9000048/out/checkpoint").read_text() == "saved\n"


async def test_even_with_force_a_rental_stays_until_its_outputs_are_safe(rented, ctl, provider):
    host = rented.add()
    rented.write({"collect": COLLECT})

    async def refusal():
        report = await call("release", "nc-048", force=True, destroy=True)
        assert not provider.changes and [ok for ok, _ in releases(report)] == [False]
        return releases(report)[0][1]

    assert "there is no /srv/app/out" in await refusal()
    host.run("cd /srv/app; mkdir out real; echo new >out/a; touch -d 2020-01-01 out/a; ln -s ../real out/link")
    assert "pass over the link /srv/app/out/link" in await refusal()
    assert errors(await call("release", "nc-048", dry_run=True)) == ["collect"]
    assert (ctl.folder / "results/nc-048-9000048/out/a").exists()
    shutil.rmtree(ctl.folder / "results")
    host.run("rm /srv/app/out/link")
    (ctl.folder / "results").write_text("not a folder")
    assert "cannot write" in await refusal()
    (ctl.folder / "results").unlink()

    copy, usual = ctl.folder / "results/nc-048-9000048/out/a", provider.answer
    provider.answer = lambda request: (copy.exists() and host.run("echo late >/srv/app/out/b"), usual(request))[1]
    assert "has changed since it was fetched" in await refusal()
    provider.answer = usual

    # A copy with the right size and time, and the wrong content.
    times = (copy.stat().st_mtime,) * 2
    copy.write_text("old\n")
    os.utime(copy, times)
    assert releases(await call("release", "nc-048")) == [(True, "stopped: asked for")]
    assert copy.read_text() == "new\n" and copy.with_name("b").read_text() == "late\n"

    provider.requests.clear()
    assert "its outputs cannot be fetched" in await refusal()
    again = await call("release", "nc-048")
    assert again.ok and releases(again) == [] and not provider.changes


async def test_a_machine_is_never_released_in_place_of_another(rented, ctl, provider, dead_port):
    plain, other = rented.add("nc-048"), rented.add("nc-049", env={"CONTAINER_ID": "9000049"})
    source = {"type": "vast", "url": provider.url, "label": "none"}
    for entry, why in [
        (plain.entry, "does not list vast-9000050 at the address"),
        (other.entry, "says that it is vast-9000049"),
        ({**plain.entry, "port": dead_port}, "does not list vast-9000050 at the address"),
    ]:
        rented.rows[2:] = [vast_row(other, id=9000050)]
        ctl.write({**entry, "name": "box", "rental": {"provider": "vast", "id": 9000050}}, sources=[source])
        (files.state_folder() / "known_hosts").unlink(missing_ok=True)
        report = await call("release", "box", force=True)
        assert "wrong_instance" in errors(report) and why in releases(report)[0][1]
    assert not provider.changes
    ctl.write({**plain.entry, "rental": {"provider": "vast", "id": 9000048}}, sources=[source])
    assert releases(await call("release", "nc-048")) == [(True, "stopped: asked for")]


async def test_a_refusal_frees_the_host_and_an_unclear_answer_holds_it_until_the_listing_settles_it(rented, provider):
    rented.add()
    rented.write({"after": "1h"}, encode=FINISHING)
    await call("top_up")
    replies = [
        {"status": 200, "body": {"success": False, "msg": "no credit"}},
        {"status": 429, "body": {}},
        {"lost": True},
    ]
    rented.on_call(lambda request, usual: replies.pop(0))

    refused = await call("release", "nc-048")
    assert errors(refused) == ["release_refused"] and "no credit" in refused.errors[0].message
    assert [step.action for step in (await call("top_up")).hosts[0].steps] == ["start"]

    unclear = await call("release", "nc-048")
    assert errors(unclear) == ["release_unconfirmed"] and releases(unclear)[0][0] is None and not replies
    assert [step.action for step in (await call("top_up")).hosts[0].steps] == ["hold"]
    assert releases(await call("rebalance")) == []

    rented.rows[0].update(actual_status="exited", intended_status="stopped")
    assert releases(await call("rebalance")) == [(True, "stopped: asked for earlier")]
    assert releases(await call("rebalance")) == []


async def test_a_waiting_task_a_failed_listing_and_a_sleeping_laptop_keep_a_rental(rented, ctl, provider, monkeypatch):
    host = rented.add()
    job = {"j": {"command": "true", "hosts": ["nc-048"]}}
    rented.write(jobs=job)
    ctl("drain", "nc-048")
    ctl("run", "j", status=1)
    ctl("undrain", "nc-048")
    assert "tasks of the job j could run there" in releases(await call("release", "nc-048"))[0][1]
    ctl("run", "j")

    ctl.write(sources=[{"type": "vast", "url": provider.url}, {"type": "command", "command": "false"}])
    assert errors(await call("release", "*", force=True)) == ["source"]

    rented.write(jobs=job)
    real_time = time.time

    def sleep_for_a_day(request, usual):
        monkeypatch.setattr(time, "time", lambda: real_time() + 86400)
        return {"status": 429, "body": {}}

    rented.on_call(sleep_for_a_day)
    assert "too much time has passed" in releases(await call("release", "nc-048"))[0][1]
    assert len(provider.changes) == 1 and host.processes()


async def test_a_policys_own_command_runs_in_place_of_the_call_and_the_listing_confirms_it(rented, ctl, provider):
    host = rented.add()
    command = {"command": "echo {host} {provider} {id} >ran"}
    rented.write({"after": "0.1s", "action": command, "collect": "none"}, encode=FINISHING)
    usual = provider.answer
    provider.answer = lambda request: ((ctl.folder / "ran").exists() and rented.rows.clear(), usual(request))[1]
    for _ in range(20):
        await call("rebalance", dry_run=True)
        assert not (ctl.folder / "ran").exists()
        if found := releases(await call("rebalance")):
            break
    # The listing lacks it, and it still answers.
    assert [(ok, reason.partition(":")[0]) for ok, reason in found] == [(None, "not confirmed")]
    host.halt()
    assert releases(await call("rebalance")) == [(True, "destroyed: asked for earlier")]
    assert (ctl.folder / "ran").read_text() == "nc-048 vast 9000048\n" and not provider.changes


TERMINATED = {"data": {"terminated_instances": [{"id": "ab1"}]}}
CALLS = [
    ("runpod", "stop", 200, {"id": "ab1"}, "accepted"),
    ("runpod", "destroy", 204, "", "accepted"),
    ("runpod", "stop", 409, {"detail": "locked"}, "refused"),
    ("runpod", "stop", 502, "<html>", "unclear"),
    ("lambda", "destroy", 200, TERMINATED, "accepted"),
    ("lambda", "destroy", 200, {"data": {"terminated_instances": []}}, "refused"),
    ("lambda", "destroy", 200, "<html>", "unclear"),
    ("vast", "destroy", 404, {"error": "no_such_instance"}, "refused"),
    ("vast", "stop", 200, {}, "unclear"),
]
REQUESTS = {
    ("runpod", "stop"): ("POST", "/v2/pods/ab1/action", {"action": "stop"}),
    ("runpod", "destroy"): ("POST", "/v2/pods/ab1/action", {"action": "terminate"}),
    ("lambda", "destroy"): ("POST", "/api/v1/instance-operations/terminate", {"instance_ids": ["ab1"]}),
    ("vast", "stop"): ("PUT", "/api/v0/instances/ab1/", {"state": "stopped"}),
    ("vast", "destroy"): ("DELETE", "/api/v0/instances/ab1/", {}),
}


@pytest.mark.parametrize(("name", "action", "status", "body", "outcome"), CALLS)
async def test_each_providers_call_is_sent_once_and_its_answer_is_read(
    provider, monkeypatch, name, action, status, body, outcome
):
    monkeypatch.setenv(f"{name.upper()}_API_KEY", KEY)
    provider.answer = lambda request: {"status": status, "body": body}
    account = await Accounts(None, {}).account(ProviderSource(type=name, url=provider.url))
    assert (await account.release("ab1", action, lambda: True)).outcome == outcome
    assert [(r.method, r.path, json.loads(r.body)) for r in provider.requests] == [REQUESTS[name, action]]


async def test_a_rental_is_not_destroyed_before_a_job_s_outputs_are_fetched_from_it(rented, ctl):
    host, out = rented.add(), ctl.folder / "out"
    rented.write(jobs={"one": {"command": "mkdir out; echo ran >out/a", "collect": "out"}})
    out.write_text("in the way")
    assert (await call("run", "one")).jobs[0].state == "incomplete"
    assert errors(await call("release", "nc-048", destroy=True)) == ["in_use"]
    assert errors(await call("release", "nc-048", destroy=True, force=True)) == ["file"]
    out.unlink()
    host.halt()
    assert errors(await call("release", "nc-048", destroy=True, force=True))[-1] == "collect"
    host.boot()
    assert (await call("release", "nc-048", destroy=True, force=True)).ok
    assert (out / "a").read_text() == "ran\n"
    assert (await call("run", "one")).jobs[0].state == "done"


async def test_a_forced_release_waits_for_a_task_s_open_output_and_fetches_it_with_no_controller(rented, ctl):
    host = rented.add()
    command = "mkdir out; exec >out/a; echo half; until [ -e go ]; do sleep 0.02; done; echo whole"
    rented.write(jobs={"one": {"command": command, "collect": "out"}})
    run = ctl.start("run", "one")
    until(host.path("/root/out/a").exists)
    run.kill()
    run.wait()
    (error,) = (await call("release", "nc-048", destroy=True, force=True)).errors
    assert "an output of the job one is being written: a" in error.message
    host.path("/root/go").touch()
    until(lambda: not host.keepers())
    assert (await call("release", "nc-048", destroy=True, force=True)).ok
    assert (ctl.folder / "out/a").read_text() == "half\nwhole\n"
