"""What can go wrong between the decision to release a rental and the call, and bills that go on with nobody told."""

import asyncio
import contextlib

import pytest

from fleetctl.model import Rental
from fleetctl.releasing import hold
from fleetctl.releasing.calling import Caller
from fleetctl.releasing.looking import Looker
from fleetctl.store.releases import Pending, PendingReleases
from tests.integration.test_release import COLLECT, FINISHING, Rented, call, quick_provider, releases
from tests.lab.provider import vast_row

__all__ = ["quick_provider"]


@pytest.fixture
def rented(lab, ctl, provider):
    return Rented(lab, ctl, provider)


def before_the_last_look(monkeypatch, act):
    usual = Looker.forget_jobs
    monkeypatch.setattr(Looker, "forget_jobs", lambda self: (act(), usual(self)))


async def until_a_policy_acts():
    for _ in range(30):
        steps = (await call("rebalance")).hosts[0].steps
        if found := [s.reason for s in steps if s.action == "release" or s.reason.startswith("not released")]:
            return found[0]
    raise AssertionError("the host never became idle")


async def test_a_glob_fetches_dot_files_and_a_last_moment_file_keeps_the_rental(rented, ctl, provider, monkeypatch):
    host = rented.add()
    rented.write({"collect": {"from": "/srv/app/out/*", "to": "results"}})
    host.run("mkdir /srv/app/out; cd /srv/app/out; echo a >a; echo b >.state")
    before_the_last_look(monkeypatch, lambda: host.run("echo late >/srv/app/out/late"))

    report = await call("release", "nc-048", destroy=True, force=True)

    assert not provider.changes and "has changed since it was fetched" in releases(report)[0][1]
    assert (ctl.folder / "results/nc-048-9000048/.state").read_text() == "b\n"


async def test_outputs_are_not_safe_on_the_rental_itself(ctl, provider, monkeypatch):
    provider.rent_vast([{"id": 7, "actual_status": "running"}])
    monkeypatch.setenv("CONTAINER_ID", "7")
    monkeypatch.setenv("VAST_URL", provider.url)
    monkeypatch.setenv("HOME", str(ctl.folder))
    (ctl.folder / "out").write_text("the only copy")
    idle = {"collect": {"from": str(ctl.folder / "out"), "to": "results"}}
    ctl.write({"name": "box", "address": "local", "rental": {"provider": "vast", "id": 7}, "idle": idle})

    report = await call("release", "box", destroy=True, force=True)

    assert not provider.changes and "runs on the rental itself" in releases(report)[0][1]


async def test_the_hold_is_renewed_while_other_hosts_have_their_turn(rented, monkeypatch):
    rented.add()
    rented.write()
    renewed, change, turn = asyncio.Event(), hold.change, Caller.turn

    async def note_change(*arguments):
        await change(*arguments)
        renewed.set()

    @contextlib.asynccontextmanager
    async def turn_after_a_renewal(*arguments):
        renewed.clear()
        await asyncio.wait_for(renewed.wait(), 20)
        async with turn(*arguments):
            yield

    monkeypatch.setattr(hold, "_RENEW_EVERY_S", 0.05)
    monkeypatch.setattr(hold, "change", note_change)
    monkeypatch.setattr(Caller, "turn", turn_after_a_renewal)
    assert releases(await call("release", "nc-048", force=True)) == [(True, "stopped: asked for")]


@pytest.mark.parametrize(("changed", "reason"), [("inventory", "has been edited"), ("backlog", "short of its target")])
async def test_a_policy_heeds_what_changes_while_it_fetches(rented, ctl, provider, monkeypatch, changed, reason):
    rented.add()
    idle, left = {"after": "0.1s", "action": "destroy", "collect": COLLECT}, ctl.folder / "left"
    rented.write(idle, encode=FINISHING)
    ctl("top-up")
    left.write_text("0")
    encode = {**FINISHING, "backlog": {"command": "cat left"}}
    rented.write(idle, encode=encode)
    monkeypatch.setattr("fleetctl.releasing.looking._BACKLOG_FRESH_S", 0)
    changes = {"inventory": lambda: rented.write(encode=encode), "backlog": lambda: left.write_text("5")}
    turn = Caller.turn
    monkeypatch.setattr(Caller, "turn", lambda *arguments: (changes[changed](), turn(*arguments))[1])

    assert reason in await until_a_policy_acts() and not provider.changes


async def test_someone_is_told_of_a_bill_that_goes_on(rented, ctl):
    host = rented.add()
    rented.rows.append(vast_row(host, "nc-049", id=9000049, actual_status="offline"))
    rented.write({"action": "stop"}, encode=FINISHING, notify={"command": "cat >>told"})
    ctl("top-up")
    host.run("cd /srv/app; cp worker.py notebook.py")
    host.by_hand("python3 notebook.py --worker-id forgotten --vram 5000 --say other")
    call_made = {"action": "stop", "account": "", "url": rented.provider.url, "token": "t", "at": 0}
    pending = Pending(host="nc-049", rental=Rental("vast", "9000049"), **call_made)
    PendingReleases(ctl.folder / "inventory.yaml").put(pending)
    (told := ctl.folder / "told").touch()

    for _ in range(10):
        await call("rebalance")
        if "all finished" in told.read_text():
            break

    assert "its workers have all finished, but it is in use" in told.read_text()
    assert "nc-049: it was to be released" in told.read_text()
