"""A host that stops its own rental with no controller, against a stand-in for Vast on loopback."""

import json

import pytest

from fleetctl.model import SelfStop
from fleetctl.transport.channel import Refused
from tests.driver import pool
from tests.integration.test_usage import connected
from tests.lab import until
from tests.lab.provider import KEY, instance_key, vast_row

INSTANCE = "vast-9000048"
OWN = {"CONTAINER_ID": "9000048", "CONTAINER_API_KEY": instance_key(9000048), "VAST_API_KEY": KEY}


def watchers(host):
    return [p.pid for p in host.processes() if p.argv[0] == "fleetctl-watch" and p.parent == 1]


def logged(host, words):
    until(lambda: any(words in log.read_text() for log in host.state("logs/release+self_stop.log")), 60)


async def test_only_its_owner_changes_the_one_watcher(lab, ctl, provider):
    host = lab.add(env=OWN)
    ctl.write(host)
    async with connected() as agent:
        for after_s in (600, 900, 900):
            await agent.set_self_stop("mine", after_s, INSTANCE, provider.url)
        await agent.set_self_stop("other", None, INSTANCE, provider.url)
        with pytest.raises(Refused, match="another inventory"):
            await agent.set_self_stop("other", 1, INSTANCE, provider.url)
        with pytest.raises(Refused, match="it is vast-9000048, and not vast-7"):
            await agent.set_self_stop("mine", 1, "vast-7", provider.url)
        assert (await agent.observe()).self_stop == SelfStop("mine", 900)
    logged(host, "nothing of fleetctl's has run here")
    until(lambda: len(watchers(host)) == 1)
    async with connected() as agent:
        await agent.set_self_stop("mine", None, INSTANCE, provider.url)
        until(lambda: not watchers(host))
        await agent.set_self_stop("mine", 900, INSTANCE, provider.url)
    host.env = {name: value for name, value in OWN.items() if name != "CONTAINER_API_KEY"}
    host.reboot()
    async with connected() as agent:
        assert (await agent.observe()).self_stop is None
        with pytest.raises(Refused, match="no CONTAINER_API_KEY"):
            await agent.set_self_stop("mine", 1, INSTANCE, provider.url)
    assert not provider.requests


async def test_an_idle_host_stops_itself_through_a_refusal_and_a_lost_reply(lab, ctl, provider, python38):
    host = lab.add(env=OWN, early=f"mount --bind {python38} /mnt")
    command = "until [ -e /tmp/end ]; do sleep 0.2; done"
    ctl.write(host, ssh={"python": "/mnt/bin/python3.8"}, encode=pool(per_gpu=1, command=command))
    rows = [vast_row(host)]
    provider.rent_vast(rows)
    refusal = {"status": 200, "body": {"success": False, "error": "invalid_args", "msg": OWN["CONTAINER_API_KEY"]}}
    failures, vast = [refusal, {"lost": True}], provider.answer

    def answer(request):
        assert host.state("release/hold.json")
        # Draining keeps the watcher from trying again, while the test sees what became of the hold.
        (host.state("release")[0].parent / "drained").touch()
        return failures.pop(0) if failures else vast(request)

    provider.answer = answer
    ctl("top-up")
    async with connected() as agent:
        await agent.set_self_stop("mine", 1, INSTANCE, provider.url)
    logged(host, "it is in use: the worker nc-048a is running")
    assert not provider.requests
    host.run("touch /tmp/end")
    for words, keeps_hold in (("the stop failed (status 200, invalid_args)", False), ("may have failed", True)):
        logged(host, words)
        assert bool(host.state("release/hold.json")) == keeps_hold
        host.state("drained")[0].unlink()
    logged(host, "Vast has accepted the stop")
    assert rows[0]["intended_status"] == "stopped" and host.state("release/hold.json")
    assert provider.changes == [("PUT", "/api/v0/instances/9000048/")] * 3
    assert {request.headers["Authorization"] for request in provider.requests} == {f"Bearer {instance_key(9000048)}"}
    assert json.loads(provider.requests[-1].body) == {"state": "stopped"}
    assert not host.run("grep -rl FAKE-SECRET ~ /tmp || true")
    assert not [process for process in host.processes() if "FAKE-SECRET" in " ".join(process.argv)]
