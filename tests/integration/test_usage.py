"""The release hold, and the look at whether a host is in use, over OpenSSH."""

import asyncio
import contextlib
import subprocess

import pytest

from fleetctl import inventory
from fleetctl.remote import copy
from fleetctl.remote.client import AgentClient
from fleetctl.remote.launch_spec import setup_spec
from fleetctl.remote.pool_description import view_of
from fleetctl.remote.pull_folder import PullFolder
from fleetctl.secrets import Secrets
from fleetctl.sources import list_hosts
from fleetctl.transport.channel import Refused
from fleetctl.transport.connections import Connections
from tests.driver import codes, pool, steps
from tests.lab import until


@contextlib.asynccontextmanager
async def connected():
    """The agent of the inventory's only host. Its view names no pool."""
    loaded, connections = inventory.load(None), Connections()
    (host,) = (await list_hosts(loaded, Secrets((), loaded.path.parent), {})).hosts
    try:
        async with connections.visit(host) as channel:
            yield AgentClient(channel, view_of(host, ()))
    finally:
        await connections.close()


async def look(agent, count=True, busy=False):
    async with agent.lock(count) as lock:
        usage = await lock.usage(count, busy)
        assert lock.held == count
        return usage


async def look_until(agent, phrase=None):
    """Wait for a use that has this phrase, or else for none at all."""
    for _ in range(60):
        usage = await look(agent)
        if any(phrase in use for use in usage.uses) if phrase else not usage.uses:
            return usage
        await asyncio.sleep(0.2)  # Others need the host lock too.
    raise AssertionError(usage)


async def hold(agent, token, lasts_s):
    async with agent.lock() as lock:
        await lock.set_release_hold(token, lasts_s)


async def test_nothing_starts_under_the_hold(lab, ctl):
    host = lab.add()
    ctl.write(host, encode=pool(per_gpu=1, setup="true"))
    async with connected() as agent:
        await hold(agent, "mine", 600)
    assert "being released" in steps(ctl.json("top-up", status=None), "hold")[0]["reason"]
    assert "being released" in ctl("exec", "--", "touch /tmp/ran", status=1).output
    assert codes(ctl.json("push", "inventory.yaml", "/tmp/ran", status=1)) == [(host.name, "releasing")]
    ctl("pull", "/srv/app/worker.py", "got")
    async with connected() as agent:
        loaded = inventory.load(None)
        spec = setup_spec(loaded.pools[0], loaded.hosts[0], [])
        async with agent.lock() as lock:
            assert lock.snapshot.release_hold == "mine"
            assert (await lock.start_tasks([spec]))["encode"].code == "releasing"
        async with agent.lock() as lock:
            nothing = {"stops": [], "resumed": [], "awaited": [], "notes": [], "wait_s": 5, "must_stay": False}
            assert (await lock.apply({**nothing, "starts": [spec]}))["encode"].problem.code == "releasing"
        for attempt in (
            lambda lock: lock.set_release_hold("other", 0),
            lambda lock: lock.set_tuning("other", True),
            lambda lock: lock.reserve({"pid": 1, "title": "run", "pool": "run", "vram_mib": None, "gpus": []}),
            lambda _: agent.set_up(spec, [], 5),
        ):
            async with agent.lock() as lock:
                with pytest.raises(Refused) as refusal:
                    await attempt(lock)
            assert refusal.value.code == "releasing"
        before = await look(agent)
        assert not before.has_run and not host.path("/tmp/ran").exists()
    host.reboot()
    async with connected() as agent:
        after = await look(agent)
        assert after.started != before.started and (after.idle_s, after.gap_s) == (0, None)
        await hold(agent, "other", 0.001)
        await asyncio.sleep(0.01)
        await hold(agent, "third", 600)
        await hold(agent, "third", 0)
        assert (await agent.observe()).release_hold is None


async def test_our_own_work_is_a_use_and_restarts_the_count(lab, ctl, tmp_path):
    host = lab.add(env={"CONTAINER_ID": "77"})
    ctl.write(host, encode=pool(per_gpu=1), jobs={"sweep": {"command": "until rm /tmp/go; do sleep 0.1; done; false"}})
    async with connected() as agent:
        first = await look(agent, count=False)
        assert (first.uses, first.has_run, first.instance, host.state("release")) == ((), False, "vast-77", [])
        ctl("top-up")
        assert (await look_until(agent, "the worker nc-048a is running")).idle_s is None
        ctl("stop", "nc-048a")
        job = ctl.start("run", "sweep")
        assert "the job sweep is under way" in (await look_until(agent, "the task sweep")).uses
        host.run("touch /tmp/go")
        assert job.wait(60) == 1 and host.state("jobs/*")
        assert (await look_until(agent)).has_run

        await hold(agent, "mine", 600)
        host.run("head -c 5M /dev/zero >/tmp/out")
        await copy.fetch(agent, "/tmp/out", PullFolder(tmp_path / "collected", None), False, print)
        await hold(agent, "mine", 0)
        later = await look(agent)
        assert later.idle_s >= later.gap_s > 0
        for command in (("pull", "/tmp/out", "got"), ("push", "got", "/tmp/back")):
            ctl(*command)
            assert (await look(agent)).idle_s in (0, None)
            await look_until(agent)
        running = ctl.start("exec", "--", "until rm /tmp/go; do sleep 0.1; done")
        await look_until(agent, "an `exec` is running")
        host.run("touch /tmp/go")
        assert running.wait(60) == 0
        await look_until(agent)
        assert (await look(agent, busy=True)).idle_s is None and (await look(agent)).idle_s == 0


async def test_what_others_do_is_a_use(lab, ctl, python38):
    host = lab.add(early=f"mount --bind {python38} /mnt")
    ctl.write(host, ssh={"python": "/mnt/bin/python3.8"})
    host.run('python3 -c \'import pty; pty.spawn(["sleep", "inf"])\' >/dev/null 2>&1 &')
    async with connected() as agent:
        await look_until(agent)
        host.set_card(0, used=3277)
        assert (await look(agent)).uses == ("GPU 0 holds 3.2 GiB",)
        host.set_card(0, used=0)
        for script, phrase in (
            ("until [ -e /tmp/end ]; do :; done", "is using the CPU"),
            ("until [ -e /tmp/end ]; do head -c 1M /dev/zero; sleep 0.1; done", "is moving data"),
        ):
            host.by_hand(f"sh -c '{script}; rm /tmp/end'")
            await look_until(agent, phrase)
            host.run("touch /tmp/end")
            until(lambda: not host.path("/tmp/end").exists())
        options = ["-F", "none", "-o", "UserKnownHostsFile=/dev/null", "-o", "StrictHostKeyChecking=no"]
        login = ["ssh", "-tt", *options, "-i", lab.key, "-p", str(host.port), "root@127.0.0.1"]
        with subprocess.Popen(login, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as shell:
            try:
                await look_until(agent, "someone is logged in at pts/")
            finally:
                shell.kill()
        await look_until(agent)
        host.run("cd ~/.local/state/fleetctl/hosts/* && mkdir jobs && echo { >jobs/x.json")
        assert (await look_until(agent, "x.json is damaged")).idle_s is None
