"""The decision to release a rental, as tables, and the inventory's keys for it."""

import pytest
from msgspec.structs import replace

from fleetctl import inventory
from fleetctl.errors import UsageError
from fleetctl.inventory.backlog import Backlog
from fleetctl.inventory.pool import Pool
from fleetctl.model import Collect, Host, IdlePolicy, Rental, Route, Snapshot, Usage
from fleetctl.plan import release
from fleetctl.plan.pools import Goal
from fleetctl.providers import vast
from fleetctl.sources.policies import agreed, with_policy
from tests.unit.test_plan import make_gpu, make_worker

STOP = IdlePolicy(1800, "stop")
VAST = Rental("vast", "7")
IDLE = Usage(uses=(), idle_s=1800, gap_s=300, has_run=True, instance=None, started="boot")


def verdict(policy=STOP, rental=VAST, kept=False, usage=None, snapshot=None, needs=(), doubt=None):
    look = release.Look(Snapshot(gpus=(), **snapshot or {}), replace(IDLE, **usage or {}), needs)
    return release.policy_verdict(Host(name="n1", rental=rental, idle=policy, kept=kept), look, doubt)


VERDICTS = {
    "idle for long enough": ({}, "release", "idle for 30m"),
    "its workers have finished": ({"snapshot": {"workers": (make_worker("a", "finished"),)}}, "release", ""),
    "a second short": ({"usage": {"idle_s": 1799}}, "wait", "of 30m"),
    "no count yet": ({"usage": {"idle_s": None}}, "wait", "of 30m"),
    "the host sees a use": ({"usage": {"uses": ("someone is logged in",)}}, "wait", "logged in"),
    "the controller knows a use": ({"needs": ("the pool p is short of its target",)}, "wait", "short"),
    "another controller is at it": ({"snapshot": {"release_hold": "theirs"}}, "wait", "being released"),
    "kept": ({"kept": True}, "wait", "`keep`"),
    "a listing has failed": ({"doubt": "a listing has failed"}, "wait", "listing"),
    "the default action": ({"policy": IdlePolicy(1800, "notify")}, "notify", "only notifies"),
    "not a rental": ({"rental": None}, "notify", "no provider"),
    "never ours": ({"usage": {"has_run": False}}, "notify", "nothing of ours"),
    "drained": ({"snapshot": {"drained": True}}, "notify", "drained"),
    "a stopped worker": ({"snapshot": {"workers": (make_worker("a", "stopped"),)}}, "notify", "stopped a worker"),
    "a stop on Lambda": ({"rental": Rental("lambda", "a")}, "notify", "cannot stop"),
    "a stop on RunPod with no collect": ({"rental": Rental("runpod", "a")}, "notify", "erases"),
    "a stop on RunPod with collect: none": (
        {"rental": Rental("runpod", "a"), "policy": IdlePolicy(1, "stop", collect=())},
        "release",
        "",
    ),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_a_policy_releases_only_what_is_surely_idle(name):
    facts, action, reason = VERDICTS[name]
    found = verdict(**facts)
    assert found.action == action and reason in found.reason


@pytest.mark.parametrize(
    ("states", "short"),
    [
        ("", True),
        ("finished", True),
        ("finished finished", False),
        ("finished stopped", False),
        ("finished lost", True),
        ("finished failed", True),
    ],
)
def test_a_pool_that_is_short_needs_the_host_whatever_was_selected(states, short):
    workers = tuple(make_worker("ab"[index], state) for index, state in enumerate(states.split()))
    snapshot = Snapshot(gpus=(make_gpu(),), workers=workers, release_hold="ours")
    goal = Goal(pools=("other",), models=("L40S",), only=lambda name: False)
    needs = release.needs_of_pools(
        [Pool(name="p", command="x", per_gpu={"default": 2})], Host(name="n1"), snapshot, goal
    )
    assert needs == ["the pool p is short of its target"] * short


@pytest.mark.parametrize(("left", "need"), [(0, ""), (5, "short"), (None, "unknown")])
def test_a_backlog_keeps_a_host_unless_it_is_known_to_be_empty(left, need):
    pool = Pool(name="p", command="x", per_gpu={"default": 1}, backlog=Backlog(command="y"))
    snapshot = Snapshot(gpus=(make_gpu(),), workers=(make_worker("a", "finished"),))
    needs = release.needs_of_pools([pool], Host(name="n1"), snapshot, Goal(backlogs={"p": left}))
    assert [need in text for text in needs] == [True] * bool(need)


@pytest.mark.parametrize(
    ("listed", "own_id", "same"),
    [
        ([("a", 22)], None, True),
        ([("proxy", 9), ("a", 22)], None, True),
        ([("a", 23)], None, False),
        ([("b", 22)], None, False),
        ([], None, False),
        ([("b", 22)], "vast-7", True),
        ([("a", 22)], "vast-8", False),
    ],
)
def test_the_machine_that_was_checked_must_be_the_instance(listed, own_id, same):
    assert (release.why_not_same(VAST, [Route(*route) for route in listed], [Route("a")], own_id) is None) == same


@pytest.mark.parametrize(
    ("action", "state", "accepted", "misses", "released"),
    [
        ("stop", "stopped", False, 0, True),
        ("stop", "billed", True, 0, False),
        ("stop", "exited", False, 0, False),
        ("stop", "exited", True, 0, False),
        ("stop", None, True, 2, False),
        ("stop", None, True, 3, True),
        ("destroy", "stopped", True, 0, False),
        ("destroy", "gone", False, 0, True),
        ("destroy", None, True, 1, True),
        ("destroy", None, True, 0, False),
        ("destroy", None, False, 2, False),
        ("command", "stopped", False, 0, True),
    ],
)
def test_only_a_listing_shows_a_release(action, state, accepted, misses, released):
    assert release.shows_released(action, state, accepted, misses) == released


@pytest.mark.parametrize("actual", ["stopped", "exited"])
@pytest.mark.parametrize(("intended", "released"), [("stopped", True), ("running", False)])
def test_an_instance_that_vast_means_to_run_again_is_not_released(actual, intended, released):
    state = vast.to_instance({"id": 7, "actual_status": actual, "intended_status": intended}).state
    assert release.shows_released("stop", state, True, 0) == released


@pytest.mark.parametrize(
    ("state", "usage", "kept", "told"),
    [
        ("finished", {"uses": ("someone is logged in",)}, False, True),
        ("finished", {"uses": ("someone is logged in",)}, True, False),
        ("running", {"uses": ("the worker a is running",), "gap_s": 900}, False, False),
        ("finished", {"gap_s": 900}, False, True),
        ("finished", {}, False, False),
    ],
)
def test_a_wait_that_may_never_end_is_told(state, usage, kept, told):
    look = release.Look(Snapshot(gpus=(), workers=(make_worker("a", state),)), replace(IDLE, **usage))
    assert bool(release.why_bill_goes_on(Host(name="n1", idle=STOP, kept=kept), look, state == "finished")) == told


def test_keep_protects_the_lowest_running_ids_and_policies_that_differ_only_notify():
    hosts = [
        Host(name=n, rental=Rental("vast", n), skipped="stopped" if n == "8" else None) for n in ("100", "8", "99", "9")
    ]
    assert [host.name for host in with_policy(hosts, replace(STOP, keep=2)) if host.kept] == ["99", "9"]
    fetching = IdlePolicy(60, "destroy", collect=(Collect("out", "/here"),))
    entries = [Host(name="a", rental=VAST), Host(name="b", rental=VAST, idle=fetching, kept=True), Host(name="c")]
    assert [(host.idle, host.kept) for host in agreed(entries)] == [(fetching, True), (fetching, True), (None, False)]
    entries.append(Host(name="d", rental=VAST, idle=STOP))
    assert agreed(entries)[0].idle == IdlePolicy(1800, "notify", collect=fetching.collect)


MISTAKES = {
    "sources: [{type: vast, idle: {action: destroy}}]": "collect: none",
    "sources: [{type: vast, idle: {action: {command: x}}}]": "collect: none",
    "sources: [{type: vast, idle: {action: destroy, collect: }}]": "collect: none",
    "sources: [{type: vast, idle: {action: destroy, collect: []}}]": "{from: PATH, to: FOLDER}",
    "sources: [{type: vast, idle: {action: destroy, collect: /app/out}}]": "{from: PATH, to: FOLDER}",
    "sources: [{type: vast, idle: {action: destroy, collect: {from: out}}}]": "`to` is missing",
    "sources: [{type: runpod, idle: {action: stop}}]": "erases its container disk",
    "sources: [{type: lambda, idle: {action: stop, collect: none}}]": "cannot stop",
    "sources: [{type: vast, idle: {after: 30}}]": "no unit",
    "sources: [{type: vast, idle: 30m}]": "idle: {after: 30m",
    "sources: [{type: vast, idle: {action: {command: 'x {name}'}, collect: none}}]": "unknown placeholder",
    "sources: [{type: vast, idle: {self_stop: true}}]": "action: stop",
    "sources: [{type: vast, idle: {action: stop, self_stop: true, collect: {from: a, to: b}}}]": "cannot wait",
    "sources: [{type: runpod, idle: {action: stop, self_stop: true, collect: none}}]": "keeps the disk",
    "hosts: [{address: a, idle: {action: stop}}]": "rental: {provider",
    "hosts: [{address: 'a[1-2]', rental: {provider: vast, id: 1}}]": "cannot be 2 hosts",
    "hosts: [{address: a, rental: {provider: vast, id: ../1}}]": "the id",
    "hosts: [{address: a, rental: {provider: aws, id: 1}}]": "one of vast",
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_policy_that_could_lose_data_by_mistake_is_refused(text, tmp_path):
    (path := tmp_path / "inventory.yaml").write_text(text)
    with pytest.raises(UsageError) as raised:
        inventory.load(path)
    assert MISTAKES[text] in str(raised.value)
