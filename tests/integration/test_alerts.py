"""Each problem is told once, and reaches a service within its limits."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from fleetctl import inventory
from fleetctl.events import notifications
from fleetctl.secrets import Secrets
from fleetctl.store import history
from fleetctl.store.history import Event
from tests.driver import pool
from tests.lab import L40S, RTX_4090

NOTIFY = {"command": "cat >>told"}
NO_A, NO_B = (f"nc-048: the folder /srv/{name} does not exist" for name in "ab")


def news(ctl, *options):
    """What one pass tells."""
    (ctl.folder / "told").write_text("")
    ctl("rebalance", *options, status=None)
    return (ctl.folder / "told").read_text().splitlines()[1:]


def two_pools(ctl, host, **sections):
    pools = {name: pool(command=f"sleep 1000 # {name}", workdir=f"/srv/{name}", per_gpu=1) for name in "ab"}
    ctl.write(host, notify=NOTIFY, pools=pools, **sections)


def test_each_pools_problem_is_told_once_whatever_the_passes_select(lab, ctl):
    host = lab.add(gpus=[RTX_4090, L40S])
    two_pools(ctl, host)
    assert news(ctl) == [f"{NO_A} (pool a)", f"{NO_B} (pool b)"]
    host.path("/srv/b").mkdir()
    for options in (["--pool", "b"], ["--pool", "a"], ["nc-048a"], []):
        assert news(ctl, *options) == []
    ctl.write(host, notify=NOTIFY, pools={"a": pool(workdir="/srv/a", per_gpu={"L40S": 1, "4090": 0})})
    for model in ("4090", "L40S"):
        assert news(ctl, "--gpu", model) == []
    ctl.write(host, notify=NOTIFY, pools={"a": pool(workdir="/srv/a", per_gpu=0)})
    assert news(ctl, "--gpu", "L40S") == []
    two_pools(ctl, host)
    assert news(ctl, "--pool", "a") == [f"{NO_A} (pool a)"]


def test_a_problem_that_release_0_1_0_stored_is_neither_repeated_nor_hides_another(lab, ctl):
    def as_the_release_left_it():
        with history.opened(ctl.folder / "inventory.yaml") as journal:
            stored = [("nc-048", "problem no_workdir"), ("", "problem source source command")]
            journal.change_conditions(stored, journal.conditions())
            journal.add([Event(0, "problem", "nc-048", None, NO_B), Event(0, "problem", None, None, failed(4))])

    def failed(status):
        return f"source command: the command exited with status {status}"

    host = lab.add()
    two_pools(ctl, host, sources=[{"type": "command", "command": f"exit {status}"} for status in (3, 4)])
    as_the_release_left_it()
    assert [news(ctl), news(ctl)] == [[failed(3), f"{NO_A} (pool a)"], []]
    two_pools(ctl, host)
    as_the_release_left_it()
    assert [news(ctl, "--pool", name) for name in "aba"] == [[f"{NO_A} (pool a)"], [], []]
    # With one pool there is no doubt whose it was, even if the message has changed since.
    ctl.write(host, notify=NOTIFY, pools={"a": pool(workdir="/srv/c")})
    as_the_release_left_it()
    assert news(ctl) == []


@pytest.fixture
def deliver(provider, monkeypatch):
    """Queues messages and delivers them. Returns the problem, and the waits, none of which takes time."""
    waits = []

    async def sleep(seconds):
        waits.extend(filter(None, [seconds]))

    async def run(*messages):
        waits.clear()
        with history.opened(spec.path) as journal:
            journal.post(Event(0, "problem", "h", None, message) for message in messages)
        return await notifications.deliver(spec, Secrets(spec.secret_stores, Path())), waits

    monkeypatch.setattr(notifications, "asyncio", SimpleNamespace(sleep=sleep, timeout=asyncio.timeout))
    monkeypatch.setenv("URL", provider.url)
    notify = {"webhook": {"secret": "URL", "format": "ntfy"}}
    Path("inventory.yaml").write_text(json.dumps({"hosts": ["a"], "secret_stores": ["env"], "notify": notify}))
    spec = inventory.load()
    return run


async def test_a_message_in_chinese_fits_ntfys_limit_in_bytes(provider, deliver):
    await deliver(*["显存不足" * 25] * 30)
    (request,) = provider.requests
    assert 3500 < len(request.body) < 4096 and request.body.decode().endswith("more; see fleetctl events")


LIMITS = {
    "Slack": ([{"headers": {"Retry-After": "2"}}], [2], True),
    "Discord": ([{"headers": {"Retry-After": "1"}, "body": {"retry_after": 1.5, "code": 0}}], [1.5], True),
    "ntfy": ([{"body": {"code": 42901}}], [5], True),
    "ntfy's daily quota": ([{"body": {"code": 42908}}], [], False),
    "no end": ([{"headers": {"Retry-After": "soon"}}] * 9, [5, 5], False),
    "too long in all": ([{"headers": {"Retry-After": "20"}}] * 9, [20], False),
}


@pytest.mark.parametrize(("replies", "expected", "delivered"), LIMITS.values(), ids=LIMITS)
async def test_a_rate_limit_is_waited_for_within_bounds(provider, deliver, replies, expected, delivered):
    provider.script = [{"status": 429, "body": "", **reply} for reply in replies]
    problem, waits = await deliver("down")
    assert (waits, problem is None, len(provider.requests)) == (expected, delivered, len(expected) + 1)
    with history.opened(Path("inventory.yaml")) as journal:
        assert bool(journal.unsent()) is not delivered


async def test_a_long_rate_limit_is_obeyed_by_the_next_pass_too(provider, deliver):
    provider.script = [{"status": 429, "body": "", "headers": {"Retry-After": "3600"}}]
    for _ in range(2):
        problem, waits = await deliver("down")
        assert "asked for a pause" in problem.message and waits == []
    assert len(provider.requests) == 1
